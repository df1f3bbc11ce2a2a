"""`hipfire serve`."""

from hipfire_cli.errors import UsageError


def serve() -> None:
    raise UsageError("`hipfire serve` is not built yet.")

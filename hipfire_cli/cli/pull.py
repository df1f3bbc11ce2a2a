"""`hipfire pull`."""

from hipfire_cli.errors import UsageError


def pull() -> None:
    raise UsageError("`hipfire pull` is not built yet.")

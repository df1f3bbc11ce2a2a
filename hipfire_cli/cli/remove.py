"""`hipfire rm`."""

from hipfire_cli.errors import UsageError


def remove() -> None:
    raise UsageError("`hipfire rm` is not built yet.")

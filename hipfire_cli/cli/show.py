"""`hipfire show`."""

from hipfire_cli.errors import UsageError


def show() -> None:
    raise UsageError("`hipfire show` is not built yet.")

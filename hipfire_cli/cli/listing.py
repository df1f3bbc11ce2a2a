"""`hipfire list`."""

from hipfire_cli.errors import UsageError


def list_models() -> None:
    raise UsageError("`hipfire list` is not built yet.")

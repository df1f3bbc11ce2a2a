"""The Python API: load a model once, then stream requests from it. Only the names here are public."""

from typing import TYPE_CHECKING

from hipfire_cli.engine.generation import Generation, Ranked, Result
from hipfire_cli.request.options import Options
from hipfire_cli.text.reply import Piece

if TYPE_CHECKING:
    from hipfire_cli.engine.api import Engine

__all__ = ["Engine", "Generation", "Options", "Piece", "Ranked", "Result"]


def __getattr__(name: str) -> object:
    """Imports `Engine` on first use, which is slow, and which a resident model's callers never do."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hipfire_cli.engine.api import Engine

    return Engine

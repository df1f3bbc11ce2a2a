"""The Python API: load a model once, then stream requests from it. Only the names here are public."""

from typing import TYPE_CHECKING

from hipfire_cli.engine.generation import Generation, Result
from hipfire_cli.engine.options import Options
from hipfire_cli.text.reply import Piece

if TYPE_CHECKING:
    from hipfire_cli.engine.api import Engine

__all__ = ["Engine", "Generation", "Options", "Piece", "Result"]


def __getattr__(name: str) -> object:
    """The engine takes long to import, and a resident model's clients never need it."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hipfire_cli.engine.api import Engine

    return Engine

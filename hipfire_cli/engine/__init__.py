"""The Python API: load a model once, then stream requests from it. Only the names here are public."""

from hipfire_cli.engine.api import Engine
from hipfire_cli.engine.generation import Generation, Result
from hipfire_cli.engine.options import Options
from hipfire_cli.text.reply import Piece

__all__ = ["Engine", "Generation", "Options", "Piece", "Result"]

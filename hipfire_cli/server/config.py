"""The flags of `hipfire serve`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.request.options import Options


@dataclass(frozen=True, kw_only=True)
class Answering:
    """How each model's process answers. `defaults` are for what a request leaves out."""

    defaults: Options
    tracebacks: bool = False
    keep_alive_s: float = 5.0  # of silence, after which a stream says that it goes on


@dataclass(frozen=True, kw_only=True)
class Config:
    """`log` is given a line for each request, and the `reporter` warnings and the progress of loads."""

    host: str
    port: int
    api_key: str | None = field(repr=False)
    origins: Sequence[str]
    queue: int
    body_bytes: int
    answering: Answering
    log: Callable[[str], None]
    reporter: Reporter = SILENT
    patience_s: float = 20.0  # with a client that neither sends nor reads

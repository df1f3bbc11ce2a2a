"""How a server is set up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hipfire_cli.engine import Options


@dataclass(frozen=True, kw_only=True)
class Config:
    """The flags of `hipfire serve`. `log` is given a line for each request, and `note` each warning."""

    host: str
    port: int
    api_key: str | None = field(repr=False)
    origins: Sequence[str]
    queue: int
    body_bytes: int
    defaults: Options
    log: Callable[[str], None]
    note: Callable[[str], None]
    keep_alive_s: float = 5.0

"""Standard input and the terminal: what is piped in, keys typed ahead, and text that is safe to show."""

import io
import os
import stat
import sys
from collections.abc import Callable

if sys.platform == "win32":
    from hipfire_cli.system.windows import console as native
else:
    from hipfire_cli.system.posix import console as native

QUOTING_ADVICE = native.QUOTING_ADVICE
as_command, matching, type_ahead_kept = native.as_command, native.matching, native.type_ahead_kept

_CHUNK_BYTES = 1 << 16
_CONTROL_PICTURES = 0x2400
_REPLACEMENTS: dict[int, str] = {
    **{code: chr(_CONTROL_PICTURES + code) for code in range(0x20) if chr(code) not in "\t\n"},
    0x0D: "",  # so that CRLF reads as a line break, and a lone CR cannot overwrite a line
    0x7F: "\N{SYMBOL FOR DELETE}",
    **dict.fromkeys(range(0x80, 0xA0), "\N{REPLACEMENT CHARACTER}"),
}


def neutralise(text: str) -> str:
    """Shows control characters as symbols. It keeps no state, so a sequence split across pieces is safe."""
    return text.translate(_REPLACEMENTS)


def prepare_streams() -> None:
    """Makes output UTF-8 whatever the locale, and a stream that the caller closed swallow what it gets."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            setattr(sys, name, stream := native.prepared(stream))
            stream.reconfigure(encoding="utf-8", errors="replace")


def is_typed() -> bool:
    return sys.stdin is not None and native.input_is_terminal()


def is_redirected() -> bool:
    return sys.stdin is not None and not native.input_is_terminal()


def is_pipe() -> bool:
    return sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)


def has_input() -> bool:
    """Whether standard input is a file or a pipe that has something, or may yet. Nothing is taken from it."""
    if is_pipe():
        return not native.pipe_is_spent()
    status = os.fstat(sys.stdin.fileno())
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


def read_input(limit: int, patience_s: float | None, on_silence: Callable[[], None]) -> bytes:
    """Reads standard input to its end, or to just past `limit`. `on_silence` is called once at most."""
    data = bytearray()
    while len(data) <= limit and (chunk := native.read_some(_CHUNK_BYTES, patience_s)) != b"":
        if chunk:
            data += chunk
        else:
            on_silence()
            patience_s = None
    return bytes(data)

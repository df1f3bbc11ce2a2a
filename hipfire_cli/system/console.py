"""Standard input and the terminal: what is piped in, keys typed ahead, and text that is safe to show."""

import os
import select
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CHUNK_BYTES = 1 << 16
_INPUT_MODES, _LOCAL_MODES = 0, 3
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


def is_redirected() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def is_pipe() -> bool:
    return sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)


def has_input() -> bool:
    """Whether standard input is a file or a pipe that has something, or may yet. Nothing is taken from it."""
    if is_pipe():
        poller = select.poll()
        poller.register(sys.stdin.fileno(), select.POLLIN)
        return all(events & select.POLLIN for _, events in poller.poll(0))
    status = os.fstat(sys.stdin.fileno())
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


def read_input(limit: int, patience_s: float | None, on_silence: Callable[[], None]) -> bytes:
    """Reads standard input to its end, or to just past `limit`. `on_silence` is called once at most."""
    data, descriptor = bytearray(), sys.stdin.fileno()
    while len(data) <= limit:
        if not select.select([descriptor], [], [], patience_s)[0]:
            on_silence()
            patience_s = None
        elif chunk := os.read(descriptor, _CHUNK_BYTES):
            data += chunk
        else:
            break
    return bytes(data)


@contextmanager
def type_ahead_kept() -> Iterator[None]:
    """Keeps the keys that are pressed meanwhile for a later reader, unchanged and without an echo."""
    import termios

    before, held = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    held[_INPUT_MODES] &= ~termios.ICRNL
    held[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    held[_LOCAL_MODES] |= termios.NOFLSH  # Ctrl-C would drop them, and rows that are on their way out.
    termios.tcsetattr(sys.stdin, termios.TCSANOW, held)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

"""Standard streams, the terminal and the shell."""

import io
import os
import select
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

assert sys.platform != "win32"

QUOTING_ADVICE = ""
_INPUT_MODES, _LOCAL_MODES = 0, 3


def prepared(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    return stream


def input_is_terminal() -> bool:
    return sys.stdin.isatty()


def pipe_is_spent() -> bool:
    """Whether standard input has ended with nothing in it."""
    poller = select.poll()
    poller.register(sys.stdin.fileno(), select.POLLIN)
    return not all(events & select.POLLIN for _, events in poller.poll(0))


def read_some(most: int, patience_s: float | None) -> bytes | None:
    """Of standard input. None if nothing came in time."""
    descriptor = sys.stdin.fileno()
    return os.read(descriptor, most) if select.select([descriptor], [], [], patience_s)[0] else None


def as_command(words: Sequence[str]) -> str:
    """What a user would type for these arguments."""
    import shlex

    return shlex.join(words)


def matching(path: Path) -> list[Path]:
    """The files that an argument names. The shell has expanded any wildcard."""
    return [path]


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

"""Standard streams, the console and the shell."""

import _winapi
import errno
import glob
import io
import msvcrt
import os
import stat
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes.wintypes import DWORD
from pathlib import Path
from typing import IO, Any

from hipfire_cli.system.windows import api

assert sys.platform == "win32"

QUOTING_ADVICE = "PowerShell 5 and cmd drop an argument's inner quotes, so give a file's name instead."
_ESCAPE_SEQUENCES = 4  # a console's mode
_TICK_S = 0.005


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno == errno.EINVAL:  # which is how the C runtime reports that the reader has gone
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def _is_pipe(stream: IO[str]) -> bool:
    return stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)


def _console_mode(stream: IO[str]) -> int:
    api.call("GetConsoleMode", msvcrt.get_osfhandle(stream.fileno()), mode := DWORD())
    return mode.value


def prepared(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    """A console gets escape sequences, and a file or a pipe the same bytes as on any other system."""
    if stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    with suppress(OSError):
        mode = _console_mode(stream) | _ESCAPE_SEQUENCES
        with suppress(OSError):
            api.call("SetConsoleMode", msvcrt.get_osfhandle(stream.fileno()), mode)
        return stream
    stream.flush()
    raw = (_Pipe if _is_pipe(stream) else io.FileIO)(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), newline="\n", line_buffering=stream is sys.__stderr__)


def input_is_terminal() -> bool:
    """`isatty` is true of NUL too."""
    with suppress(OSError):
        return sys.stdin.isatty() and _console_mode(sys.stdin) >= 0
    return False


def _waiting_bytes() -> int | None:
    """In the pipe, or None if it has ended."""
    with suppress(BrokenPipeError):
        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0])
    return None


def pipe_is_spent() -> bool:
    return _waiting_bytes() is None


def read_some(most: int, patience_s: float | None) -> bytes | None:
    """A pipe is polled, since Ctrl-C does not end a read of one."""
    began = time.monotonic()
    while _is_pipe(sys.stdin) and _waiting_bytes() == 0:
        if patience_s is not None and time.monotonic() - began > patience_s:
            return None
        time.sleep(_TICK_S)
    # `os.read` would give a console's text in its code page.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as file:
        return file.read(most)


def as_command(words: Sequence[str]) -> str:
    import subprocess

    return subprocess.list2cmdline(words)


def matching(path: Path) -> list[Path]:
    """Here a program must expand its own wildcards."""
    found = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207
    return [Path(name) for name in found] or [path]


def type_ahead_kept() -> AbstractContextManager[None]:
    """A console keeps keys, without an echo, until they are read."""
    return nullcontext()

"""Where a command's text comes from: an argument, a file, or a pipe."""

import os
import select
import stat
import sys
from collections.abc import Callable, Iterable
from io import BufferedReader
from pathlib import Path

from hipfire_cli.errors import UsageError

STDIN = Path("-")
SILENCE_S = 2.0
_CHUNK_BYTES = 1 << 16


def read_text(file: Path, *, remedy: str = "", warn: Callable[[str], None]) -> str:
    """The text of `file`, which may be STDIN. `remedy` is for a user who is left waiting for that."""
    from hipfire_cli.text.prompt_file import MAX_BYTES, decode_prompt, too_large

    if file != STDIN:
        with file.open("rb") as stream:
            source, data = str(file), stream.read(MAX_BYTES + 1)
    elif sys.stdin is None:
        return ""
    else:
        waiting = f"Waiting for standard input to end. {remedy}"
        source, data = "standard input", _read_to_end(sys.stdin.fileno(), MAX_BYTES, lambda: warn(waiting))
    if len(data) > MAX_BYTES:
        raise too_large(source)
    return decode_prompt(data, source, warn) if data else ""


def is_redirected() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def is_pipe() -> bool:
    return sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)


def note_unread(flag: str, files: Iterable[Path], remedy: str, warn: Callable[[str], None]) -> None:
    """Says so if input is piped in and `flag` reads `files` instead. It takes nothing from the pipe."""
    if sys.stdin is None:
        return
    status = os.fstat(sys.stdin.fileno())
    if any(file == STDIN or (file.exists() and os.path.samestat(file.stat(), status)) for file in files):
        return
    has_input = stat.S_ISREG(status.st_mode) and status.st_size > 0
    if is_pipe():  # which has input, or may yet get some, unless its writer has left it empty
        poller = select.poll()
        poller.register(sys.stdin.fileno(), select.POLLIN)
        has_input = all(events & select.POLLIN for _, events in poller.poll(0))
    if has_input:
        warn(f"Standard input is not read, since {flag} is given. {remedy}".rstrip())


def open_input(file: Path) -> BufferedReader:
    """For input that is read as it arrives."""
    if file != STDIN:
        return file.open("rb")
    if sys.stdin is None:
        raise UsageError("Standard input is closed, so there is nothing to read.")
    # A copy, since Python aborts at exit if a thread is still reading its own.
    return os.fdopen(os.dup(sys.stdin.fileno()), "rb")


def _read_to_end(descriptor: int, limit: int, on_silence: Callable[[], None]) -> bytes:
    """Or to just past `limit`. A slow producer is never cut off; the user is told, once, of the wait."""
    data = bytearray()
    patience: float | None = SILENCE_S
    while len(data) <= limit:
        if not select.select([descriptor], [], [], patience)[0]:
            on_silence()
            patience = None
        elif chunk := os.read(descriptor, _CHUNK_BYTES):
            data += chunk
        else:
            break
    return bytes(data)

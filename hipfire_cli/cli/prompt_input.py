"""Where a command's text comes from: an argument, a file, or a pipe."""

import os
import sys
from collections.abc import Callable, Iterable
from io import BufferedReader
from pathlib import Path

from hipfire_cli.errors import UsageError
from hipfire_cli.system.console import has_input, read_input

STDIN = Path("-")
SILENCE_S = 2.0


def read_text(file: Path, *, remedy: str = "", warn: Callable[[str], None]) -> str:
    """The text of `file`, which may be STDIN. `remedy` is for a user who is left waiting for that."""
    from hipfire_cli.text.prompt_file import MAX_BYTES, decode_prompt

    if file != STDIN:
        with file.open("rb") as stream:
            source, data = str(file), stream.read(MAX_BYTES + 1)
    elif sys.stdin is None:
        return ""
    else:
        waiting = f"Waiting for standard input to end. {remedy}"
        source, data = "standard input", read_input(MAX_BYTES, SILENCE_S, lambda: warn(waiting))
    return decode_prompt(data, source, warn)


def note_unread(flag: str, files: Iterable[Path], remedy: str, warn: Callable[[str], None]) -> None:
    """Says so if input is piped in and `flag` reads `files` instead. It takes nothing from the pipe."""
    if sys.stdin is None:
        return
    status = os.fstat(sys.stdin.fileno())
    if any(file == STDIN or (file.exists() and os.path.samestat(file.stat(), status)) for file in files):
        return
    if has_input():
        warn(f"Standard input is not read, since {flag} is given. {remedy}".rstrip())


def open_input(file: Path) -> BufferedReader:
    """Opens `file`, which may be STDIN, to be read as it arrives."""
    if file != STDIN:
        return file.open("rb")
    if sys.stdin is None:
        raise UsageError("Standard input is closed, so there is nothing to read.")
    # A copy, since Python aborts at exit if a thread is still reading its own.
    return os.fdopen(os.dup(sys.stdin.fileno()), "rb")

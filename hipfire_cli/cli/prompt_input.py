"""Where a command's text comes from: an argument, a file, or a pipe."""

import os
import select
import sys
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import cast

from hipfire_cli.errors import UsageError

SILENCE_S = 2.0
_CHUNK_BYTES = 1 << 16


def read_text(file: Path | None, *, stdin: bool, remedy: str, warn: Callable[[str], None]) -> str:
    """The text of `file` ("-" is stdin), else whatever is piped in, else nothing."""
    from hipfire_cli.text.prompt_file import decode_prompt

    if file and file != Path("-"):
        return decode_prompt(file.read_bytes(), str(file))
    if sys.stdin is None or not (file or (stdin and not sys.stdin.isatty())):
        return ""
    waiting = f"Waiting for standard input to end. {remedy}"
    return decode_prompt(_read_to_end(sys.stdin.fileno(), lambda: warn(waiting)), "standard input")


def open_input(file: Path) -> BufferedReader:
    """For input that is read as it arrives. "-" is stdin."""
    if file != Path("-"):
        return file.open("rb")
    if sys.stdin is None:
        raise UsageError("Standard input is closed, so there is nothing to read.")
    return cast(BufferedReader, sys.stdin.buffer)


def _read_to_end(descriptor: int, on_silence: Callable[[], None]) -> bytes:
    """A slow producer is never cut off; the user is only told, once, what the wait is for."""
    chunks = []
    patience: float | None = SILENCE_S
    while True:
        if not select.select([descriptor], [], [], patience)[0]:
            on_silence()
            patience = None
        elif chunk := os.read(descriptor, _CHUNK_BYTES):
            chunks.append(chunk)
        else:
            return b"".join(chunks)

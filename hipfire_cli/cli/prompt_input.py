"""Where a command's text and pictures come from: an argument, a file, or a pipe."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from io import BufferedReader
from pathlib import Path

from hipfire_cli.errors import UsageError
from hipfire_cli.system.console import has_input, read_input

STDIN = Path("-")
SILENCE_S = 2.0

# How each kind of picture begins. A BMP's start includes the size of its second header.
_SIGNATURES = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpg": rb"\xff\xd8\xff",
    "webp": rb"RIFF.{4}WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
}


def read_text(file: Path, *, remedy: str = "", warn: Callable[[str], None]) -> str:
    """The text of `file`, which may be STDIN. `remedy` is for a user who is left waiting for that."""
    from hipfire_cli.text.prompt_file import decode_prompt

    return decode_prompt(_read(file, remedy, warn), _source(file), warn)


def read_text_or_picture(file: Path, *, remedy: str = "", warn: Callable[[str], None]) -> str | bytes:
    """The bytes of `file` if they are a picture's, and otherwise its text."""
    from hipfire_cli.text.prompt_file import decode_prompt

    data = _read(file, remedy, warn)
    return _checked_picture(data, file) if picture_type(data) else decode_prompt(data, _source(file), warn)


def read_picture(file: Path, *, warn: Callable[[str], None]) -> bytes:
    """The bytes of a picture's file, which may be STDIN. They are not decoded here."""
    try:
        return _checked_picture(_read(file, "", warn), file)
    except OSError as error:
        raise UsageError(f"The picture {file} cannot be read: {error.strerror}.") from None


def picture_type(data: bytes) -> str | None:
    """The usual suffix of a picture's file. Text may begin like one, but every picture holds a NUL too."""
    kinds = (kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(kinds, None) if b"\0" in data else None


def _checked_picture(data: bytes, file: Path) -> bytes:
    from hipfire_cli.text.prompt_file import MAX_BYTES

    if not picture_type(data):
        raise UsageError(f"{_source(file)} is not a PNG, JPEG, WebP, GIF or BMP picture.")
    if len(data) > MAX_BYTES:
        raise UsageError(f"{_source(file)} is over the limit of {MAX_BYTES >> 20} MiB for a picture.")
    return data


def _read(file: Path, remedy: str, warn: Callable[[str], None]) -> bytes:
    """Its bytes, up to just past the limit."""
    from hipfire_cli.text.prompt_file import MAX_BYTES

    if file != STDIN:
        with file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    waiting = f"Waiting for standard input to end. {remedy}"
    return read_input(MAX_BYTES, SILENCE_S, lambda: warn(waiting)) if sys.stdin else b""


def _source(file: Path) -> str:
    return "standard input" if file == STDIN else str(file)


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

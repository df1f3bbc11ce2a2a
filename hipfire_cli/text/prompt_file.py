"""Decode a prompt, or lines of them, from a file or a pipe, whichever editor saved it."""

import codecs
import io
from collections.abc import Callable, Iterator

from hipfire_cli.errors import ContextError, UsageError

MAX_BYTES = 32 << 20  # of a prompt or a line; a million tokens take about 4 MiB

_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"
# Stands for bytes that are not text. No decoder yields a lone surrogate, so it cannot be the file's own.
_UNDECODABLE = "\udcff"
codecs.register_error("mark_undecodable", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def too_large(source: str) -> ContextError:
    return ContextError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB.")


def decode_prompt(data: bytes, source: str, note: Callable[[str], None]) -> str:
    """The text with no byte-order mark and with LF line ends. `source` names it in a message."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{source} is not {encoding.upper()} text: {error.reason} at byte {error.start}. Save it as UTF-8"
        ) from None
    if "\0" in text:
        raise UsageError(f"{source} is binary data, not text: it holds NUL bytes")
    if encoding == "cp1252" and not text.isascii():  # Any other code page would pass for this one.
        note(f"{source} is not UTF-8, so it is read as Windows-1252.")
    return text.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n").replace("\r", "\n")


def decode_lines(stream: io.BufferedReader, note: Callable[[str], None]) -> Iterator[str | UsageError]:
    """Each line as soon as it arrives. One that is not text, or is too long, gives an error in its place."""
    # A start in ASCII says nothing of what follows, so narrow lines are decoded one by one. Latin-1 carries
    # their bytes that far.
    wide = encoding if (encoding := _encoding(stream.peek())) in _WIDE else None
    notes: list[str] = []
    with io.TextIOWrapper(stream, wide or "latin-1", "mark_undecodable") as lines:
        while line := lines.readline(MAX_BYTES + 1):
            if len(line) > MAX_BYTES:
                yield too_large("The line")
                while line and not line.endswith("\n"):
                    line = lines.readline(io.DEFAULT_BUFFER_SIZE)
            elif _UNDECODABLE in line:
                yield UsageError("The line has bytes that are not text. Save the file as UTF-8.")
            elif wide:
                yield line.removeprefix(_BYTE_ORDER_MARK)  # Files that were joined have several.
            else:
                noted = bool(notes)
                try:
                    line = decode_prompt(line.encode("latin-1"), "A line", notes.append)
                except UsageError as error:
                    yield error
                    continue
                if notes and not noted:
                    note(notes[0])
                yield line


def _encoding(data: bytes) -> str:
    import chardet

    allowed = ("ascii", "utf-8", "utf-8-sig", *_WIDE, "cp1252")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=allowed, compat_names=False)
    return found["encoding"] or "utf-8"  # It names none for text with many control codes, as in a log.

"""Decode a prompt, or lines of them, from a file or a pipe, whichever editor saved it."""

import codecs
import io
from collections.abc import Iterator

from hipfire_cli.errors import UsageError

# Stands for bytes that are not text. No decoder yields a lone surrogate, so it cannot be the file's own.
_UNDECODABLE = "\udcff"
codecs.register_error("mark_undecodable", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def decode_prompt(data: bytes, source: str) -> str:
    """The text with no byte-order mark and with LF line ends. `source` names it in an error."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{source} is not {encoding.upper()} text: {error.reason} at byte {error.start}. Save it as UTF-8"
        ) from None
    if "\0" in text:
        raise UsageError(f"{source} is binary data, not text: it holds NUL bytes")
    return text.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n")


def decode_lines(stream: io.BufferedReader) -> Iterator[str]:
    """Each line as soon as it arrives. Bad bytes spoil only their own line, which `check_decoded` refuses."""
    with io.TextIOWrapper(stream, _encoding(stream.peek()), "mark_undecodable") as lines:
        for line in lines:
            yield line.removeprefix(_BYTE_ORDER_MARK)  # Files that were joined have several.


def check_decoded(line: str) -> None:
    if (at := line.find(_UNDECODABLE)) >= 0:
        raise UsageError(f"The line has bytes that are not text at column {at + 1}. Save the file as UTF-8.")


def _encoding(data: bytes) -> str:
    return next((name for mark, name in _MARKS if data.startswith(mark)), None) or _guess(data)


def _guess(data: bytes) -> str:
    """Unmarked UTF-16 shows by the zero high bytes of its Latin characters."""
    units = len(data) // 2
    if data[1::2].count(0) > units / 2:
        return "utf-16-le"
    return "utf-16-be" if data[::2].count(0) > units / 2 else "utf-8"

"""Reads a prompt, or lines of them, from bytes in whichever encoding an editor saved them."""

import io
from collections.abc import Callable, Iterator

from hipfire_cli.errors import ContextError, UsageError
from hipfire_cli.reporter import once

MAX_BYTES = 32 << 20  # of a prompt or a line; a million tokens take about 4 MiB

_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252"


def too_large(source: str) -> ContextError:
    return ContextError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB.")


def _encoding(data: bytes) -> str:
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS.split(), compat_names=False
    )
    return found["encoding"] or "utf-8"  # It names none for a log with colour codes.


def decode_prompt(data: bytes, source: str, note: Callable[[str], None]) -> str:
    """The text, without a byte-order mark and with LF line ends. `source` names it in a message."""
    if len(data) > MAX_BYTES:
        raise too_large(source)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding := _encoding(data)).read()
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{source} is not {encoding.upper()} text: {error.reason} at byte {error.start}. Save it as UTF-8"
        ) from None
    if "\0" in text:
        raise UsageError(f"{source} is binary data, not text: it holds NUL bytes")
    if encoding == "cp1252":  # Any other code page would pass for this one.
        note(f"{source} is not UTF-8, so it is read as Windows-1252.")
    return text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")


def decode_lines(stream: io.BufferedReader, note: Callable[[str], None]) -> Iterator[str | UsageError]:
    """Each line as soon as it arrives, decoded as a prompt is. A bad one gives an error in its place."""
    note = once(note)
    # The stream's start tells only how a line ends.
    with io.TextIOWrapper(stream, _encoding(stream.peek()), "surrogateescape") as lines:
        while True:
            try:
                if not (line := lines.readline(MAX_BYTES + 1)):
                    return
                data = line.encode(lines.encoding, "surrogateescape")
                while len(line) > MAX_BYTES and lines.readline(io.DEFAULT_BUFFER_SIZE)[-1:] not in ("", "\n"):
                    pass
                yield line if line == "\n" else decode_prompt(data, "A line", note)
            except UnicodeError:
                yield UsageError(f"The rest is not {lines.encoding.upper()} text. Save the file as UTF-8.")
                return
            except UsageError as error:
                yield error

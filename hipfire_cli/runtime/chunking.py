"""Where a prompt must be cut into chunks, and the pictures that a chunk needs."""

import math
from collections.abc import Iterable, Iterator

from hipfire_cli.backends.base import Backend
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.picture_encoder import PictureEncoder
from hipfire_cli.runtime.sequence import Sequence


def within_watchdog(span: Span, backends: Iterable[Backend]) -> Span:
    """As many rows as attend to their positions before any device's watchdog ends a kernel."""
    if not (limits := [backend.most_pairs for backend in backends if backend.most_pairs]):
        return span
    position = span.sequence.position
    return span._replace(ids=span.ids[: max((math.isqrt(position**2 + 4 * min(limits)) - position) // 2, 1)])


def up_to_a_picture(span: Span) -> tuple[Span, bool]:
    """A picture whose rows see each other is a chunk of its own. Returns whether the span now is one."""
    sequence, start = span.sequence, span.sequence.position
    if not (frames := sequence.pictures.between(start, start + len(span.ids))):
        return span, False
    inside = frames[0].start <= start
    return span._replace(ids=sequence.tokens[start : frames[0].end if inside else frames[0].start]), inside


def encode_pictures(sequence: Sequence, tokens: int, encoder: PictureEncoder | None) -> Iterator[int]:
    """Encodes those in its next `tokens`, and in the one after them, which a head takes."""
    pictures, start = sequence.pictures, sequence.position
    for frame in pictures.between(start, start + tokens + 1):
        if frame not in pictures.rows:
            assert encoder
            pictures.rows[frame] = yield from encoder.encode(frame)


def drop_read_pictures(sequence: Sequence) -> None:
    rows = sequence.pictures.rows
    for frame in [frame for frame in rows if frame.end <= sequence.position]:
        del rows[frame]

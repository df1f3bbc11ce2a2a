"""JSON as it comes and goes: bodies, responses and server-sent events."""

import json
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hipfire_cli.errors import UsageError
from hipfire_cli.request.chat_request import check_depth, without_surrogates
from hipfire_cli.server.api_error import ApiError

Json = dict[str, Any]

# Other clients wait while a body's values are parsed, but hardly for a picture's one long string.
_LIMITS = {b",": ("commas", 1 << 22), b"[{": ("opening brackets", 1 << 19)}
_ITEMS, _DEEPEST_ARRAY = 256, 4
_LARGE_BYTES, _SWITCH_S = 1 << 18, 0.0002
_LARGE_BODY = threading.Lock()


@contextmanager
def giving_way(data: bytes) -> Iterator[None]:
    """For the work on a body. Large ones take much time and memory, so they go one by one, and meanwhile
    other threads wait less for the interpreter.
    """
    if len(data) <= _LARGE_BYTES:
        yield
        return
    with _LARGE_BODY:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_S)
        try:
            yield
        finally:
            sys.setswitchinterval(interval)


def parse_json(data: bytes, *, mended: bool = True) -> Json:
    """A body's object. One that is not `mended` may be nested deeply, and hold halves of surrogate pairs."""
    for marks, (noun, most) in _LIMITS.items():
        if sum(map(data.count, marks)) > most:
            raise ApiError(413, "body_too_large", f"The body has over {most:,} {noun}, which is the limit.")
    try:  # Pydantic's own parser refuses half of a surrogate pair, which clients do send.
        sent = json.loads(data)
        if mended:
            check_depth(sent)
            sent = without_surrogates(sent)
    except (ValueError, RecursionError, UsageError) as error:
        raise ApiError(
            400, "invalid_json", f"The body is not valid JSON: {str(error).rstrip('.')}."
        ) from None
    if not isinstance(sent, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return sent


def as_bytes(content: object) -> bytes:
    """JSON in ASCII, which can spell even half of a surrogate pair."""
    return b"".join(piece.encode() for piece in _in_pieces(content))


def _in_pieces(value: object, depth: int = 0) -> Iterator[str]:
    """Compact JSON. A long array comes in parts, as no other thread can run during a call of `dumps`."""
    dumps = partial(json.dumps, separators=(",", ":"))
    if not (value and isinstance(value, dict | list)) or depth > _DEEPEST_ARRAY:
        yield dumps(value)
    elif isinstance(value, dict):
        for index, (key, each) in enumerate(value.items()):
            yield f"{',' if index else '{'}{dumps(key)}:"
            yield from _in_pieces(each, depth + 1)
        yield "}"
    else:
        step = _ITEMS if len(value) > _ITEMS else 1
        for start in range(0, len(value), step):
            yield "," if start else "["
            yield from (
                _in_pieces(value[start], depth + 1)
                if step == 1
                else [dumps(value[start : start + step])[1:-1]]
            )
        yield "]"


def as_events(events: Iterable[Json], *, named: bool) -> bytes:
    return "".join(
        (f"event: {event['type']}\n" if named else "")
        + f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
        for event in events
    ).encode()

"""Runs a request through the queue, and sends its response whole or as server-sent events."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hipfire_cli.engine import Result
from hipfire_cli.engine.job import Sender
from hipfire_cli.server.api_error import ApiError, client_left
from hipfire_cli.server.bodies import Json
from hipfire_cli.server.preparation import PreparedRequest
from hipfire_cli.server.queue import Event, RequestQueue
from hipfire_cli.server.writer import Choice, Writer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_KEEP_ALIVE, _DONE = b": keep-alive\n\n", b"data: [DONE]\n\n"
_ITEMS, _DEEPEST_ARRAY = 256, 4


class JsonResponse(Response):
    """JSON in ASCII, which can spell even half of a surrogate pair."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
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


class CompletionResponse(Response):
    """Queues a request and sends its completion.

    It does its own sending, so that it notices a client that disconnects while nothing is being sent.
    """

    def __init__(
        self,
        queue: RequestQueue,
        read: Callable[[], Awaitable[bytes]],
        prepare: Callable[[bytes], Awaitable[PreparedRequest]],
        writer: Callable[[PreparedRequest, str], Writer],
        keep_alive_s: float,
    ) -> None:
        super().__init__()
        self._queue, self._read, self._prepare, self._keep_alive_s = queue, read, prepare, keep_alive_s
        self._new_writer = writer
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._choices: dict[int, Choice] = {}  # that have not ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def emit(index: int, event: Event) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

        with self._queue.admitted():
            preparing = asyncio.ensure_future(self._prepare(await self._read()))
            watcher = asyncio.create_task(self._watch(receive))
            try:
                await asyncio.wait([preparing, watcher], return_when=asyncio.FIRST_COMPLETED)
                if preparing.cancel():  # so that a prompt that nobody waits for is not tokenised
                    raise client_left()
                prepared = preparing.result()
                writer, sender = self._new_writer(prepared, self._queue.model), Sender()
                with ExitStack() as queued:
                    for index, request in enumerate(prepared.requests):
                        running = self._queue.queued(
                            request, partial(emit, index), sender=sender, streamed=prepared.delivery.stream
                        )
                        self._choices[index] = Choice(index, request, queued.enter_context(running))
                    if prepared.delivery.stream:
                        await self._stream(writer, send)
                    else:
                        await (await self._collect(writer))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait((0, client_left()))

    async def _next(self, writer: Writer) -> list[Json]:
        """Waits for an event of any choice, and returns what to stream for it."""
        index, event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        choice = self._choices[index]
        if not isinstance(event, Result):
            return writer.add(choice, event)
        del self._choices[index]
        return [*writer.finish(choice, event), *([] if self._choices else writer.end())]

    async def _collect(self, writer: Writer) -> Response:
        while self._choices:
            await self._next(writer)
        if writer.prepared.requests[0].options.logprobs is None:
            return JsonResponse(writer.whole())
        return await asyncio.to_thread(lambda: JsonResponse(writer.whole()))  # It may be large.

    async def _stream(self, writer: Writer, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ready = writer.start()
        try:
            while self._choices:
                data, ready = _as_events(ready or writer.keep_alive(), writer), []
                await write(data or _KEEP_ALIVE)
                await self._gather(writer, ready)
            data = _as_events(ready, writer) + (b"" if writer.names_events else _DONE)
        except ApiError as error:
            data = _as_events([*ready, writer.failure(error)], writer)
        await write(data, more=False)

    async def _gather(self, writer: Writer, ready: list[Json]) -> None:
        """Adds all that has come, which is nothing once a keep-alive is due."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._keep_alive_s):
                while self._choices and not (ready and self._events.empty()):
                    ready += await self._next(writer)


def _as_events(events: Iterable[Json], writer: Writer) -> bytes:
    return "".join(
        (f"event: {event['type']}\n" if writer.names_events else "")
        + f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
        for event in events
    ).encode()

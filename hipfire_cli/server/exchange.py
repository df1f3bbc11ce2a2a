"""One completion over HTTP, from its place in the queue until it is answered or its client leaves."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hipfire_cli.engine import Piece, Result
from hipfire_cli.server.errors import ApiError, client_left
from hipfire_cli.server.orders import Order
from hipfire_cli.server.replies import Json, Reply
from hipfire_cli.server.worker import Event, Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_KEEP_ALIVE, _DONE = b": keep-alive\n\n", b"data: [DONE]\n\n"


class JsonResponse(Response):
    """In ASCII, which can spell even half of a surrogate pair."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class Exchange(Response):
    """It does its own sending, as only so can it watch for a client that leaves while nothing is sent."""

    def __init__(self, worker: Worker, prepare: Callable[[], Awaitable[Order]], keep_alive_s: float) -> None:
        super().__init__()
        self._worker, self._prepare, self._keep_alive_s = worker, prepare, keep_alive_s
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        with self._worker.place():
            order = await self._prepare()
            reply = Reply(order, self._worker.runtime.source.name)
            with self._worker.queued(Job(order.request, emit)):
                watcher = asyncio.create_task(self._watch(receive))
                try:
                    if order.stream:
                        await self._stream(reply, send)
                    else:
                        await JsonResponse(await self._collect(reply))(scope, receive, send)
                finally:
                    watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(client_left())

    async def _collect(self, reply: Reply) -> Json:
        reply.start()
        while isinstance(event := await self._events.get(), Piece):
            reply.add(event)
        if isinstance(event, ApiError):
            raise event
        reply.end(event)
        return reply.whole(event)

    async def _stream(self, reply: Reply, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data, last = _events(reply.start()), None
        while last is None:
            await write(data or _KEEP_ALIVE)
            data, last = await self._gather(reply)
        data += _events(reply.end(last)) + _DONE if isinstance(last, Result) else _events([last.body])
        await write(data, more=False)

    async def _gather(self, reply: Reply) -> tuple[bytes, Result | ApiError | None]:
        """All that is ready, and the last event if it came. Nothing, once a keep-alive is due."""
        data = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._keep_alive_s):
                while not (data and self._events.empty()):
                    if not isinstance(event := await self._events.get(), Piece):
                        return data, event
                    data += _events(reply.add(event))
        return data, None


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks).encode()

"""The HTTP side of a request: hands it to its model's process, and sends the client what comes back."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hipfire_cli.resident.registry import LEAVING_CHECK_S
from hipfire_cli.server.api_error import ApiError, api_error, client_left
from hipfire_cli.server.router import Router
from hipfire_cli.server.wire import as_bytes, as_events, giving_way, parse_json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

Message = tuple[str, bytes] | ApiError
"""A `whole` response; or `events` of a stream, and then its `last`; or an error."""


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return content if isinstance(content, bytes) else as_bytes(content)


class RoutedResponse(Response):
    """It does its own sending, so that it notices a client that disconnects while nothing is being sent."""

    def __init__(
        self, router: Router, path: str, keys: list[str], read: Callable[[], Awaitable[bytes]]
    ) -> None:
        super().__init__()
        self._router, self._path, self._keys, self._read = router, path, keys, read
        self._messages: asyncio.Queue[Message] = asyncio.Queue()
        self._left = threading.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def emit(message: Message) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._messages.put_nowait, message)

        with self._router.admitted():
            threading.Thread(target=self._relay, args=(await self._read(), emit), daemon=True).start()
            watcher = asyncio.create_task(self._watch(receive))
            try:
                if isinstance(first := await self._messages.get(), ApiError):
                    raise first
                if first[0] == "whole":
                    await JsonResponse(first[1])(scope, receive, send)
                else:
                    await self._stream(first, send)
            finally:
                self._left.set()
                watcher.cancel()

    def _relay(self, data: bytes, emit: Callable[[Message], None]) -> None:
        """Runs on a thread of its own, since it waits for the model to load, and then for each message."""
        try:
            with self._router.connected(self._model(data), "request", self._left) as connection:
                connection.send((self._path, self._keys))
                connection.send_bytes(data)
                while not self._left.is_set():
                    if connection.poll(LEAVING_CHECK_S):
                        emit(message := connection.recv())
                        if isinstance(message, ApiError) or message[0] != "events":
                            break
        except Exception as error:
            emit(api_error(error))

    def _model(self, data: bytes) -> object:
        if self._router.only:
            return None
        with giving_way(data):
            return None if self._left.is_set() else parse_json(data, mended=False).get("model")

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._messages.put_nowait(client_left())

    async def _stream(self, message: Message, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            kind, data = ("last", self._failure(message)) if isinstance(message, ApiError) else message
            await send({"type": "http.response.body", "body": data, "more_body": kind != "last"})
            if kind == "last":
                return
            message = await self._messages.get()

    def _failure(self, error: ApiError) -> bytes:
        """The event that ends a stream whose model has gone."""
        if self._path == "/v1/messages":
            return as_events([error.anthropic_body], named=True)
        if self._path == "/v1/responses":
            failed = {
                "status": "failed",
                "output": [],
                "error": {"code": "server_error", "message": str(error)},
            }
            return as_events([{"type": "response.failed", "response": failed}], named=True)
        return as_events([error.body], named=False)

"""The response to a completion request: OpenAI's JSON objects, sent whole or as server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hipfire_cli.engine import Piece, Result
from hipfire_cli.engine.generation import NO_ANSWER
from hipfire_cli.server.api_error import ApiError, client_left
from hipfire_cli.server.preparation import PreparedRequest
from hipfire_cli.server.queue import Event, RequestQueue
from hipfire_cli.text.tool_calls import ToolCall, ToolCallParser

Json = dict[str, Any]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_KEEP_ALIVE, _DONE = b": keep-alive\n\n", b"data: [DONE]\n\n"


class CompletionBuilder:
    """Builds a completion. `start`, `add` and `end` give the chunks to stream; then `whole` gives it all."""

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        self._prepared = prepared
        self._head = {
            "id": f"{'chatcmpl' if prepared.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._parser = ToolCallParser(prepared.schemas) if prepared.schemas else None
        self._content: list[str] = []
        self._calls: list[Json] = []

    def start(self) -> list[Json]:
        if not self._prepared.chat:
            return []
        return [self._chunk({"role": "assistant", "content": ""}), *self._answer(self._prepared.opening)]

    def add(self, piece: Piece) -> list[Json]:
        if piece.kind == "reasoning":
            return [self._chunk({"reasoning_content": piece.text})]
        return self._answer(piece.text)

    def end(self, result: Result) -> list[Json]:
        chunks = self._chunks(self._parser.finish()) if self._parser else []
        chunks.append(self._chunk({}, self._finish_reason(result)) | _extras(result))
        if self._prepared.stream_usage:
            chunks.append(self._chunk({}) | {"choices": [], "usage": _usage(result)})
        return chunks

    def whole(self, result: Result) -> Json:
        content = "".join(self._content)
        message: Json = {"role": "assistant", "content": content}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        said = {"message": message} if self._prepared.chat else {"text": content}
        completion = self._object("chat.completion", said, self._finish_reason(result))
        return completion | {"usage": _usage(result)} | _extras(result)

    def _answer(self, text: str) -> list[Json]:
        return self._chunks(self._parser.push(text) if self._parser else [text] if text else [])

    def _chunks(self, parts: Sequence[str | ToolCall]) -> list[Json]:
        return [self._chunk(self._delta(part)) for part in parts]

    def _delta(self, part: str | ToolCall) -> Json:
        if isinstance(part, str):
            self._content.append(part)
            return {"content": part}
        function = {"name": part.name, "arguments": json.dumps(part.arguments, ensure_ascii=False)}
        self._calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
        return {"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        said = {"delta": delta} if self._prepared.chat else {"text": delta.get("content", "")}
        return self._object("chat.completion.chunk", said, finish_reason)

    def _object(self, chat_kind: str, said: Json, finish_reason: str | None) -> Json:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}
        kind = chat_kind if self._prepared.chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice]}

    def _finish_reason(self, result: Result) -> str:
        return "tool_calls" if self._calls and result.finish_reason == "stop" else result.finish_reason


def _extras(result: Result) -> Json:
    """OpenAI has no finish reason for a reply that only reasons, and a client does not see the log."""
    only_reasoned = result.finish_reason == "stop" and result.reasoning and not result.text
    return {"timings": _timings(result)} | ({"note": NO_ANSWER} if only_reasoned else {})


def _timings(result: Result) -> Json:
    """Under llama-server's names, which clients already show."""
    timings = result.timings
    return {
        "cache_n": result.cached_tokens,
        "prompt_n": result.prompt_tokens - result.cached_tokens,
        "prompt_ms": 1000 * timings.prefill_s,
        "prompt_per_second": timings.prefill_tok_s,
        "predicted_n": len(result.token_ids),
        "predicted_ms": 1000 * timings.decode_s,
        "predicted_per_second": timings.decode_tok_s,
        "draft_n": result.speculation.drafted,
        "draft_n_accepted": result.speculation.accepted,
        "queue_ms": 1000 * timings.queue_s,
    }


def _usage(result: Result) -> Json:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.token_ids),
        "total_tokens": result.prompt_tokens + len(result.token_ids),
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
    }


class JsonResponse(Response):
    """JSON in ASCII, which can spell even half of a surrogate pair."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class CompletionResponse(Response):
    """Queues a request and sends its completion.

    It does its own sending, so that it notices a client that disconnects while nothing is being sent.
    """

    def __init__(
        self,
        queue: RequestQueue,
        read: Callable[[], Awaitable[bytes]],
        prepare: Callable[[bytes], Awaitable[PreparedRequest]],
        keep_alive_s: float,
    ) -> None:
        super().__init__()
        self._queue, self._read, self._prepare, self._keep_alive_s = queue, read, prepare, keep_alive_s
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def emit(event: Event) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        with self._queue.admitted():
            preparing = asyncio.ensure_future(self._prepare(await self._read()))
            watcher = asyncio.create_task(self._watch(receive))
            try:
                await asyncio.wait([preparing, watcher], return_when=asyncio.FIRST_COMPLETED)
                if preparing.cancel():  # so that a prompt that nobody waits for is not tokenised
                    raise client_left()
                prepared = preparing.result()
                builder = CompletionBuilder(prepared, self._queue.loaded.source.name)
                with self._queue.queued(prepared.request, emit):
                    if prepared.stream:
                        await self._stream(builder, send)
                    else:
                        await JsonResponse(await self._collect(builder))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(client_left())

    async def _collect(self, builder: CompletionBuilder) -> Json:
        builder.start()
        while isinstance(event := await self._events.get(), Piece):
            builder.add(event)
        if isinstance(event, ApiError):
            raise event
        builder.end(event)
        return builder.whole(event)

    async def _stream(self, builder: CompletionBuilder, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data, last = _as_events(builder.start()), None
        while last is None:
            await write(data or _KEEP_ALIVE)
            data, last = await self._gather(builder)
        data += _as_events(builder.end(last)) + _DONE if isinstance(last, Result) else _as_events([last.body])
        await write(data, more=False)

    async def _gather(self, builder: CompletionBuilder) -> tuple[bytes, Result | ApiError | None]:
        """The chunks that are ready, and the final event if it came. Empty once a keep-alive is due."""
        data = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._keep_alive_s):
                while not (data and self._events.empty()):
                    if not isinstance(event := await self._events.get(), Piece):
                        return data, event
                    data += _as_events(builder.add(event))
        return data, None


def _as_events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks).encode()

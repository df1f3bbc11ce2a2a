"""A generation's pieces and result, as OpenAI's objects."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from hipfire_cli.engine import Piece, Result
from hipfire_cli.server.orders import Order
from hipfire_cli.text.tool_calls import ToolCall, ToolCallParser

Json = dict[str, Any]


class Reply:
    """`start`, `add` and `end` give the chunks to stream. After them, `whole` gives it all as one."""

    def __init__(self, order: Order, model: str) -> None:
        self._order = order
        self._head = {
            "id": f"{'chatcmpl' if order.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._parser = ToolCallParser(order.schemas) if order.schemas else None
        self._content: list[str] = []
        self._calls: list[Json] = []

    def start(self) -> list[Json]:
        if not self._order.chat:
            return []
        return [self._chunk({"role": "assistant", "content": ""}), *self._answer(self._order.opening)]

    def add(self, piece: Piece) -> list[Json]:
        if piece.kind == "reasoning":
            return [self._chunk({"reasoning_content": piece.text})]
        return self._answer(piece.text)

    def end(self, result: Result) -> list[Json]:
        chunks = self._chunks(self._parser.finish()) if self._parser else []
        chunks.append(self._chunk({}, self._finish_reason(result)))
        if self._order.stream_usage:
            chunks.append(chunks[-1] | {"choices": [], "usage": _usage(result)})
        return chunks

    def whole(self, result: Result) -> Json:
        content = "".join(self._content)
        message: Json = {"role": "assistant", "content": content}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        said = {"message": message} if self._order.chat else {"text": content}
        return self._object("chat.completion", said, self._finish_reason(result)) | {"usage": _usage(result)}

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
        said = {"delta": delta} if self._order.chat else {"text": delta.get("content", "")}
        return self._object("chat.completion.chunk", said, finish_reason)

    def _object(self, chat_kind: str, said: Json, finish_reason: str | None) -> Json:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}
        kind = chat_kind if self._order.chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice]}

    def _finish_reason(self, result: Result) -> str:
        return "tool_calls" if self._calls and result.finish_reason == "stop" else result.finish_reason


def _usage(result: Result) -> Json:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.token_ids),
        "total_tokens": result.prompt_tokens + len(result.token_ids),
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
    }

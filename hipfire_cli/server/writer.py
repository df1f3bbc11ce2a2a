"""What the APIs' responses have in common: replies as a series of parts, which a `Writer` gives a form."""

import secrets
import time
from abc import ABC, abstractmethod

from hipfire_cli.engine import Piece, Result
from hipfire_cli.engine.generation import NO_ANSWER
from hipfire_cli.engine.local_generation import LocalGeneration
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.preparation import PreparedRequest
from hipfire_cli.server.translation import Json
from hipfire_cli.text.reply import TokenLogprob
from hipfire_cli.text.tool_calls import Abandoned, Arguments, CallStart, Part, ToolCall, ToolCallParser

ReplyPart = Piece | CallStart | Arguments | ToolCall


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Choice:
    """One reply. Streamed, a call comes as it is written; otherwise one that never ends is given as text."""

    def __init__(self, index: int, generation: LocalGeneration, *, streamed: bool) -> None:
        self.index, self.generation, self._streamed = index, generation, streamed
        self.request = generation.request
        self.calls = 0
        self.logprobs: list[TokenLogprob] = []  # those that no part has taken yet
        self._seen_logprobs = 0
        self._parser = ToolCallParser(self.request.tools) if self.request.tools else None
        self._open: list[ReplyPart] = []

    def add(self, piece: Piece) -> list[ReplyPart]:
        self.logprobs += piece.logprobs
        self._seen_logprobs += len(piece.logprobs)
        if piece.kind == "reasoning" or not self._parser:
            return [piece]
        return self._parts(self._parser.push(piece.text))

    def finish(self, result: Result) -> list[ReplyPart]:
        self.logprobs += (result.logprobs or [])[self._seen_logprobs :]
        return (
            self._parts(self._parser.finish(cut_short=result.finish_reason == "length"))
            if self._parser
            else []
        )

    def take_logprobs(self) -> list[TokenLogprob]:
        taken, self.logprobs = self.logprobs, []
        return taken

    def _parts(self, found: list[Part]) -> list[ReplyPart]:
        parts: list[ReplyPart] = []
        for part in found:
            self.calls += isinstance(part, ToolCall)
            if isinstance(part, str):
                parts.append(Piece("answer", part))
            elif isinstance(part, Abandoned):
                parts += [Piece("answer", part.text)] * (not self._streamed)
                self._open = []
            elif self._streamed or isinstance(part, ToolCall):
                parts, self._open = [*parts, *self._open, part], []
            else:
                self._open.append(part)
        return parts


class Writer(ABC):
    """`start`, `add`, each choice's `finish`, and `end` give events to stream; then `whole` gives it all."""

    names_events = True  # by their `type`; if not, the stream ends with [DONE]

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        self.prepared, self.model, self.created = prepared, model, int(time.time())

    @abstractmethod
    def start(self) -> list[Json]: ...

    @abstractmethod
    def add(self, choice: Choice, part: ReplyPart) -> list[Json]: ...

    @abstractmethod
    def finish(self, choice: Choice, result: Result) -> list[Json]: ...

    def end(self) -> list[Json]:
        return []

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Json:
        """The event that ends a stream instead."""


def extras(result: Result) -> Json:
    """No API has a finish reason for a reply that only reasons, and a client does not see the log."""
    only_reasoned = result.finish_reason == "stop" and result.reasoning and not result.text
    return {"timings": _timings(result)} | ({"note": NO_ANSWER} if only_reasoned else {})


def spelt_logprobs(logprobs: list[TokenLogprob]) -> list[Json]:
    """As OpenAI's chat and Responses have them."""

    def entry(one: TokenLogprob) -> Json:
        return {"token": one.token, "bytes": one.bytes, "logprob": one.logprob}

    return [entry(one) | {"top_logprobs": list(map(entry, one.top))} for one in logprobs]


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

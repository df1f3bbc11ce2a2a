"""What the APIs' responses have in common: replies as a series of parts, which a `Writer` gives a form."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from hipfire_cli.engine.generation import NO_ANSWER, Result
from hipfire_cli.request.prompt_builder import Request
from hipfire_cli.request.reply_builder import ReplyBuilder, ReplyPart
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.preparation import PreparedRequest
from hipfire_cli.server.wire import Json
from hipfire_cli.text.reply import TokenLogprob


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Choice:
    """One of a response's replies."""

    index: int
    request: Request
    reply: ReplyBuilder
    _taken_logprobs: int = 0

    def take_logprobs(self, part: ReplyPart | Result) -> list[TokenLogprob]:
        """A part's log-probabilities, or for the result those that no part had."""
        taken = (
            (part.logprobs or [])[self._taken_logprobs :] if isinstance(part, Result) else list(part.logprobs)
        )
        self._taken_logprobs += len(taken)
        return taken


class Writer(ABC):
    """Gives replies one API's form.

    `start`, `add`, each choice's `finish`, and `end` give events to stream; then `whole` gives it all.
    """

    names_events = True  # by their `type`
    says_done = False  # a stream ends with [DONE]

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        self.prepared, self.model, self.created = prepared, model, int(time.time())

    @abstractmethod
    def start(self) -> list[Json]: ...

    @abstractmethod
    def add(self, choice: Choice, part: ReplyPart) -> list[Json]: ...

    @abstractmethod
    def finish(self, choice: Choice, result: Result) -> list[Json]: ...

    def keep_alive(self) -> list[Json]:
        """What says that the reply is still to come, in an API whose clients do not count a comment."""
        return []

    def end(self) -> list[Json]:
        return []

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Json:
        """The event that ends a stream instead."""


def extras(result: Result) -> Json:
    """Our own fields: the timings, and a note on a reply that only reasons, for which no API has a name."""
    only_reasoned = result.finish_reason == "stop" and result.reasoning and not result.text
    return {"timings": timings(result)} | ({"note": NO_ANSWER} if only_reasoned else {})


def spelt_logprobs(logprobs: list[TokenLogprob]) -> list[Json]:
    """Log-probabilities as OpenAI's chat and Responses have them."""

    def entry(one: TokenLogprob) -> Json:
        return {"token": one.token, "bytes": one.bytes, "logprob": one.logprob}

    return [entry(one) | {"top_logprobs": list(map(entry, one.top))} for one in logprobs]


def timings(result: Result) -> Json:
    """The timings under llama-server's names, which clients already show."""
    times = result.timings
    return {
        "cache_n": result.cached_tokens,
        "prompt_n": result.prompt_tokens - result.cached_tokens,
        "prompt_ms": 1000 * times.prefill_s,
        "prompt_per_second": times.prefill_tok_s,
        "predicted_n": len(result.token_ids),
        "predicted_ms": 1000 * times.decode_s,
        "predicted_per_second": times.decode_tok_s,
        "draft_n": result.speculation.drafted,
        "draft_n_accepted": result.speculation.accepted,
        "queue_ms": 1000 * times.queue_s,
    }

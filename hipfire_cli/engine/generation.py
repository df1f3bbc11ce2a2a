"""A request in flight as its reader sees it, and its result. A resident's callers import it too."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from hipfire_cli.errors import UsageError
from hipfire_cli.text.reply import Piece, TokenLogprob

NO_ANSWER = "The answer is empty: the model stopped while thinking. Ask again, or turn thinking off."


@dataclass(frozen=True)
class Timings:
    """A request's times. `queue_s` is the wait for a sequence; `decode_s` includes others' shared steps."""

    load_s: float
    prefill_tok_s: float
    decode_tok_s: float
    queue_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0


@dataclass(frozen=True)
class Speculation:
    """What drafting did for a request. `windows` counts every pass after the prompt."""

    mode: str  # "off", or the drafter's name
    windows: int
    drafted: int
    accepted: int
    acceptance_by_depth: list[float]
    ngram_windows: int
    ar_windows: int
    mtp_retired: bool
    cost_source: str


@dataclass(frozen=True)
class Result:
    """A finished request. `dataclasses.asdict` of it is what `hipfire run --json` prints."""

    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    model: str
    device: str
    settings: dict[str, Any]
    timings: Timings
    speculation: Speculation
    cached_tokens: int = 0  # of `prompt_tokens`, those that were not read again
    expert_miss_rate: float | None = None  # while decoding, if the card caches experts
    expert_ram_miss_rate: float | None = None  # the share of the same lookups that went to the disk
    stop_string: str | None = None  # that ended the answer
    logprobs: list[TokenLogprob] | None = None  # for each of `token_ids`, if asked for
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in the chat API's form


@dataclass(frozen=True)
class Ranked:
    """A document's place among those that were given, and how well it answers the query, from 0 to 1."""

    index: int
    relevance_score: float


def result_of(outcome: Result | Exception | None) -> Result:
    """The result of a request that has ended, or else its error."""
    if isinstance(outcome, Result):
        return outcome
    raise outcome or UsageError("This generation was cancelled or interrupted, so it has no result.")


class Source(Protocol):
    """A `Job`, or what stands for one that runs in a resident model."""

    done: bool
    outcome: Result | Exception | None
    retirement: str | None

    def take(self) -> Iterable[object]: ...

    def cancel(self) -> None: ...


class Generation:
    """A request in flight. Iterate for the reply's pieces as they come, or call `result` for all of it.

    Both `advance` the engine as needed. `take` and `done` never do, for a caller that steps it itself.
    """

    def __init__(self, source: Source, advance: Callable[[], object]) -> None:
        self._source, self._advance, self._closed = source, advance, False
        self._pieces: deque[Piece] = deque()

    @property
    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._closed or self._source.done

    @property
    def retirement(self) -> str | None:
        """Why the drafter was retired, once the reply has ended."""
        return self._source.retirement

    def __iter__(self) -> Iterator[Piece]:
        while self._fetch() or not self.done:
            if self._pieces:
                yield self._pieces.popleft()
            else:
                self._advance()
        if isinstance(self._source.outcome, Exception):
            raise self._source.outcome

    def take(self) -> list[Piece]:
        """The pieces that have come and not been read."""
        return [self._pieces.popleft() for _ in range(self._fetch())]

    def result(self) -> Result:
        """Runs whatever is left of the request."""
        for _ in self:
            pass
        return result_of(self._source.outcome)

    def close(self) -> None:
        """Gives up whatever is left of the request."""
        if not self.done:
            self._source.cancel()
        self._closed = True
        self._pieces.clear()

    def _fetch(self) -> int:
        if not self._closed:
            self._pieces += [part for part in self._source.take() if isinstance(part, Piece)]
        return len(self._pieces)

"""A request in flight as its reader sees it, and its result. A resident's callers import it too."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from hipfire_cli.errors import UsageError
from hipfire_cli.text.reply import Piece, TokenLogprob

NO_ANSWER = "The answer is empty: the model stopped while thinking. Ask again, or turn thinking off."


@dataclass(frozen=True)
class Timings:
    """`queue_s` is the wait for a sequence. `decode_s` includes other requests' work in the same steps."""

    load_s: float
    prefill_tok_s: float
    decode_tok_s: float
    queue_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0


@dataclass(frozen=True)
class Speculation:
    """`windows` counts every pass after the prompt, the n-gram and AR ones too."""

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
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    model: str
    device: str
    settings: dict[str, Any]
    timings: Timings
    speculation: Speculation
    cached_tokens: int = 0  # of `prompt_tokens`, those that were not read again
    expert_miss_rate: float | None = None  # while decoding, if the card caches experts
    stop_string: str | None = None  # that ended the answer
    logprobs: list[TokenLogprob] | None = None  # for each of `token_ids`, if asked for


class Generation(ABC):
    """Iterate for the reply's pieces as they come, or call `result` to wait for all of it.

    Both step the engine as needed. `take` and `done` never do, and are for a caller that steps it itself.
    """

    def __init__(self) -> None:
        self.done = False  # finished, failed or cancelled
        self.retirement: str | None = None  # why the drafter was retired, once the reply has ended
        self._pieces: deque[Piece] = deque()
        self._outcome: Result | Exception | None = None

    def __iter__(self) -> Iterator[Piece]:
        return self._read()

    def take(self) -> list[Piece]:
        """The pieces that have come and not been read."""
        return [self._pieces.popleft() for _ in range(len(self._pieces))]

    def result(self) -> Result:
        """Runs whatever is left of the request."""
        for _ in self._read():
            pass
        if not isinstance(self._outcome, Result):
            raise UsageError("This generation failed or was interrupted, so it has no result.")
        return self._outcome

    def close(self) -> None:
        """Gives up whatever is left of the request."""
        if not self.done:
            self._cancel()
            self.done = True
        self._pieces.clear()

    def _read(self) -> Generator[Piece, None, None]:
        while self._pieces or not self.done:
            if self._pieces:
                yield self._pieces.popleft()
            else:
                self._advance()
        if isinstance(self._outcome, Exception):
            raise self._outcome

    @abstractmethod
    def _advance(self) -> None:
        """Runs, or waits for, a step of the engine."""

    @abstractmethod
    def _cancel(self) -> None: ...

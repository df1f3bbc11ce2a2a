"""One request in flight: the loop's windows, cut where AR would stop, as text and then as a result."""

import random
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from hipfire_cli.decoding.costs import CostSource
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.decoding.window import Tally, Window
from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.errors import UsageError
from hipfire_cli.settings import DEFAULT_DEPTH
from hipfire_cli.text.reply import Piece, ReplyStream

NO_ANSWER = "The answer is empty: the model stopped while thinking. Ask again, or turn thinking off."


@dataclass(frozen=True)
class Timings:
    load_s: float
    prefill_tok_s: float
    decode_tok_s: float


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
    cost_source: CostSource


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


class Generation:
    """Iterate for the reply's pieces as they come, or call `result` to wait for all of it.

    The work happens inside those calls, so a generation that is no longer read has stopped.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        request: Request,
        on_window: Callable[[Window], None] | None = None,
        verifier: Verifier | None = None,
    ) -> None:
        options = request.options
        self._loaded, self._request, self._on_window = loaded, request, on_window
        self._verifier = verifier or Verifier(request.sampler, random.Random(options.seed).random)
        self._reply = ReplyStream(
            loaded.tokenizer, request.text, options.stop, split_reasoning=not options.raw
        )
        self._stop_ids = frozenset() if options.ignore_eos else loaded.tokenizer.stop_ids
        self._token_ids: list[int] = []
        self._stop_token: list[int] = []  # empty until one is met
        self._cached_tokens = 0
        self._expert_miss_rate: float | None = None
        self._tally = Tally()
        self.retirement: str | None = None  # why the drafter was retired, once the reply has ended
        self._result: Result | None = None
        self._pieces = loaded.watch.during(self._run())

    def __iter__(self) -> Iterator[Piece]:
        return self._pieces

    def result(self) -> Result:
        """Runs whatever is left of the request."""
        for _ in self._pieces:
            pass
        if self._result is None:
            raise UsageError("This generation failed or was interrupted, so it has no result.")
        return self._result

    def close(self) -> None:
        """Gives up whatever is left of the request."""
        self._pieces.close()

    def _run(self) -> Generator[Piece, None, None]:
        loaded, request, clock = self._loaded, self._request, time.perf_counter
        claim, began = loaded.claim(reuse=request.options.reuse_prefix), clock()
        replayable = request.sampler.temperature > 0 and request.options.seed is not None
        reuse = loaded.turn_tokens if request.options.reuse_prefix else None
        loop = loaded.speculator.loop(
            loaded.sequence, request.strategy, self._verifier, replayable=replayable, reuse=reuse
        )
        loaded.load_s += clock() - began  # Warming up is part of starting, and happens once.

        began = clock()
        self._cached_tokens = loop.prefill(
            request.ids, partial(loaded.reporter.progress, "Reading the prompt")
        )
        prefill_s = clock() - began

        lookups_before = loaded.runner.expert_lookups()
        room = loaded.runner.context - len(request.ids)
        decode_s, began = 0.0, clock()
        for window in loop.decode(min(request.options.max_tokens or room, room)):
            pieces = self._take(window)
            decode_s += clock() - began  # The time that the reader takes is not ours.
            if self._on_window:
                self._on_window(window)
            yield from pieces
            if self._stopped:
                break
            loaded.check_claim(claim)
            began = clock()

        if loaded.holds(claim):
            chosen, missed = (
                now - before
                for now, before in zip(loaded.runner.expert_lookups(), lookups_before, strict=True)
            )
            self._expert_miss_rate = missed / chosen if chosen else None
        self.retirement = loop.policy.retirement
        if reuse and loaded.holds(claim):
            loop.keep_reply(len(request.ids) + len(self._token_ids) + len(self._stop_token))
        pieces = self._reply.finish()
        self._result = self._summarise(prefill_s, decode_s)
        yield from pieces
        if self._stopped and not self._result.text and (self._reply.is_reasoning or self._result.reasoning):
            loaded.reporter.note(NO_ANSWER)

    @property
    def _stopped(self) -> bool:
        return bool(self._stop_token) or self._reply.stopped

    def _take(self, window: Window) -> list[Piece]:
        """Token by token, so that the reply ends where it would without speculation."""
        self._tally.add(window)
        pieces = []
        for token in window.emitted:
            if token in self._stop_ids:
                self._stop_token = [token]
            else:
                self._token_ids.append(token)
                pieces += self._reply.push(token)
            if self._stopped:
                break
        return pieces

    def _summarise(self, prefill_s: float, decode_s: float) -> Result:
        loaded, request, tally, strategy = self._loaded, self._request, self._tally, self._request.strategy
        prefilled = len(request.ids) - 1 - self._cached_tokens
        decoded = len(self._token_ids) + len(self._stop_token)
        return Result(
            text=self._reply.answer,
            reasoning=self._reply.reasoning,
            token_ids=self._token_ids,
            finish_reason="stop" if self._stopped else "length",
            prompt_tokens=len(request.ids),
            model=loaded.source.name,
            device=loaded.device,
            settings={
                **asdict(request.options),
                "mtp_k": strategy.depth or strategy.free_depth or request.options.mtp_k or DEFAULT_DEPTH,
                "context": loaded.runner.context,
                "state_quant": loaded.settings.state_quant,
                "requantize": loaded.source.model.requantized or "off",
            },
            timings=Timings(loaded.load_s, prefilled / prefill_s, decoded / decode_s),
            speculation=Speculation(
                mode=strategy.mode,
                windows=tally.windows,
                drafted=sum(tally.drafted),
                accepted=sum(tally.accepted),
                acceptance_by_depth=tally.acceptance_by_depth,
                ngram_windows=tally.free_windows,
                ar_windows=tally.ar_windows,
                mtp_retired=self.retirement is not None,
                cost_source=loaded.speculator.table.source,
            ),
            cached_tokens=self._cached_tokens,
            expert_miss_rate=self._expert_miss_rate,
        )

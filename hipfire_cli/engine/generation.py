"""One request in flight: the loop's windows, cut where AR would stop, as text."""

import random
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict
from functools import partial

from hipfire_cli.engine.result import Result, Speculation, Timings
from hipfire_cli.engine.runtime import Request, Runtime
from hipfire_cli.errors import UsageError
from hipfire_cli.settings import DEFAULT_DEPTH
from hipfire_cli.speculation.verification import Referee
from hipfire_cli.speculation.window import Tally, Window
from hipfire_cli.text.reply import Piece, ReplyStream


class Generation:
    """Iterate for the reply's pieces as they come, or call `result` to wait for all of it.

    The work happens inside those calls, so a generation that is no longer read has stopped.
    """

    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        on_window: Callable[[Window], None] | None = None,
        referee: Referee | None = None,
    ) -> None:
        options = request.options
        self._runtime, self._request, self._on_window = runtime, request, on_window
        self._referee = referee or Referee(request.sampler, random.Random(options.seed).random)
        self._reply = ReplyStream(
            runtime.tokenizer, request.text, options.stop, split_reasoning=not options.raw
        )
        self._stop_ids = frozenset() if options.ignore_eos else runtime.tokenizer.stop_ids
        self._token_ids: list[int] = []
        self._stop_token: list[int] = []  # empty until one is met
        self._cached_tokens = 0
        self._tally = Tally()
        self._retirement: str | None = None
        self._result: Result | None = None
        self._pieces = self._run()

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
        runtime, request, clock = self._runtime, self._request, time.perf_counter
        claim, began = runtime.claim(), clock()
        replayable = request.sampler.temperature > 0 and request.options.seed is not None
        reusing = request.options.reuse_prefix
        loop = runtime.speculator.loop(
            request.strategy, self._referee, replayable=replayable, reusing=reusing
        )
        runtime.load_s += clock() - began  # Warming up is part of starting, and happens once.

        began, progress = clock(), partial(runtime.reporter.progress, "Reading the prompt")
        if reusing:
            self._cached_tokens = loop.resume(request.ids, runtime.markers, progress)
        else:
            loop.prefill(request.ids, progress)
        prefill_s = clock() - began

        room = runtime.model.context - len(request.ids)
        decode_s, began = 0.0, clock()
        for window in loop.decode(request.ids, min(request.options.max_tokens or room, room)):
            pieces = self._take(window)
            decode_s += clock() - began  # The time that the reader takes is not ours.
            if self._on_window:
                self._on_window(window)
            yield from pieces
            if self._stopped:
                break
            runtime.check_claim(claim)
            began = clock()

        self._retirement = loop.policy.retirement
        if reusing and runtime.holds(claim):
            loop.keep_reply([*request.ids, *self._token_ids, *self._stop_token], window)
        pieces = self._reply.finish()
        self._result = self._summarise(prefill_s, decode_s)
        yield from pieces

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
        runtime, request, tally, strategy = self._runtime, self._request, self._tally, self._request.strategy
        prefilled = len(request.ids) - 1 - self._cached_tokens
        decoded = len(self._token_ids) + len(self._stop_token)
        return Result(
            text=self._reply.answer,
            reasoning=self._reply.reasoning,
            token_ids=self._token_ids,
            finish_reason="stop" if self._stopped else "length",
            prompt_tokens=len(request.ids),
            model=runtime.source.name,
            device=runtime.device,
            settings={
                **asdict(request.options),
                "mtp_k": strategy.depth or strategy.ngram_depth or request.options.mtp_k or DEFAULT_DEPTH,
                "context": runtime.model.context,
                "state_quant": runtime.settings.state_quant,
            },
            timings=Timings(runtime.load_s, prefilled / prefill_s, decoded / decode_s),
            speculation=Speculation(
                mode=strategy.mode,
                windows=tally.windows,
                drafted=sum(tally.drafted),
                accepted=sum(tally.accepted),
                acceptance_by_depth=tally.acceptance_by_depth,
                ngram_windows=tally.ngram_windows,
                ar_windows=tally.ar_windows,
                mtp_retired=self._retirement is not None,
                cost_source=runtime.speculator.table.source,
            ),
            cached_tokens=self._cached_tokens,
        )

"""A request that runs in this process: its windows, cut where AR would stop, as text and then as a result."""

import time
from collections.abc import Callable
from dataclasses import asdict

from hipfire_cli.decoding.loop import Loop
from hipfire_cli.decoding.verification import Verifier, verifier_for
from hipfire_cli.decoding.window import Tally, Window
from hipfire_cli.engine.generation import NO_ANSWER, Generation, Result, Speculation, Timings
from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.engine.scheduler import Job
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.settings import DEFAULT_DEPTH
from hipfire_cli.text.reply import Piece, ReplyStream


class LocalGeneration(Generation):
    """Unless it is `submit`ted, it starts when it is first read, and abandons the last that started so.

    Making one never touches the device. The scheduler calls `start`, `prompt_read`, `add` and `end`.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        request: Request,
        on_window: Callable[[Window], None] | None = None,
        verifier: Verifier | None = None,
        trace: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__()
        options = request.options
        self._loaded, self._request, self._on_window, self._trace = loaded, request, on_window, trace
        self._verifier = verifier or verifier_for(request.sampler, options.seed)
        self._reply = ReplyStream(
            loaded.tokenizer, request.text, options.stop, split_reasoning=not options.raw
        )
        self._stop_ids = frozenset() if options.ignore_eos else loaded.tokenizer.stop_ids
        self._token_ids: list[int] = []
        self._stop_token: list[int] = []  # empty until one is met
        self._spelt = 0  # of the ids
        self.spells_on_take = False  # so that the next pass need not wait for text, unless that may stop it
        self._tally = Tally()
        self._lookups = 0, 0  # in the expert cache, before the reply
        self._submitted: float | None = None
        self._queue_s = 0.0
        context = loaded.runner.context
        most = min(len(request.ids) + (options.max_tokens or context), context)
        self.job = Job(request.ids, most, options.reuse_prefix)

    def submit(self, *, exclusive: bool = False) -> None:
        self._loaded.watch.check()
        self._loaded.scheduler.submit(self.job, self, exclusive=exclusive)
        self._submitted = time.perf_counter()

    def _advance(self) -> None:
        if self._submitted is None:
            self.submit(exclusive=True)
        self._loaded.scheduler.step()

    def _cancel(self) -> None:
        self.job.cancelled = True

    def take(self) -> list[Piece]:
        self._spell()
        return super().take()

    def _spell(self) -> None:
        for token in self._token_ids[self._spelt :]:
            self._pieces += self._reply.push(token)
        self._spelt = len(self._token_ids)

    def start(self, sequence: Sequence) -> Loop:
        loaded, request, began = self._loaded, self._request, time.perf_counter()
        self._queue_s = max(began - (self._submitted or began) - self.job.prefill_s, 0.0)
        reuse = loaded.turn_tokens if request.options.reuse_prefix else None
        loop = loaded.speculator.loop(sequence, request.strategy, self._verifier, reuse=reuse)
        loaded.load_s += time.perf_counter() - began  # Warming up is part of starting, and happens once.
        self._lookups = loaded.runner.expert_lookups()
        return loop

    def prompt_read(self, done: int, total: int) -> None:
        if done == total:
            self._lookups = self._loaded.runner.expert_lookups()
        self._loaded.reporter.progress("Reading the prompt", done, total)

    def add(self, window: Window) -> int | None:
        """Token by token, so that the reply ends where it would without speculation."""
        self._tally.add(window)
        for token in window.emitted:
            if token in self._stop_ids:
                self._stop_token = [token]
            else:
                self._token_ids.append(token)
                if self._request.options.stop or not self.spells_on_take:
                    self._spell()
            if self._stopped:
                break
        if self._on_window:
            self._on_window(window)
        if self._trace:
            self._trace(window.trace_line(self._loaded.tokenizer.decode))
        length = len(self._token_ids) + len(self._stop_token)
        return length if self._stopped or len(self._request.ids) + length == self.job.most else None

    def end(self, error: Exception | None, *, finished: bool) -> None:
        self.done, self._outcome = True, None if self.job.cancelled else error
        if finished and self.job.loop:
            self.retirement = self.job.loop.policy.retirement
            self._spell()
            self._pieces += self._reply.finish()
            self._outcome = result = self._summarise()
            if self._stopped and not result.text and (self._reply.is_reasoning or result.reasoning):
                self._loaded.reporter.note(NO_ANSWER)

    @property
    def _stopped(self) -> bool:
        return bool(self._stop_token) or self._reply.stopped

    def _summarise(self) -> Result:
        loaded, request, tally, job = self._loaded, self._request, self._tally, self.job
        strategy, prefilled = request.strategy, len(request.ids) - 1 - job.cached_tokens
        decoded = len(self._token_ids) + len(self._stop_token)
        chosen, missed = (
            now - was for now, was in zip(loaded.runner.expert_lookups(), self._lookups, strict=True)
        )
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
            timings=Timings(
                loaded.load_s,
                prefilled / job.prefill_s,
                decoded / job.decode_s,
                self._queue_s,
                job.prefill_s,
                job.decode_s,
            ),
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
            cached_tokens=job.cached_tokens,
            expert_miss_rate=missed / chosen if chosen else None,
        )

"""A request that runs in this process: its windows, cut where AR would stop, as text and then as a result."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.decoding.loop import Loop
from hipfire_cli.decoding.verification import Verifier, verifier_for
from hipfire_cli.decoding.window import Tally, Window
from hipfire_cli.engine.generation import NO_ANSWER, Generation, Result, Speculation, Timings
from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.engine.scheduler import Job
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Steering, log_softmax, top_candidates
from hipfire_cli.settings import DEFAULT_DEPTH
from hipfire_cli.text.call_watcher import CallWatcher
from hipfire_cli.text.reply import Kind, Piece, ReplyStream, TokenLogprob

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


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
        self._loaded, self.request, self._on_window, self._trace = loaded, request, on_window, trace
        self._verifier = verifier or verifier_for(request.sampler, options.seed)
        self._reply = ReplyStream(
            loaded.tokenizer, request.text, options.stop, split_reasoning=not options.raw
        )
        self._stop_ids = frozenset() if options.ignore_eos else loaded.tokenizer.stop_ids
        self._token_ids: list[int] = []
        self._stop_token: list[int] = []  # empty until one is met
        self._spelt = 0  # of the ids
        self._calls = CallWatcher(request.tools) if request.tools else None
        self._texts: dict[Kind, list[str]] = {"reasoning": [], "answer": []}
        self._logprobs: list[TokenLogprob] = []
        self.reasoning_tokens = 0
        self._given_logprobs = 0  # with pieces
        self.prompt_logprobs: list[TokenLogprob] = []  # from its second token on, if the request scores it
        self.spells_on_take = False  # so that the next pass need not wait for text, unless that may stop it
        self._tally = Tally()
        self._lookups = 0, 0  # in the expert cache, before the reply
        self._submitted: float | None = None
        self._queue_s = 0.0
        context = loaded.runner.context
        most = min(len(request.ids) + (options.max_tokens or context), context)
        self.job = Job(request.ids, most, options.reuse_prefix and not request.scores_prompt)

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
            self._spelt += 1
            self.reasoning_tokens += self._reply.is_reasoning
            self._give(self._watched(self._reply.push(token)))

    def _watched(self, pieces: list[Piece]) -> list[Piece]:
        return [passed for piece in pieces for passed in self._calls.push(piece)] if self._calls else pieces

    def _give(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._texts[piece.kind].append(piece.text)
            if new := self._logprobs[self._given_logprobs : self._spelt]:
                piece, self._given_logprobs = replace(piece, logprobs=tuple(new)), self._spelt
            self._pieces.append(piece)

    def _logprob(self, token: int, row: NDArray[np.float32]) -> TokenLogprob:
        values, count = log_softmax(row), self.request.options.logprobs
        top = [
            self._entry(best, values.item(best))
            for best in (top_candidates(row, count).ids.tolist() if count else ())
        ]
        return replace(self._entry(token, values.item(token)), top=top)

    def _entry(self, token: int, logprob: float) -> TokenLogprob:
        data = self._loaded.tokenizer.token_bytes(token)
        return TokenLogprob(token, data.decode(errors="replace"), list(data), max(logprob, _LEAST_LOGPROB))

    @property
    def first_prompt_token(self) -> TokenLogprob:
        """Nothing comes before it, so it is certain."""
        return self._entry(self.request.ids[0], 0.0)

    def _score_prompt(self, start: int, logits: NDArray[np.float32]) -> None:
        self.prompt_logprobs += map(self._logprob, self.request.ids[start + 1 :], logits)

    def start(self, sequence: Sequence) -> Loop:
        loaded, request, began = self._loaded, self.request, time.perf_counter()
        self._queue_s = max(began - (self._submitted or began) - self.job.prefill_s, 0.0)
        reuse = loaded.turn_tokens if self.job.reuse else None
        loop = loaded.speculator.loop(sequence, request.strategy, self._verifier, reuse=reuse)
        loop.constraint, loop.drafts_forced = loaded.constraint(request), request.strategy.mode != "off"
        if request.options.logit_bias or request.options.logprobs is not None:
            loop.steering = Steering(
                request.options.logit_bias or {}, None, request.options.logprobs is not None
            )
        loop.on_prompt_logits = self._score_prompt if request.scores_prompt else None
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
        eager = (
            self.request.options.stop
            or not self.spells_on_take
            or (self.request.tools and self.request.tools.single)
        )
        for token, candidates in zip_longest(window.emitted, window.rows):
            if token in self._stop_ids:
                self._stop_token = [token]
            else:
                self._token_ids.append(token)
                if candidates and candidates.row is not None:
                    self._logprobs.append(self._logprob(token, candidates.row))
                if eager:
                    self._spell()
            if self._stopped:
                break
        if self._on_window:
            self._on_window(window)
        if self._trace:
            self._trace(window.trace_line(self._loaded.tokenizer.decode))
        length = len(self._token_ids) + len(self._stop_token)
        return length if self._stopped or len(self.request.ids) + length == self.job.most else None

    def end(self, error: Exception | None, *, finished: bool) -> None:
        self.done, self._outcome = True, None if self.job.cancelled else error
        if finished and self.job.loop:
            self.retirement = self.job.loop.policy.retirement
            self._spell()
            self._give(self._watched(self._reply.finish()))
            if self._calls:
                self._give(self._calls.finish(stopped_reasoning=self._stopped and self._reply.is_reasoning))
            self._outcome = result = self._summarise()
            if self._stopped and not result.text and (self._reply.is_reasoning or result.reasoning):
                self._loaded.reporter.note(NO_ANSWER)

    @property
    def _stopped(self) -> bool:
        return bool(self._stop_token) or self._reply.stopped or bool(self._calls and self._calls.done)

    def _summarise(self) -> Result:
        loaded, request, tally, job = self._loaded, self.request, self._tally, self.job
        strategy, prefilled = request.strategy, len(request.ids) - 1 - job.cached_tokens
        decoded = len(self._token_ids) + len(self._stop_token)
        chosen, missed = (
            now - was for now, was in zip(loaded.runner.expert_lookups(), self._lookups, strict=True)
        )
        return Result(
            text="".join(self._texts["answer"]),
            reasoning="".join(self._texts["reasoning"]),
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
                "cache_type_k": loaded.settings.cache_type_k,
                "cache_type_v": loaded.settings.cache_type_v,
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
            stop_string=self._reply.stopped_by,
            logprobs=None if request.options.logprobs is None else self._logprobs,
        )

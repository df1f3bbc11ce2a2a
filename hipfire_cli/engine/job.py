"""A `Job`: one request on its way through the scheduler, from its first token to its result."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.decoding.constraint import Constraint, Phase
from hipfire_cli.decoding.loop import Loop, Proposal, TurnTokens
from hipfire_cli.decoding.verification import Verifier, verifier_for
from hipfire_cli.decoding.window import Tally, Window
from hipfire_cli.engine.generation import NO_ANSWER, Result, Speculation, Timings
from hipfire_cli.families.pictures import Pictures
from hipfire_cli.loading.model import Model
from hipfire_cli.ops.expert_cache import Lookups
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.request.options import FLAGS
from hipfire_cli.request.prompt_builder import Request
from hipfire_cli.request.reply_builder import ReplyBuilder, ReplyPart
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.snapshot import Snapshot
from hipfire_cli.sampling import Candidates, Steering
from hipfire_cli.settings import DEFAULT_DEPTH

_PHASES = {True: Phase.REASONING, False: Phase.ANSWER, None: Phase.OPENING}


@dataclass(eq=False)
class Sender:
    """Who sent one or more jobs. `since` is when it arrived, or one of them last ended."""

    since: float = field(default_factory=time.perf_counter)


class Job:
    """A request with its loop and its reply. Any thread may make one, or `cancel` it.

    `on_window` is given each window, and `trace` a line for each. Other keywords are the `ReplyBuilder`'s.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        reporter: Reporter = SILENT,
        *,
        verifier: Verifier | None = None,
        on_window: Callable[[Window], None] | None = None,
        trace: Callable[[str], None] | None = None,
        has_next_turn: bool = True,
        sender: Sender | None = None,
        **reply: bool,
    ) -> None:
        options, context = request.options, model.runner.context
        self._model, self._reporter, self._on_window, self._trace = model, reporter, on_window, trace
        self._verifier = verifier or verifier_for(request.sampler, options.seed)
        self._strategy = model.speculator.strategy(
            options.spec or "auto",
            options.mtp_k,
            fixed=options.fixed_depth,
            sampled=request.sampler.temperature > 0,
        )
        self._tally = Tally()
        self._lookups = Lookups()  # in the expert cache, before the reply

        self.request, self.prompt, self.sender = request, request.prompt.ids, sender
        self.pictures = Pictures(request.prompt.frames, request.prompt.picture_token)
        self.reply = ReplyBuilder(model.tokenizer, request, **reply)
        self.most = min(len(self.prompt) + (options.max_tokens or context), context)  # tokens, with the reply
        self.reuse = options.reuse_prefix and not request.scores_prompt
        self.has_next_turn = has_next_turn  # as far as is known; if so, its reply is worth reading again

        self.loop: Loop | None = None
        self.sequence: Sequence | None = None
        self.suspended: Snapshot | None = None
        self.cached_tokens = 0
        self.submitted: float | None = None
        self.queue_s = self.prefill_s = 0.0
        self.decode_s = 0.0  # with others' work in the same steps, and without the time between steps

        self.cancelled = self.done = False
        self.outcome: Result | Exception | None = None
        self.retirement: str | None = None

    def cancel(self) -> None:
        self.cancelled = True

    def take(self) -> list[ReplyPart]:
        return self.reply.take()

    @property
    def has_room(self) -> bool:
        """Whether it has a sequence that can hold any next window."""
        sequence = self.sequence
        return bool(sequence and min(len(sequence.tokens) + DECODE_ROWS - 1, self.most) <= sequence.capacity)

    def begin(self, sequence: Sequence) -> None:
        """Makes its loop, and finds how much of the prompt the sequence has read already."""
        model, request, began = self._model, self.request, time.perf_counter()
        options, tags = request.options, request.template.format.reasoning
        self.queue_s = max(began - (self.submitted or began) - self.prefill_s, 0.0)
        opening = model.tokenizer.encode_within(tags.token) if self.reuse else []
        turns = TurnTokens(model.tokenizer.stop_ids, opening[0] if len(opening) == 1 else None)
        loop = model.speculator.loop(
            sequence,
            self._strategy,
            self._verifier,
            reuse=turns if self.reuse else None,
            note=self._reporter.note,
        )
        if request.grammar or options.reasoning_budget is not None:
            phase = _PHASES[request.prompt.reasons]
            loop.constraint = Constraint(
                model.tokenizer, tags, request.grammar, phase, options.reasoning_budget
            )
            loop.drafts_forced = self._strategy.mode != "off"
        if options.logit_bias or options.logprobs is not None:
            loop.steering = Steering(options.logit_bias or {}, None, options.logprobs is not None)
        loop.on_prompt_logits = self.reply.score_prompt if request.scores_prompt else None
        model.load_s += time.perf_counter() - began  # Warming up is part of starting, and happens once.
        self.loop, self._lookups, began = loop, model.runner.expert_lookups(), time.perf_counter()
        self.cached_tokens = loop.begin(self.prompt, self.pictures)
        self.prefill_s += time.perf_counter() - began

    def read(self) -> None:
        """Prefills some of the prompt."""
        assert self.loop
        began, total = time.perf_counter(), len(self.prompt) - 1 - self.cached_tokens
        left = self.loop.read()
        self.prefill_s += time.perf_counter() - began
        self._model.watch.check()
        if left <= 0:
            self._lookups = self._model.runner.expert_lookups()
        self._reporter.progress("Reading the prompt", max(total - left, 0), total)

    def settle(self, proposal: Proposal, rows: Iterable[Candidates]) -> bool:
        """Verifies a window, and adds it to the reply. Returns whether that has ended."""
        assert self.loop
        window = self.loop.settle(proposal, rows)
        self._tally.add(window)
        self.reply.add(window.emitted, window.rows)
        if self._on_window:
            self._on_window(window)
        if self._trace:
            self._trace(window.trace_line(self._model.tokenizer.decode))
        return self.reply.stopped or len(self.prompt) + self.reply.length == self.most

    def end(self, error: Exception | None, *, finished: bool) -> None:
        """Sets its outcome. With no error, a job that is not `finished` was cancelled or interrupted."""
        loop, self.loop = self.loop, None  # It refers to the sequence, whose memory a kept job must not hold.
        self.done, self.outcome = True, None if self.cancelled else error
        if finished and loop:
            self.retirement = loop.policy.retirement
            self.outcome = self._result(stopped=self.reply.finish())
            if self.reply.only_reasoned:
                self._reporter.note(NO_ANSWER)

    def _result(self, *, stopped: bool) -> Result:
        model, reply, tally, strategy = self._model, self.reply, self._tally, self._strategy
        options, prefilled = self.request.options, len(self.prompt) - 1 - self.cached_tokens
        chosen, missed, read = model.runner.expert_lookups().plus(self._lookups, -1)
        return Result(
            text=reply.text("answer"),
            reasoning=reply.text("reasoning"),
            token_ids=reply.token_ids,
            finish_reason="length" if not stopped else "tool_calls" if reply.tool_calls else "stop",
            prompt_tokens=len(self.prompt),
            model=model.source.name,
            device=model.device,
            settings={
                **{name: getattr(options, name) for name in (*FLAGS, "reuse_prefix")},
                **{
                    name: getattr(model.config, name)
                    for name in ("state_quant", "cache_type_k", "cache_type_v")
                },
                "mtp_k": strategy.depth or strategy.free_depth or options.mtp_k or DEFAULT_DEPTH,
                "context": model.runner.context,
                "requantize": model.source.model.requantized or "off",
            },
            timings=Timings(
                model.load_s,
                prefilled / self.prefill_s,
                reply.length / self.decode_s,
                self.queue_s,
                self.prefill_s,
                self.decode_s,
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
                cost_source=model.speculator.table.source,
            ),
            cached_tokens=self.cached_tokens,
            expert_miss_rate=missed / chosen if chosen else None,
            expert_ram_miss_rate=read / chosen if chosen and model.runner.disk_tiers else None,
            stop_string=reply.stop_string,
            logprobs=None if options.logprobs is None else reply.logprobs,
            tool_calls=reply.tool_calls,
        )

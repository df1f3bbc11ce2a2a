"""From a request's flags and the HIPFIRE_* switches to a warmed-up loop."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.loop import Loop, TurnTokens
from hipfire_cli.decoding.policy import (
    ArTimings,
    ClockPrices,
    FixedPolicy,
    MissPrices,
    PricedPolicy,
    Stalls,
    TablePrices,
)
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.drafter import Drafter
from hipfire_cli.drafters.ngram import NgramDrafter
from hipfire_cli.errors import ModelError
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Sampler
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH, LoadConfig, Spec

_WARM_UP_STEPS = 6
_WARM_UP_MS = 50.0

Note = Callable[[str], None]


@dataclass(frozen=True)
class Strategy:
    """How one request speculates. `depth` caps the main drafter and `free_depth` the free one; 0 is none."""

    mode: str
    depth: int = 0
    free_depth: int = 0
    fixed: bool = True
    long_copies: bool = False  # the free drafter rarely goes deep, so those plans wait until they are needed


class Speculator:
    """What outlives a request: the runner, its drafters, their cost table and the AR timings."""

    def __init__(
        self,
        runner: Runner,
        drafter: Drafter | None,
        table: CostTable,
        settings: LoadConfig,
        clock: Callable[[], float] = time.perf_counter,
        *,
        drafter_file: Path | None = None,
    ) -> None:
        self.runner = runner
        self.drafter = drafter
        self.free_drafter: Drafter = NgramDrafter(settings.ngram_match)
        self.table = table
        self._settings = settings
        self._clock = clock
        self._ar_timings, self._stalls = ArTimings(), Stalls()
        self._drafter_file = drafter_file
        self._told: Note | None = None  # who last heard that the drafter failed

    def new_sequence(self, capacity: int) -> Sequence:
        """A sequence with the drafter's own memory, which is so never claimed in the middle of a request."""
        sequence = self.runner.new_sequence(capacity)
        if self.drafter:
            self.drafter.observe(sequence)
        return sequence

    def strategy(self, spec: Spec, mtp_k: int | None, *, fixed: bool, sampled: bool) -> Strategy:
        settings, main = self._settings, self.drafter.name if self.drafter else None
        if spec == "off" or (sampled and not settings.mtp_sampled):
            return Strategy("off")
        if spec == "ngram" or (not main and settings.mtp_ngram):
            if mtp_k or fixed:
                return Strategy("ngram", 0, mtp_k or DEFAULT_DEPTH, fixed)
            return self._with_copies("ngram", 0)
        if not (drafter := self.drafter):
            return Strategy("off")
        depth = min(mtp_k or drafter.usual_depth, drafter.most_depth)
        if settings.mtp_ngram and spec != "model" and not fixed:
            return self._with_copies(drafter.name, depth)
        return Strategy(drafter.name, depth, 0, fixed)

    def _with_copies(self, mode: str, depth: int) -> Strategy:
        if not self._settings.ngram_max:
            return Strategy(mode, depth, MAX_DEPTH, fixed=False, long_copies=True)
        return Strategy(mode, depth, self._settings.ngram_max, fixed=False)

    def loop(
        self,
        sequence: Sequence,
        strategy: Strategy,
        verifier: Verifier,
        *,
        by_table: bool = False,
        confidence: bool = True,
        reuse: TurnTokens | None = None,
        note: Note | None = None,
    ) -> Loop:
        """A warmed-up loop. Measurements can make it decide `by_table`, or without drafts' `confidence`.

        A drafter whose numbers are not finite is retired with a `note`. Without one, that is an error.
        """
        settings, drafter = self._settings, self.drafter
        if not (strategy.depth or (reuse and drafter and drafter.taps)):  # that one cannot catch up later
            drafter = None
        free_drafter = self.free_drafter if strategy.free_depth else None
        usual_copy = DEFAULT_DEPTH if strategy.long_copies else strategy.free_depth
        rows = max(strategy.depth, usual_copy) + 1
        self._warm_up(rows, [each for each in (drafter, free_drafter) if each])
        policy: FixedPolicy | PricedPolicy = FixedPolicy(strategy.depth)
        if not strategy.fixed:
            if settings.ar_floor and not self._ar_timings:
                self._time_ar_steps(verifier.sampler)
            clocked = settings.ar_floor and not by_table
            prices = ClockPrices(self.table, self._ar_timings) if clocked else TablePrices(self.table)
            policy = PricedPolicy(
                MissPrices(prices, self._stalls) if self.runner.disk_tiers and not by_table else prices,
                deepest=strategy.depth,
                free_min=max(min(settings.ngram_min or DEFAULT_DEPTH, strategy.free_depth), 1),
                floor=settings.ar_floor,
                confidence=confidence,
                drafts_at_once=bool(drafter and drafter.drafts_at_once),
            )
        return Loop(
            self.runner,
            sequence,
            verifier,
            policy,
            drafter,
            free_drafter,
            strategy.free_depth,
            reuse,
            self._clock,
            on_drafter_failure=partial(self._retire_drafter, policy, note),
        )

    def _retire_drafter(self, policy: FixedPolicy | PricedPolicy, note: Note | None) -> None:
        """Retires it for this request only, since another's tokens may not reach the damage."""
        damage = f"The drafter in {self._drafter_file} produced a NaN or infinity. Its weights may be damaged"
        if not note:
            raise ModelError(f"{damage}.")
        policy.retire("its numbers were not finite")
        if note != self._told:
            self._told = note
            note(f"{damage}, so replies go on without it.")

    def _warm_up(self, rows: int, drafters: list[Drafter]) -> None:
        """Runs each plan once, since a slow first run would tell the floor nothing about the drafter."""
        for drafter in drafters:
            self.runner.expose(drafter.taps)
            drafter.warm_up(rows)
        self.runner.warm_up(rows)

    def _time_ar_steps(self, sampler: Sampler) -> None:
        """Times a few AR steps, to steady the timing of a process's very first, which is slow."""
        sequence, spent = self.runner.new_sequence(1 + _WARM_UP_STEPS), 0.0
        loop = Loop(
            self.runner,
            sequence,
            Verifier(sampler, random.Random(0).random),
            FixedPolicy(0),
            clock=self._clock,
        )
        loop.begin([0])
        while len(sequence.tokens) < sequence.capacity and spent <= _WARM_UP_MS:
            proposal = loop.propose(1)
            window = loop.settle(proposal, *self.runner.candidates(proposal.span))
            self._ar_timings.steady(window.position, window.verify_ms - window.stall_ms)
            spent += window.ms

"""From a request's flags and the HIPFIRE_* switches to a warmed-up loop."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.loop import Loop, TurnTokens
from hipfire_cli.decoding.policy import ArTimings, ClockPrices, FixedPolicy, Policy, PricedPolicy, TablePrices
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.drafter import Drafter
from hipfire_cli.drafters.ngram import NgramDrafter
from hipfire_cli.errors import UsageError
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Sampler
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH, Settings, Spec

DRAFTER_NOUNS = {
    "mtp": "an MTP head",
    "model": "a draft model",
    "eagle3": "an EAGLE-3 drafter",
    "dflash": "a DFlash drafter",
    "dspark": "a DSpark drafter",
}
_WARM_UP_STEPS = 6
_WARM_UP_MS = 50.0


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
        settings: Settings,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner = runner
        self.drafter = drafter
        self.free_drafter: Drafter = NgramDrafter(settings.ngram_match)
        self.table = table
        self._settings = settings
        self._clock = clock
        self._ar_timings = ArTimings()

    def new_sequence(self, capacity: int) -> Sequence:
        """The drafter's own memory is claimed with it, and not in the middle of a request."""
        sequence = self.runner.new_sequence(capacity)
        if self.drafter:
            self.drafter.observe(sequence)
        return sequence

    def strategy(self, spec: Spec, mtp_k: int | None, *, fixed: bool, sampled: bool) -> Strategy:
        settings, main = self._settings, self.drafter.name if self.drafter else None
        if spec in DRAFTER_NOUNS and spec != main:
            raise UsageError(
                f"--spec {spec} needs {DRAFTER_NOUNS[spec]}, and none is loaded. Name one with --draft."
            )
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
        if self._settings.long_copies and not self._settings.ngram_max:
            return Strategy(mode, depth, MAX_DEPTH, fixed=False, long_copies=True)
        return Strategy(mode, depth, self._settings.ngram_max or DEFAULT_DEPTH, fixed=False)

    def loop(
        self,
        sequence: Sequence,
        strategy: Strategy,
        verifier: Verifier,
        *,
        by_table: bool = False,
        reuse: TurnTokens | None = None,
    ) -> Loop:
        """With `by_table` it decides from the cost table and its counts alone, never from the clock."""
        settings, drafter = self._settings, self.drafter
        if not (strategy.depth or (reuse and drafter and drafter.taps)):  # that one cannot catch up later
            drafter = None
        free_drafter = self.free_drafter if strategy.free_depth else None
        usual_copy = DEFAULT_DEPTH if strategy.long_copies else strategy.free_depth
        rows = max(strategy.depth, usual_copy) + 1
        self._warm_up(rows, [each for each in (drafter, free_drafter) if each])
        policy: Policy = FixedPolicy(strategy.depth)
        if not strategy.fixed:
            if settings.ar_floor and not self._ar_timings:
                self._time_ar_steps(verifier.sampler)
            clocked = settings.ar_floor and not by_table
            policy = PricedPolicy(
                ClockPrices(self.table, self._ar_timings) if clocked else TablePrices(self.table),
                deepest=strategy.depth,
                free_min=max(min(settings.ngram_min, strategy.free_depth), 1),
                floor=settings.ar_floor,
                confidence=settings.draft_confidence,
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
        )

    def _warm_up(self, rows: int, drafters: list[Drafter]) -> None:
        """A plan's first run is slow, and would tell the floor nothing about the drafter."""
        for drafter in drafters:
            self.runner.expose(drafter.taps)
            drafter.warm_up(rows)
        self.runner.warm_up(rows)

    def _time_ar_steps(self, sampler: Sampler) -> None:
        """A process's very first step is slow too, so it gets a few others to be steadied by."""
        sequence, verifier = (
            self.runner.new_sequence(1 + _WARM_UP_STEPS),
            Verifier(sampler, random.Random(0).random),
        )
        loop = Loop(self.runner, sequence, verifier, FixedPolicy(0), clock=self._clock)
        loop.prefill([0])
        spent = 0.0
        for window in loop.decode(sequence.capacity - 1):
            self._ar_timings.steady(window.position, window.verify_ms)
            spent += window.ms
            if spent > _WARM_UP_MS:
                break

"""From a request's flags and the HIPFIRE_* switches to a warmed-up loop."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from hipfire_cli.architectures.model import Model
from hipfire_cli.errors import UsageError
from hipfire_cli.sampling.sampler import Sampler
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH, Settings, Spec
from hipfire_cli.speculation.costs import CostTable
from hipfire_cli.speculation.drafters import Drafter
from hipfire_cli.speculation.loop import Loop
from hipfire_cli.speculation.ngrams import NgramPool
from hipfire_cli.speculation.policy import FixedPolicy, Policy, PricedPolicy
from hipfire_cli.speculation.prices import ArTimings, ClockPrices, TablePrices
from hipfire_cli.speculation.verification import Referee

Mode = Literal["off", "mtp", "ngram", "model"]

_WARM_UP_STEPS = 6
_WARM_UP_MS = 50.0


@dataclass(frozen=True)
class Strategy:
    """How one request speculates. `depth` caps the native drafter and `ngram_depth` the pool; 0 is none."""

    mode: Mode
    depth: int = 0
    ngram_depth: int = 0
    fixed: bool = True


_EVERYTHING = Strategy("mtp", MAX_DEPTH, fixed=False)


class Speculator:
    """What outlives a request: the model, its drafter, their cost table and the AR timings."""

    def __init__(
        self,
        model: Model,
        drafter: Drafter | None,
        table: CostTable,
        settings: Settings,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.model = model
        self.drafter = drafter
        self.table = table
        self._settings = settings
        self._clock = clock
        self._ar_timings = ArTimings()
        self._warm_rows = 0
        self._drafter_is_warm = False

    def strategy(self, spec: Spec, mtp_k: int | None, *, fixed: bool, sampled: bool) -> Strategy:
        settings, native = self._settings, self.drafter.source if self.drafter else None
        if spec in ("mtp", "model") and spec != native:
            lacking = "an MTP head" if spec == "mtp" else "a draft model"
            raise UsageError(f"--spec {spec} needs {lacking}, and none is loaded. Name one with --draft.")
        if spec == "off" or (sampled and not settings.mtp_sampled):
            return Strategy("off")
        if spec == "ngram" or (not native and settings.mtp_ngram):
            return Strategy("ngram", 0, mtp_k or (DEFAULT_DEPTH if fixed else settings.ngram_max), fixed)
        if not native:
            return Strategy("off")
        takeovers = settings.mtp_ngram and spec != "model" and not fixed
        return Strategy(native, mtp_k or DEFAULT_DEPTH, settings.ngram_max if takeovers else 0, fixed)

    def loop(self, strategy: Strategy, referee: Referee, *, replayable: bool, reusing: bool = False) -> Loop:
        """A replayable loop decides from the table and its counts alone, never from the clock."""
        # Warming up overwrites the caches, so all of it comes before the first prefix that is to be kept.
        self._warm_up(_EVERYTHING if reusing else strategy, referee.sampler)
        settings = self._settings
        policy: Policy = FixedPolicy(strategy.depth)
        if not strategy.fixed:
            clocked = settings.ar_floor and not replayable
            policy = PricedPolicy(
                ClockPrices(self.table, self._ar_timings) if clocked else TablePrices(self.table),
                deepest=strategy.depth,
                ngram_min=max(min(settings.ngram_min, strategy.ngram_depth), 1),
                floor=settings.ar_floor,
            )
        follows = reusing and self.drafter is not None and self.drafter.source == "mtp"
        drafter = self.drafter if strategy.depth or follows else None
        pool = NgramPool(settings.ngram_match, strategy.ngram_depth) if strategy.ngram_depth else None
        return Loop(
            self.model, referee, policy, drafter, pool, settings.penalty_prepass, self._clock, follows
        )

    def _warm_up(self, strategy: Strategy, sampler: Sampler) -> None:
        """A plan's first run is slow, and the floor would blame the drafter for it."""
        rows = min(max(strategy.depth, strategy.ngram_depth) + 1, self.model.context)
        if rows > self._warm_rows:
            self.model.warm_up(range(self._warm_rows + 1, rows + 1))
            self._warm_rows = rows
        if strategy.depth and self.drafter and not self._drafter_is_warm:
            self.drafter.warm_up()
            self._drafter_is_warm = True
        if not strategy.fixed and self._settings.ar_floor and not self._ar_timings:
            self._time_ar_steps(sampler)

    def _time_ar_steps(self, sampler: Sampler) -> None:
        """A process's very first step is slow too, so it gets a few others to be steadied by."""
        referee = Referee(sampler, random.Random(0).random)
        loop = Loop(
            self.model, referee, FixedPolicy(0), None, None, self._settings.penalty_prepass, self._clock
        )
        loop.prefill([0])
        spent = 0.0
        for window in loop.decode([0], min(_WARM_UP_STEPS, self.model.context - 1)):
            self._ar_timings.steady(window.position, window.verify_ms)
            spent += window.ms
            if spent > _WARM_UP_MS:
                break

"""Who drafts the next window, and how deep. It is pure: times arrive inside the windows that are recorded.

The main drafter costs time, so it is asked only once it has been chosen, and is retired if it does not pay.
The free drafter is asked before every window, and takes that window if its guess promises as much. It must
draw nothing at random, since its whole guess is seen before any of it is chosen.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from hipfire_cli.decoding.confidence import Chances, EarlyStop, Earnings
from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.window import Window
from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.settings import MAX_DEPTH

_REMEMBERED = 9
# An AR step slows as the context grows, so old timings count only from nearby, and are renewed.
_NEARBY_TOKENS = 512
_RETIME_TOKENS = 256
# How many AR steps of measured extra cost weigh as much as the table's own opinion.
_TABLE_WEIGHT = 0.25
_MOST_PROBED_SHARE = 0.5  # of a step that goes on misses; past it, every wrong draft costs nearly a step


class ArTimings:
    """The latest AR steps of a loaded model. They outlive a request, to steady the next one's timing."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)

    def __len__(self) -> int:
        return len(self._latest)

    def steady(self, position: int, ms: float) -> float:
        """Remembers this timing, and returns the lower quartile of those at a similar depth.

        Noise only ever adds time, and too slow an AR step would excuse a drafter that does not pay.
        """
        if 0 < ms < math.inf:
            self._latest.append((position, ms))
        reach = max(_NEARBY_TOKENS, position // 4)
        nearby = sorted(ms for at, ms in self._latest if abs(at - position) <= reach)
        return nearby[len(nearby) // 4] if nearby else ms


class TablePrices:
    """Prices windows by the cost table alone, so the same counts always lead to the same decisions."""

    ar_timing_due = False
    worth_probing = True  # with drafts that are not expected to pay

    def __init__(self, table: CostTable) -> None:
        depths = range(len(table.rows_ms))
        self._listed = {
            free: [table.break_even(depth, free_drafts=free) for depth in depths] for free in (False, True)
        }
        self._step, self._block = table.draft_ms / table.rows_ms[0], table.block_ms / table.rows_ms[0]
        self._main_scale = 1.0
        self._table = table

    def among(self, requests: int) -> "TablePrices":
        """The prices of one of several requests in a pass, which all wait for its drafts."""
        return TablePrices(self._table.shared_by(requests))

    def step(self) -> float:
        """The part of the main drafter's costs that is making one draft."""
        return self._step * self._main_scale

    def block(self) -> float:
        """The part of the main drafter's costs that it spends on any window."""
        return self._block * self._main_scale

    def _wasted(self, window: Window) -> float:
        """By the table, what the drafts that were not sent cost."""
        return window.unsent * self._step + (self._block if window.unsent and not window.drafts else 0.0)

    def costs(self, *, free: bool) -> list[float]:
        """A window's cost by depth, for the free drafter or for the main one."""
        return self._listed[free]

    def price(self, window: Window) -> float:
        """What such a window usually costs."""
        return self.costs(free=window.free)[len(window.drafts)] + self._wasted(window) * self._main_scale

    def charge(self, window: Window) -> float:
        """What the window cost; NaN if its timing makes no sense."""
        return self.price(window)


class ClockPrices(TablePrices):
    """Keeps the table's shape, and scales what drafts add to an AR step by what they lately did add."""

    def __init__(self, table: CostTable, ar_timings: ArTimings) -> None:
        super().__init__(table)
        self._ar_timings = ar_timings
        self._ar_ms = math.nan
        self._ar_position = 0
        self._corrected = dict(self._listed)
        self._extras: dict[bool, deque[tuple[float, float]]] = {
            free: deque(maxlen=_REMEMBERED) for free in (False, True)
        }

    def costs(self, *, free: bool) -> list[float]:
        return self._corrected[free]

    def charge(self, window: Window) -> float:
        if not (window.verify_ms > 0 and window.draft_ms >= 0 and math.isfinite(window.ms)):
            return math.nan
        if not window.drafts:
            self._ar_ms = self._ar_timings.steady(window.position, window.verify_ms)
            self._ar_position = window.position
        else:
            self._ar_ms = min(self._ar_ms, window.verify_ms)  # One row cannot cost more than several.
        untimed = math.isnan(
            self._ar_ms
        )  # A constraint's drafts, or a shared pass, can come before any AR step.
        self.ar_timing_due = untimed or window.position - self._ar_position >= _RETIME_TOKENS
        if window.cold or untimed:
            return self.price(window)
        cost = window.ms / self._ar_ms
        if window.drafts:
            self._correct(window, cost)
        return cost

    def _correct(self, window: Window, cost: float) -> None:
        free, listed = window.free, self._listed[window.free]
        extra = max(listed[len(window.drafts)] - 1, 0) + self._wasted(window)
        self._extras[free].append((cost - 1, extra))
        extras = sorted(self._extras[free], key=lambda pair: pair[0] - pair[1])
        # The worst may be another process's doing; one stall must not condemn a drafter.
        trusted = extras[:-1] or [(0.0, 0.0)]
        measured, predicted = map(sum, zip(*trusted, strict=True))
        scale = (max(measured, 0) + _TABLE_WEIGHT) / (predicted + _TABLE_WEIGHT)
        self._corrected[free] = [1 + scale * max(steps - 1, 0) for steps in listed]
        if not free:
            self._main_scale = scale


class Stalls:
    """How a row's time divides between waiting for the disk and computing. It outlives a request."""

    def __init__(self) -> None:
        self._waiting = self._rows = self._computing = self._passes = 0.0

    def record(self, rows: int, stall_ms: float, ar_ms: float) -> None:
        """`ar_ms` is what one row would have taken without misses."""
        self._waiting, self._rows = self._waiting * _DECAY + stall_ms, self._rows * _DECAY + rows
        self._computing, self._passes = self._computing * _DECAY + ar_ms, self._passes * _DECAY + 1

    @property
    def share(self) -> float:
        if not self._waiting:
            return 0.0
        return 1 / (1 + self._computing / self._passes / (self._waiting / self._rows))


class MissPrices(TablePrices):
    """Adds misses of a disk tier to other prices. Experts that no cache holds are rarely chosen twice, so
    each row waits as long as the first. A window is charged the mean wait, since its own is mostly luck.
    """

    def __init__(self, computing: TablePrices, stalls: Stalls, *, alone: bool = True) -> None:
        self._computing, self._stalls, self._alone = computing, stalls, alone
        self.worth_probing = stalls.share < _MOST_PROBED_SHARE

    def among(self, requests: int) -> TablePrices:
        return MissPrices(self._computing.among(requests), self._stalls, alone=False)

    def _with_misses(self, cost: float, rows: int) -> float:
        return cost + self._stalls.share * (rows - cost)

    def step(self) -> float:
        return self._with_misses(self._computing.step(), 0)

    def block(self) -> float:
        return self._with_misses(self._computing.block(), 0)

    def costs(self, *, free: bool) -> list[float]:
        return [
            self._with_misses(cost, rows) for rows, cost in enumerate(self._computing.costs(free=free), 1)
        ]

    def price(self, window: Window) -> float:
        return self._with_misses(self._computing.price(window), 1 + len(window.drafts))

    def charge(self, window: Window) -> float:
        computed, rows = replace(window, verify_ms=window.verify_ms - window.stall_ms), 1 + len(window.drafts)
        if self._alone and not window.cold and computed.verify_ms > 0:
            self._stalls.record(
                rows, window.stall_ms, computed.verify_ms / self._computing.costs(free=True)[rows - 1]
            )
        cost = self._computing.charge(computed)
        self.ar_timing_due = self._computing.ar_timing_due
        self.worth_probing = self._stalls.share < _MOST_PROBED_SHARE
        return self._with_misses(cost, rows)


# Old counts fade, so an estimate that stopped the drafting drifts back to the prior and is tried again.
_DECAY = 0.97
_PRIOR_HITS, _PRIOR_TRIES = 1.4, 2.0
_POOLED_TRIES = 4.0
# The free drafter is scored whether or not it is sent, so it is safe to start by believing it.
_FREE_TRUST = 3.0

_STAKE = 0.1  # AR steps that a block drafter may spend on drafts past its usual depth

PROBES = 3
# Three windows say little about acceptance, so a drafter that has had a hit may lose this many AR steps.
ALLOWED_LOSS = 3.0


class Acceptance:
    """One drafter's running acceptance at each depth, given that the drafts before it were accepted."""

    def __init__(self, deepest: int = MAX_DEPTH) -> None:
        self._hits = [0.0] * deepest
        self._tries = [0.0] * deepest

    def record(self, drafted: int, accepted: int) -> None:
        """Counts a window, in which `drafted` is 0 if this drafter sat it out."""
        self._hits = [hits * _DECAY + (depth < accepted) for depth, hits in enumerate(self._hits)]
        tried = min(drafted, accepted + 1)
        self._tries = [tries * _DECAY + (depth < tried) for depth, tries in enumerate(self._tries)]

    def pooled(self) -> float:
        """The acceptance over all depths."""
        return (sum(self._hits) + _PRIOR_HITS) / (sum(self._tries) + _PRIOR_TRIES)

    def expected_tokens(self, deepest: int) -> list[float]:
        """The tokens to expect at each depth from 0 to `deepest`: 1 + a1 + a1 a2 + ..."""
        pooled, expected, reached = self.pooled(), [1.0], 1.0
        for depth in range(deepest):
            reached *= (self._hits[depth] + _POOLED_TRIES * pooled) / (self._tries[depth] + _POOLED_TRIES)
            expected.append(expected[-1] + reached)
        return expected


def best_depth(expected: Sequence[float], costs: Sequence[float], least: int = 0) -> tuple[int, float]:
    """The depth, from `least` on, with the most tokens per cost, and that rate. Ties go to the shallower."""
    rates = [expected[depth] / costs[depth] for depth in range(least, len(expected))]
    best = max(rates)
    return least + rates.index(best), best


class Floor:
    """The AR floor: a drafter that does not pay for itself is retired for the rest of the request."""

    def __init__(self) -> None:
        self.retirement: str | None = None
        """Why the drafter was retired, once it has been."""
        self._windows = 0
        self._accepted = 0
        self._lost = 0.0

    @property
    def probing(self) -> bool:
        return self._windows < PROBES and not self.retirement

    @property
    def behind(self) -> bool:
        return self._lost >= ALLOWED_LOSS

    def reject_timing(self) -> None:
        self.retirement = "the clock gave an invalid timing"

    def count(self, accepted: int) -> None:
        """Counts a window's hits. A shared pass shows no more, as its cost is not the drafter's alone."""
        self._windows += 1
        self._accepted += accepted
        if not (self.probing or self._accepted):
            self.retirement = f"its {PROBES} probe windows accepted nothing"

    def record(self, accepted: int, cost: float, expected: Sequence[float], costs: Sequence[float]) -> None:
        """Judges the drafter after one of its windows. Costs are in AR steps; the lists go by depth."""
        self.count(accepted)
        self._lost += cost - (accepted + 1)
        if self.probing or self.retirement:
            return
        if self._windows == PROBES and best_depth(range(1, len(expected) + 1), costs)[0] == 0:
            self.retirement = "its windows cost more than even perfect drafts would save"
        elif self.behind and best_depth(expected, costs)[0] == 0:
            self.retirement = "no depth was cheaper than plain decoding"


class Choice(NamedTuple):
    """The next window's depth, of which 0 is an AR step. With a `stop`, it may end short of that."""

    depth: int
    free: bool = False
    stop: EarlyStop | None = None


class Policy(Protocol):
    @property
    def retirement(self) -> str | None:
        """Why the main drafter gets no more work in this request, if so."""

    def choose(self, room: int, guess: Sequence[Draft], requests: int = 1) -> Choice:
        """Picks the next window, of at most `room` drafts. `guess` is what the free drafter offers.

        The pass has rows of that many `requests`, this one included.
        """

    def record(self, window: Window) -> None: ...


class FixedPolicy:
    """The main drafter at one depth; with depth 0, whatever the free drafter offers, or else AR."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self.retirement: str | None = None

    def retire(self, reason: str) -> None:
        self._depth, self.retirement = 0, reason

    def choose(self, room: int, guess: Sequence[Draft], requests: int = 1) -> Choice:
        return Choice(min(self._depth or len(guess), room), free=not self._depth)

    def record(self, window: Window) -> None:
        """Does nothing, since there is nothing to learn."""


class PricedPolicy:
    """The depth chooser, free takeovers and the floor. `deepest` is 0 without a main drafter.

    Without `confidence`, a draft's chance is judged by its depth alone.
    """

    def __init__(
        self,
        prices: TablePrices,
        *,
        deepest: int,
        free_min: int,
        floor: bool,
        confidence: bool = True,
        drafts_at_once: bool = False,
    ) -> None:
        self._prices = prices
        self._prices_among = {1: prices}
        self._alone = True
        self._deepest = deepest
        self._free_min = free_min
        self._floor = Floor() if floor and deepest else None
        self._opens_with_ar = floor
        self._confidence, self._drafts_at_once = confidence, drafts_at_once
        self._main, self._main_chances = Acceptance(deepest), Chances()
        self._free, self._free_chances = Acceptance(), Chances(_FREE_TRUST)
        self._earnings = Earnings()
        self._guess: Sequence[Draft] = ()
        self._stop: EarlyStop | None = None
        self._retirement: str | None = None

    @property
    def retirement(self) -> str | None:
        return self._floor.retirement if self._floor else self._retirement

    def retire(self, reason: str) -> None:
        self._floor, self._retirement = None, reason

    def choose(self, room: int, guess: Sequence[Draft], requests: int = 1) -> Choice:
        if requests not in self._prices_among:
            self._prices_among[requests] = self._prices_among[1].among(requests)
        self._guess, self._stop = guess, None
        self._prices, self._alone = self._prices_among[requests], requests == 1
        if self._alone and (self._opens_with_ar or self._prices.ar_timing_due):
            return Choice(0)
        room = min(room, (MAX_DEPTH + 1) // requests - 1)  # an even share of the pass's rows
        depth, rate = self._main_window(room)
        if depth and self._confidence and self._alone:
            rate = self._earnings.rate(prior=rate)
        guessed = min(len(guess), room)
        if guessed >= self._free_min and not (depth and self._floor and self._floor.probing):
            free_depth, free_rate = self._free_window(guessed)
            if free_rate >= rate:
                return Choice(free_depth, free=True)
        # A drafter that is behind is judged by whole windows, since picked drafts would flatter it.
        if depth and self._confidence and not (self._floor and self._floor.behind):
            return self._stopping_early(depth, rate, room)
        return Choice(depth)

    def _main_window(self, room: int) -> tuple[int, float]:
        deepest = 0 if self.retirement else min(self._deepest, room)
        if not deepest:
            return 0, 1.0
        # Under the floor a drafter keeps working, and so keeps being measured, until it is retired.
        least = 1 if self._floor and (self._alone or self._floor.probing) else 0
        least *= self._prices.worth_probing
        return best_depth(self._main.expected_tokens(deepest), self._prices.costs(free=False), least)

    def _free_window(self, guessed: int) -> tuple[int, float]:
        if self._confidence:
            expected = self._free_chances.expected_tokens([each.confidence for each in self._guess[:guessed]])
        else:
            expected = self._free.expected_tokens(guessed)
        return best_depth(expected, self._prices.costs(free=True), self._free_min)

    def _stopping_early(self, usual_depth: int, rate: float, room: int) -> Choice:
        depth, step = min(self._deepest, room), self._prices.step()
        rows = [cost - step * made for made, cost in enumerate(self._prices.costs(free=False)[: depth + 1])]
        rows[0] += (block := self._prices.block())  # That is spent by the time any draft is judged.
        if self._drafts_at_once:  # Steps that may go unused are a gamble, and once made they cost no more.
            spare = max(int(_STAKE / max(step, _STAKE / MAX_DEPTH)), 1) if block else 1
            depth, step = min(usual_depth + spare, depth), 0.0
        least = 0 if self._floor and not self._floor.probing and self._main_chances.trusted else 1
        self._stop = EarlyStop(self._main_chances, rows[: depth + 1], step, rate, self._main.pooled(), least)
        return Choice(depth, stop=self._stop)

    def record(self, window: Window) -> None:
        self._opens_with_ar &= not self._alone
        cost = self._prices.charge(window)
        self._score_guess(window.emitted)
        if not self._deepest or self.retirement:
            return
        main = bool(window.drafts or window.unsent) and not window.free
        self._main.record(*((len(window.drafts), window.accepted) if main else (0, 0)))
        if self._confidence:
            self._main_chances.record(self._stop.sent if self._stop else (), window.accepted)
            if main and self._alone:
                self._earnings.record(len(window.emitted), self._prices.price(window))
        if self._floor and math.isnan(cost):
            self._floor.reject_timing()
        elif self._floor and main and not self._alone:
            self._floor.count(window.accepted)
        elif self._floor and main:
            expected = self._main.expected_tokens(self._deepest)
            self._floor.record(window.accepted, cost, expected, self._prices.costs(free=False))

    def _score_guess(self, emitted: list[int]) -> None:
        """Scores the free drafter's guess by the emitted tokens, whoever drafted them."""
        if self._confidence and not self._guess:  # Every guess is scored, so counts need not fade in between.
            return
        right = [ours.token == true for ours, true in zip(self._guess, emitted, strict=False)]
        accepted = [*right, False].index(False)
        if self._confidence:
            self._free_chances.record([each.confidence for each in self._guess[: len(right)]], accepted)
        else:
            self._free.record(len(right), accepted)

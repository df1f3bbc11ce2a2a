"""The cost of a window in AR steps: from the table alone, or from the table corrected by the clock."""

import math
from collections import deque

from hipfire_cli.speculation.costs import CostTable
from hipfire_cli.speculation.window import Window

_REMEMBERED = 9
# An AR step slows as the context grows, so old timings count only from nearby, and are renewed.
_NEARBY_TOKENS = 512
_RETIME_TOKENS = 256
# How many AR steps of measured extra cost weigh as much as the table's own opinion.
_TABLE_WEIGHT = 0.25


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
    """Never looks at a time, so the same counts always lead to the same decisions."""

    ar_timing_due = False

    def __init__(self, table: CostTable) -> None:
        depths = range(len(table.rows_ms))
        self._listed = {
            ngram: [table.break_even(depth, free_drafts=ngram) for depth in depths] for ngram in (False, True)
        }

    def costs(self, *, ngram: bool) -> list[float]:
        """By depth, for the n-gram pool or for the native drafter."""
        return self._listed[ngram]

    def charge(self, window: Window) -> float:
        """What the window cost; NaN if its timing makes no sense."""
        return self._listed[window.source == "ngram"][len(window.drafts)]


class ClockPrices(TablePrices):
    """Keeps the table's shape, and scales what drafts add to an AR step by what they lately did add."""

    def __init__(self, table: CostTable, ar_timings: ArTimings) -> None:
        super().__init__(table)
        self._ar_timings = ar_timings
        self._ar_ms = math.nan
        self._ar_position = 0
        self._corrected = dict(self._listed)
        self._extras: dict[bool, deque[tuple[float, float]]] = {
            ngram: deque(maxlen=_REMEMBERED) for ngram in (False, True)
        }

    def costs(self, *, ngram: bool) -> list[float]:
        return self._corrected[ngram]

    def charge(self, window: Window) -> float:
        if not (window.verify_ms > 0 and window.draft_ms >= 0 and math.isfinite(window.ms)):
            return math.nan
        if window.source == "ar":
            self._ar_ms = self._ar_timings.steady(window.position, window.verify_ms)
            self._ar_position = window.position
        else:
            self._ar_ms = min(self._ar_ms, window.verify_ms)  # One row cannot cost more than several.
        self.ar_timing_due = window.position - self._ar_position >= _RETIME_TOKENS
        cost = window.ms / self._ar_ms
        if window.drafts and not math.isnan(cost):
            self._correct(window.source == "ngram", len(window.drafts), cost)
        return cost

    def _correct(self, ngram: bool, depth: int, cost: float) -> None:
        listed = self._listed[ngram]
        self._extras[ngram].append((cost - 1, max(listed[depth] - 1, 0)))
        extras = sorted(self._extras[ngram], key=lambda pair: pair[0] - pair[1])
        # The worst may be another process's doing; one stall must not condemn a drafter.
        trusted = extras[:-1] or [(0.0, 0.0)]
        measured, predicted = map(sum, zip(*trusted, strict=True))
        scale = (max(measured, 0) + _TABLE_WEIGHT) / (predicted + _TABLE_WEIGHT)
        self._corrected[ngram] = [1 + scale * max(steps - 1, 0) for steps in listed]

"""Who drafts the next window, and how deep. Pure: times arrive inside the windows that are recorded."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from hipfire_cli.speculation.chooser import Acceptance, best_depth
from hipfire_cli.speculation.floor import Floor
from hipfire_cli.speculation.prices import TablePrices
from hipfire_cli.speculation.window import Window


class Choice(NamedTuple):
    """Depth 0 is an AR step."""

    depth: int
    ngram: bool = False


class Policy(Protocol):
    @property
    def retirement(self) -> str | None:
        """Why the native drafter gets no more work in this request, if so."""

    def choose(self, room: int, guess: Sequence[int]) -> Choice:
        """`room` is how many drafts the request can still use; `guess` is what the pool offers."""

    def record(self, window: Window) -> None: ...


class FixedPolicy:
    """The native drafter at one depth; with depth 0, whatever the pool offers, or else AR."""

    retirement = None

    def __init__(self, depth: int) -> None:
        self._depth = depth

    def choose(self, room: int, guess: Sequence[int]) -> Choice:
        return Choice(min(self._depth or len(guess), room), ngram=not self._depth)

    def record(self, window: Window) -> None:
        """There is nothing to learn."""


class PricedPolicy:
    """The depth chooser, n-gram takeovers and the floor. `deepest` is 0 without a native drafter."""

    def __init__(self, prices: TablePrices, *, deepest: int, ngram_min: int, floor: bool) -> None:
        self._prices = prices
        self._deepest = deepest
        self._ngram_min = ngram_min
        self._floor = Floor() if floor and deepest else None
        self._opens_with_ar = floor
        self._native = Acceptance()
        self._ngram = Acceptance()
        self._guess: Sequence[int] = ()

    @property
    def retirement(self) -> str | None:
        return self._floor.retirement if self._floor else None

    def choose(self, room: int, guess: Sequence[int]) -> Choice:
        self._guess = guess
        if self._opens_with_ar or self._prices.ar_timing_due:
            return Choice(0)
        depth, rate = self._native_window(room)
        guessed = min(len(guess), room)
        if guessed >= self._ngram_min and not (self._floor and self._floor.probing):
            expected = self._ngram.expected_tokens(guessed)
            ngram_depth, ngram_rate = best_depth(expected, self._prices.costs(ngram=True), self._ngram_min)
            if ngram_rate >= rate:
                return Choice(ngram_depth, ngram=True)
        return Choice(depth)

    def _native_window(self, room: int) -> tuple[int, float]:
        deepest = 0 if self.retirement else min(self._deepest, room)
        if not deepest:
            return 0, 1.0
        # Under the floor a drafter keeps working, and so keeps being measured, until it is retired.
        least = 1 if self._floor else 0
        return best_depth(self._native.expected_tokens(deepest), self._prices.costs(ngram=False), least)

    def record(self, window: Window) -> None:
        self._opens_with_ar = False
        cost = self._prices.charge(window)
        # Whoever drafted, the emitted tokens show how the pool's guess would have fared.
        right = [ours == true for ours, true in zip(self._guess, window.emitted, strict=False)]
        self._ngram.record(len(right), [*right, False].index(False))
        if not self._deepest or self.retirement:
            return
        native = window.source not in ("ar", "ngram")
        self._native.record(*((len(window.drafts), window.accepted) if native else (0, 0)))
        if self._floor and math.isnan(cost):
            self._floor.reject_timing()
        elif self._floor and native:
            expected = self._native.expected_tokens(self._deepest)
            self._floor.record(window.accepted, cost, expected, self._prices.costs(ngram=False))

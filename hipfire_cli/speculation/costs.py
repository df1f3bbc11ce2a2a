"""What a window costs on one device with one model."""

import statistics
from dataclasses import dataclass
from typing import Literal

from hipfire_cli.settings import MAX_DEPTH

CostSource = Literal["calibrated", "published", "generic"]

# The generic prior, in AR steps: each further row, and a draft step of an MTP head.
GENERIC_ROW_SHARE = 0.2
GENERIC_HEAD_SHARE = 0.1


@dataclass(frozen=True)
class CostTable:
    """`rows_ms[k]` is a target pass of k + 1 rows, with its sampling; `draft_ms` is one draft step."""

    rows_ms: tuple[float, ...]
    draft_ms: float
    source: CostSource

    @classmethod
    def from_line(cls, base_ms: float, per_row_ms: float, draft_ms: float, source: CostSource) -> "CostTable":
        return cls(tuple(base_ms + per_row_ms * extra for extra in range(MAX_DEPTH + 1)), draft_ms, source)

    @classmethod
    def generic(cls, draft_share: float) -> "CostTable":
        """Only ratios steer decisions, so an AR step is simply 1."""
        return cls.from_line(1.0, GENERIC_ROW_SHARE, draft_share, "generic")

    def window_ms(self, depth: int, *, free_drafts: bool = False) -> float:
        return self.rows_ms[depth] + (0.0 if free_drafts else depth * self.draft_ms)

    def break_even(self, depth: int, *, free_drafts: bool = False) -> float:
        """The tokens that a window must emit to match AR, which is its cost in AR steps."""
        return self.window_ms(depth, free_drafts=free_drafts) / self.rows_ms[0]

    def fit(self) -> tuple[float, float]:
        """Base and per-row milliseconds of the least-squares line through the buckets."""
        per_row_ms, base_ms = statistics.linear_regression(range(len(self.rows_ms)), self.rows_ms)
        return base_ms, per_row_ms

"""What repeated measurements of a speed-up support. Advice about speed goes by this, never by one figure."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_STUDENT = {1: 12.71, 2: 4.30, 3: 3.18}  # two-sided 95% quantiles, by degrees of freedom


class Interval(NamedTuple):
    low: float
    high: float


def interval(ratios: Sequence[float]) -> Interval:
    """The 95% confidence interval of their geometric mean. A single one rules out nothing."""
    if (freedom := len(ratios) - 1) < 1:
        return Interval(0, math.inf)
    logs = list(map(math.log, ratios))
    quantile = _STUDENT.get(freedom, 1.96 + 2.4 / freedom + 3.2 / freedom**2)
    mean, margin = statistics.fmean(logs), quantile * statistics.stdev(logs) / math.sqrt(len(logs))
    return Interval(math.exp(mean - margin), math.exp(mean + margin))

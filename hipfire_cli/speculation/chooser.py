"""The depth that promises the most tokens for its cost."""

from collections.abc import Sequence

from hipfire_cli.settings import MAX_DEPTH

# Old counts fade, so an estimate that stopped the drafting drifts back to the prior and is tried again.
_DECAY = 0.97
_PRIOR_HITS, _PRIOR_TRIES = 1.4, 2.0
_POOLED_TRIES = 4.0


class Acceptance:
    """One drafter's running acceptance at each depth, given that the drafts before it were accepted."""

    def __init__(self) -> None:
        self._hits = [0.0] * MAX_DEPTH
        self._tries = [0.0] * MAX_DEPTH

    def record(self, drafted: int, accepted: int) -> None:
        """Called for every window; `drafted` is 0 when this drafter sat it out."""
        self._hits = [hits * _DECAY + (depth < accepted) for depth, hits in enumerate(self._hits)]
        tried = min(drafted, accepted + 1)
        self._tries = [tries * _DECAY + (depth < tried) for depth, tries in enumerate(self._tries)]

    def expected_tokens(self, deepest: int) -> list[float]:
        """For each depth from 0 to `deepest`: 1 + a1 + a1 a2 + ..."""
        pooled = (sum(self._hits) + _PRIOR_HITS) / (sum(self._tries) + _PRIOR_TRIES)
        expected, reached = [1.0], 1.0
        for depth in range(deepest):
            reached *= (self._hits[depth] + _POOLED_TRIES * pooled) / (self._tries[depth] + _POOLED_TRIES)
            expected.append(expected[-1] + reached)
        return expected


def best_depth(expected: Sequence[float], costs: Sequence[float], least: int = 0) -> tuple[int, float]:
    """The depth, from `least` on, with the most tokens per cost, and that rate. Ties go to the shallower."""
    rates = [expected[depth] / costs[depth] for depth in range(least, len(expected))]
    best = max(rates)
    return least + rates.index(best), best

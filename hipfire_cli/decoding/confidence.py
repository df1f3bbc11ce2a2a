"""Ending a window's drafts early, where the drafter is unsure. Like the rest of the policy, it is pure.

Nothing here ever sees a token. Rejection sampling is exact only if a draft is sent whichever token was drawn.
"""

import math
from collections.abc import Sequence

_BANDS = 5
_DECAY = 0.97
_PRIOR_HITS, _PRIOR_TRIES = 1.4, 2.0
_POOLED_TRIES = 16.0
# The log odds that a drafter's confidences are right. They are bounded, so that they can turn.
_ENOUGH_TRUST, _MOST_TRUST = 0.5, 5.0
_SLACK = 0.01  # no outcome is taken to be impossible
_PRIOR_COST = 4.0  # AR steps


class Chances:
    """A draft's chance is a blend of its confidence and the running acceptance in that band of confidence.

    Each is weighted by how well it has foretold the verdicts. A request has too few drafts to improve on an
    honest confidence, but enough to expose one that is not.
    """

    def __init__(self, trust: float = 0.0) -> None:
        self._hits = [0.0] * _BANDS
        self._tries = [0.0] * _BANDS
        self._pooled = _PRIOR_HITS / _PRIOR_TRIES
        self._trust = trust
        self._weight = 1 / (1 + math.exp(-self._trust))

    @property
    def trusted(self) -> bool:
        """Whether its confidences have proved right. Until then every window has a draft, to test them."""
        return self._trust > _ENOUGH_TRUST

    def of(self, confidence: float) -> float:
        return self._weight * confidence + (1 - self._weight) * self._acceptance(_band(confidence))

    def record(self, confidences: Sequence[float], accepted: int) -> None:
        """Counts a window's verdicts. Old counts fade, so a band that was given up on is tried again."""
        hits = self._hits = [count * _DECAY for count in self._hits]
        tries = self._tries = [count * _DECAY for count in self._tries]
        trust = self._trust * _DECAY
        for depth, claimed in enumerate(confidences[: accepted + 1]):
            band = _band(claimed)
            counted = self._acceptance(band)
            tries[band] += 1
            if depth < accepted:
                hits[band] += 1
                trust += math.log((claimed + _SLACK) / (counted + _SLACK))
            else:
                trust += math.log((1 - claimed + _SLACK) / (1 - counted + _SLACK))
        self._pooled = (sum(hits) + _PRIOR_HITS) / (sum(tries) + _PRIOR_TRIES)
        self._trust = min(max(trust, -_MOST_TRUST), _MOST_TRUST)
        self._weight = 1 / (1 + math.exp(-self._trust))

    def _acceptance(self, band: int) -> float:
        return (self._hits[band] + _POOLED_TRIES * self._pooled) / (self._tries[band] + _POOLED_TRIES)

    def expected_tokens(self, confidences: Sequence[float]) -> list[float]:
        """The tokens to expect of a window with each number of these drafts, from none to all."""
        expected, reached = [1.0], 1.0
        for confidence in confidences:
            reached *= self.of(confidence)
            expected.append(expected[-1] + reached)
        return expected


def _band(confidence: float) -> int:
    return int(confidence * _BANDS) if confidence < 1 else _BANDS - 1


class Earnings:
    """A drafter's running tokens for an AR step's cost. That is what a row must earn to be worth adding."""

    def __init__(self) -> None:
        self._tokens = self._cost = 0.0

    def record(self, tokens: int, cost: float) -> None:
        self._tokens, self._cost = self._tokens * _DECAY + tokens, self._cost * _DECAY + cost

    def rate(self, prior: float) -> float:
        """The tokens for an AR step's cost. It is at least 1, since plain decoding is always to be had."""
        return max((self._tokens + _PRIOR_COST * prior) / (self._cost + _PRIOR_COST), 1.0)


class EarlyStop:
    """One window's drafts go on while each promises more tokens than its cost would earn at `rate`.

    Costs are in AR steps: `rows` is the pass by depth, and `step` is making one more draft. `usual` is the
    chance of a draft that is yet to be made. The first `least` are sent whatever they promise.
    """

    def __init__(
        self, chances: Chances, rows: Sequence[float], step: float, rate: float, usual: float, least: int
    ) -> None:
        self._chances, self._rows, self._step = chances, rows, step
        self._rate, self._usual, self._least = rate, usual, least
        self._reached = 1.0
        self.sent: list[float] = []  # confidences

    def sends(self, confidence: float) -> bool:
        """Whether the draft that has just been made is worth a row."""
        reached = self._reached * self._chances.of(confidence)
        if len(self.sent) >= self._least and not self._pays(reached, 0.0):
            return False
        self._reached = reached
        self.sent.append(confidence)
        return True

    def wants_more(self) -> bool:
        """Whether the next is worth making. Its step is paid in any case, and its row only if it is good."""
        return self._pays(self._reached, self._step / self._usual)

    def _pays(self, tokens: float, cost: float) -> bool:
        """A measured table is uneven, so a dear row may be worth it for the cheap ones after it."""
        paid, latest = self._rows[len(self.sent)], tokens
        for rows in self._rows[len(self.sent) + 1 :]:
            if tokens > self._rate * (cost + rows - paid):
                return True
            latest *= self._usual
            tokens, cost = tokens + latest, cost + self._step
        return False

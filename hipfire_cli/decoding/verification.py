"""Rejection sampling (Leviathan et al.; Chen et al.): whatever is drafted, the output follows p.

Greedy decoding is the same rule with all of p on the argmax.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.sampling import Candidates, Distribution, Penalties, Random, Sampler, draw

_RIVALS = 8  # candidates among which a draft's confidence is reckoned


def verify(drafts: Sequence[Draft], targets: Iterable[Distribution], random: Random) -> list[int]:
    """The accepted drafts and one more token. `targets` is p for each row, read only as far as needed."""
    rows = iter(targets)
    emitted: list[int] = []
    for token, q, _ in drafts:
        p = next(rows)
        if random() * q[token] >= p.get(token, 0.0):
            return [*emitted, draw(residual(p, q), random)]
        emitted.append(token)
    return [*emitted, draw(next(rows), random)]


def residual(p: Distribution, q: Distribution) -> Distribution:
    """max(p - q, 0), not normalised. It is empty only if p and q differ by rounding alone; p serves then."""
    return {token: excess for token, mass in p.items() if (excess := mass - q.get(token, 0.0)) > 0} or p


class Verifier:
    """A request's sampler and its one random stream, from which every draft and every verdict is drawn."""

    def __init__(self, sampler: Sampler, random: Random) -> None:
        self.sampler = sampler
        self.random = random
        self._promised: list[float] = []

    @property
    def penalties(self) -> Penalties:
        return self.sampler.penalties

    def upcoming(self, count: int) -> list[float]:
        self._promised = [self.random() for _ in range(count)]
        return list(self._promised)

    def draft(self, candidates: Candidates) -> Draft:
        """Its confidence is the best candidate's share of a softmax, since a greedy q says nothing."""
        q, logits = self.sampler.distribution(candidates), candidates.logits[:_RIVALS].tolist()
        token = draw(q, partial(self._promised.pop, 0) if self._promised else self.random)
        return Draft(token, q, 1 / sum([math.exp(logit - logits[0]) for logit in logits]))

    def verify(self, drafts: Sequence[Draft], rows: Iterable[Candidates]) -> list[int]:
        return verify(drafts, map(self.sampler.distribution, rows), self.random)

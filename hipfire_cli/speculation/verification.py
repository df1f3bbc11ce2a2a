"""Rejection sampling (Leviathan et al.; Chen et al.): whatever is drafted, the output follows p.

Greedy decoding is the same rule with all of p on the argmax.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hipfire_cli.sampling.candidates import Candidates
from hipfire_cli.sampling.sampler import Distribution, Random, Sampler, draw


class Draft(NamedTuple):
    """A proposed token, and the distribution that it was drawn from."""

    token: int
    q: Distribution


def verify(drafts: Sequence[Draft], targets: Iterable[Distribution], random: Random) -> list[int]:
    """The accepted drafts and one more token. `targets` is p for each row, read only as far as needed."""
    rows = iter(targets)
    emitted: list[int] = []
    for token, q in drafts:
        p = next(rows)
        if random() * q[token] >= p.get(token, 0.0):
            return [*emitted, draw(residual(p, q), random)]
        emitted.append(token)
    return [*emitted, draw(next(rows), random)]


def residual(p: Distribution, q: Distribution) -> Distribution:
    """max(p - q, 0), not normalised. It is empty only if p and q differ by rounding alone; p serves then."""
    return {token: excess for token, mass in p.items() if (excess := mass - q.get(token, 0.0)) > 0} or p


class Referee:
    """A request's sampler and its one random stream: every draft and every verdict is drawn here."""

    def __init__(self, sampler: Sampler, random: Random) -> None:
        self.sampler = sampler
        self.random = random

    def propose(self, candidates: Candidates) -> Draft:
        q = self.sampler.distribution(candidates)
        return Draft(draw(q, self.random), q)

    def judge(self, drafts: Sequence[Draft], rows: Iterable[Candidates]) -> list[int]:
        return verify(drafts, map(self.sampler.distribution, rows), self.random)

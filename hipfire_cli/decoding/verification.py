"""Two ways to judge drafts so that, whatever is drafted, the output follows p.

Rejection sampling (Leviathan et al.; Chen et al.) keeps the most drafts. Shared noise (Daliri, Musco and
Suresh) keeps a few less, and gives one text for a seed. Greedy decoding is either, with p all on one token.
"""

import hashlib
import math
import random
from collections.abc import Iterable, Sequence

from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.sampling import (
    KEY_BITS,
    Candidates,
    Distribution,
    Penalties,
    Random,
    Sampler,
    draw,
    draw_by_noise,
)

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
        self.begin(0)

    @property
    def penalties(self) -> Penalties:
        return self.sampler.penalties

    def begin(self, position: int) -> None:
        """Opens a window, whose first token will be at `position`."""
        self._position, self._drafted = position, 0
        self._keys: list[int] = []

    def upcoming(self, count: int) -> list[int]:
        self._keys += [self._new_key(self._position + row) for row in range(len(self._keys), count)]
        return self._keys[:count]

    def _new_key(self, position: int) -> int:
        return int(self.random() * (1 << KEY_BITS))

    def draft(self, candidates: Candidates) -> Draft:
        """Draws a draft. Its confidence is the best one's share of a softmax: a greedy q says nothing."""
        q, logits = self.sampler.distribution(candidates), candidates.logits[:_RIVALS].tolist()
        self._drafted += 1
        token = draw_by_noise(q, self.upcoming(self._drafted)[-1])
        return Draft(token, q, 1 / sum([math.exp(logit - logits[0]) for logit in logits]))

    def verify(self, drafts: Sequence[Draft], rows: Iterable[Candidates]) -> list[int]:
        return verify(drafts, map(self.sampler.distribution, rows), self.random)


class SeededVerifier(Verifier):
    """The token at a position follows from p, the seed and that position. A draft is kept if it is equal."""

    def __init__(self, sampler: Sampler, seed: int) -> None:
        super().__init__(sampler, random.Random(seed).random)
        self._seed = f"{seed:x}"

    def _new_key(self, position: int) -> int:
        digest = hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> (64 - KEY_BITS)

    def verify(self, drafts: Sequence[Draft], rows: Iterable[Candidates]) -> list[int]:
        emitted = []
        for row, candidates in enumerate(rows):
            emitted.append(draw_by_noise(self.sampler.distribution(candidates), self.upcoming(row + 1)[-1]))
            if row == len(drafts) or drafts[row].token != emitted[-1]:
                break
        return emitted


def verifier_for(sampler: Sampler, seed: int | None) -> Verifier:
    if seed is None or sampler.temperature == 0:
        return Verifier(sampler, random.Random().random)
    return SeededVerifier(sampler, seed)

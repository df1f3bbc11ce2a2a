"""Made-up verdicts, for timing speculation on random weights, which accept nothing."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hipfire_cli.sampling.candidates import Candidates
from hipfire_cli.sampling.sampler import Sampler, draw
from hipfire_cli.speculation.verification import Draft, Referee

# Stepping by the golden ratio covers [0, 1) evenly, so even a short run gets the rates that were asked for.
_STRIDE = (math.sqrt(5) - 1) / 2


def distinct_tokens(vocabulary: int, seed: int) -> Iterator[int]:
    """No token comes again until all have come: repeats would share experts, and flatter the timing."""
    return itertools.cycle(np.random.default_rng(seed).permutation(vocabulary).tolist())


class SyntheticReferee(Referee):
    """Does the sampler's real work, then swaps in `tokens`. Draft i is kept in `rates[i]` of the windows."""

    def __init__(self, sampler: Sampler, rates: Sequence[float], tokens: Iterator[int]) -> None:
        super().__init__(sampler, random.Random(0).random)
        self._rates = rates
        self._tokens = tokens
        self._luck = 0.0

    def propose(self, candidates: Candidates) -> Draft:
        return Draft(next(self._tokens), super().propose(candidates).q)

    def judge(self, drafts: Sequence[Draft], rows: Iterable[Candidates]) -> list[int]:
        if drafts:
            self._luck = (self._luck + _STRIDE) % 1
        accepted = sum(self._luck < rate for rate in self._rates[: len(drafts)])
        for candidates in itertools.islice(rows, accepted + 1):
            draw(self.sampler.distribution(candidates), self.random)
        return [*(draft.token for draft in drafts[:accepted]), next(self._tokens)]

"""What benchmarks run: prompts for long answers, or made-up tokens and verdicts for random weights."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.sampling import Candidates, Sampler, draw

_MODULE = '''\
class Inventory:
    """Counts of parts, by name."""

    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if name not in self.items:
            raise KeyError(f"unknown part: {name}")
        if count > self.items[name]:
            raise ValueError(f"only {self.items[name]} left of {name}")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def running_low(self, threshold=5):
        return sorted(name for name, count in self.items.items() if count < threshold)

    def report(self):
        lines = [f"{name:<20} {count:>6}" for name, count in sorted(self.items.items())]
        lines.append(f"{'total':<20} {self.total():>6}")
        return "\\n".join(lines)
'''

PROMPTS = {
    "code": (
        "Write a Python class for a binary search tree, with methods to insert, search for and delete a key, "
        "and to list the keys in order."
    ),
    "prose": "Write a long essay on how the printing press changed science, religion and everyday life.",
    "repetitive": (
        f"Rename the class Inventory to Warehouse, and print the whole file again.\n\n```python\n{_MODULE}```"
    ),
}


def filler_text() -> str:
    """Plenty of natural text that every Python has, to fill a context with: the language reference."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


# Stepping by the golden ratio covers [0, 1) evenly, so even a short run gets the rates that were asked for.
_STRIDE = (math.sqrt(5) - 1) / 2


def distinct_tokens(vocabulary: int, seed: int) -> Iterator[int]:
    """Yields every token before any again: repeats would share experts, and flatter the timing."""
    return itertools.cycle(np.random.default_rng(seed).permutation(vocabulary).tolist())


class SyntheticVerifier(Verifier):
    """Does the sampler's real work, then swaps in `tokens`. Draft i is kept in `rates[i]` of the windows."""

    def __init__(self, sampler: Sampler, rates: Sequence[float], tokens: Iterator[int]) -> None:
        super().__init__(sampler, random.Random(0).random)
        self._rates = rates
        self._tokens = tokens
        self._luck = 0.0

    def draft(self, candidates: Candidates) -> Draft:
        return super().draft(candidates)._replace(token=next(self._tokens))

    def verify(self, drafts: Sequence[Draft], rows: Iterable[Candidates]) -> list[int]:
        if drafts:
            self._luck = (self._luck + _STRIDE) % 1
        accepted = sum(self._luck < rate for rate in self._rates[: len(drafts)])
        for candidates in itertools.islice(rows, accepted + 1):
            draw(self.sampler.distribution(candidates), self.random)
        return [*(draft.token for draft in drafts[:accepted]), next(self._tokens)]

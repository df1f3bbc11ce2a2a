"""The one function that turns candidates into a distribution: p for AR, p for a verify row, and q.

It works on at most 64 numbers, where plain Python is quicker than NumPy's calls.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from hipfire_cli.sampling.candidates import Candidates, NotANumberError
from hipfire_cli.sampling.penalties import Penalties

Distribution = dict[int, float]
"""The probability of each token that can be drawn, likeliest first."""

Random = Callable[[], float]
"""A stream of uniform draws from [0, 1)."""


@dataclass(frozen=True)
class Sampler:
    """Temperature 0 is greedy: all the mass on the best candidate. `top_k` 0 means every candidate."""

    temperature: float = 0.0
    top_k: int = 20
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties = field(default_factory=Penalties)

    def distribution(self, candidates: Candidates) -> Distribution:
        """`candidates` have had their penalties already."""
        best = candidates.logits.item(0)
        if not math.isfinite(best):
            raise NotANumberError
        if self.temperature == 0:
            return {candidates.ids.item(0): 1.0}

        logits = candidates.logits[: self.top_k or None].tolist()
        weights = [math.exp((logit - best) / self.temperature) for logit in logits]
        weights = [weight for weight in weights if weight >= self.min_p and weight > 0]
        wanted = self.top_p * math.fsum(weights)
        mass, kept = 0.0, []
        for weight in weights:
            kept.append(weight)
            mass += weight
            if mass >= wanted:
                break
        return {token: weight / mass for token, weight in zip(candidates.ids.tolist(), kept, strict=False)}


def draw(weights: Distribution, random: Random) -> int:
    """A token in proportion to its weight. The weights need not sum to 1."""
    remaining = random() * math.fsum(weights.values())
    for token, weight in weights.items():
        remaining -= weight
        if remaining < 0:
            return token
    return next(iter(weights))  # Rounding left a sliver.

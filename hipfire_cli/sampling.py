"""From a row of logits to a token: penalties, the best candidates, and the distribution to draw from."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError
from hipfire_cli.settings import PENALTY_WINDOW

POOL = 64  # candidates of a row: all that the sampler ever looks at


class NotANumberError(ModelError):
    def __init__(self) -> None:
        super().__init__(
            "The model produced a NaN or infinite logit. Its weights may be damaged, "
            "or an activation may be too large."
        )


@dataclass(frozen=True, slots=True)
class Candidates:
    """The best few tokens of a row, best first. Ties go to the lower id, and a device ranks a NaN first."""

    ids: NDArray[np.int32]
    logits: NDArray[np.float32]
    row: NDArray[np.float32] | None = None  # all of the model's own logits, if the host picked these


@dataclass(frozen=True)
class Steering:
    """What else a request does to its rows.

    By the time that `masks` exits, it has cleared a bit for each token that a row may not have. On entry it
    says whether other threads are doing that.
    """

    bias: Mapping[int, float] = field(default_factory=dict)
    masks: Callable[[NDArray[np.uint32]], AbstractContextManager[bool]] | None = None
    keeps_rows: bool = False

    @property
    def needs_host(self) -> bool:
        return bool(self.bias) or self.keeps_rows


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def log_softmax(row: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(best := row.max()):
        raise NotANumberError
    shifted: NDArray[np.float32] = row - best
    return shifted - np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))


def best_first(ids: NDArray[np.int32], logits: NDArray[np.float32]) -> list[Candidates]:
    """Copies of a device's candidates for some rows. Ties keep their order, and fmax puts a NaN first."""
    order = np.fmax(-logits, -np.inf).argsort(kind="stable")
    if len(order) > 1:
        order += np.arange(0, ids.size, ids.shape[1])[:, None]
    return list(map(Candidates, ids.take(order), logits.take(order)))


def top_candidates(logits_row: NDArray[np.float32], count: int = POOL) -> Candidates:
    # Partitioning puts NaNs last, so any NaN is among these.
    first = max(len(logits_row) - count, 0)
    cutoff = np.partition(logits_row, first)[first:].min()
    if np.isnan(cutoff):
        raise NotANumberError
    ids = np.flatnonzero(logits_row >= cutoff)
    if cutoff == -np.inf:  # A mask has left few, and the rest all tie.
        ids = np.union1d(np.flatnonzero(logits_row > cutoff), ids[:count])
    best = ids[np.argsort(-logits_row[ids], kind="stable")[:count]]
    return Candidates(best.astype(np.int32), logits_row[best])


@dataclass(frozen=True)
class Penalties:
    """What a token pays for having appeared among the last `window` tokens."""

    repeat: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    window: int = PENALTY_WINDOW

    @property
    def active(self) -> bool:
        return self.window > 0 and (self.repeat != 1.0 or self.presence != 0.0 or self.frequency != 0.0)


def penalize(
    logits_row: NDArray[np.float32], history: Sequence[int], penalties: Penalties
) -> NDArray[np.float32]:
    """A whole row after penalties, in the float32 steps that the device repeats. It is a copy."""
    if not penalties.active or not len(history):
        return logits_row
    counts = Counter(history[-penalties.window :])
    seen, times = list(counts), np.array(list(counts.values()), np.float32)
    logits, repeat = logits_row[seen], np.float32(penalties.repeat)
    fees = times * np.float32(penalties.frequency) + np.float32(penalties.presence)
    penalized = logits_row.copy()
    penalized[seen] = np.where(logits > 0, logits / repeat, logits * repeat) - fees
    return penalized


def host_candidates(
    logits: NDArray[np.float32],
    ids: Sequence[int],
    penalties: Penalties,
    history: Sequence[int],
    steering: Steering | None = None,
) -> Iterator[Candidates]:
    """What the device's prepass gives for a pass over `ids`. Each row is worked out only when it is read."""
    masks = None
    if steering and steering.masks:
        masks = np.full((len(logits), mask_words(logits.shape[1])), -1).astype(np.uint32)
        with steering.masks(masks):
            pass  # The pass is over, so there is nothing to do meanwhile.
    for seen, own in enumerate(logits, 1):
        row = own
        if steering and steering.bias:
            row = row.copy()
            row[list(steering.bias)] += np.array(list(steering.bias.values()), np.float32)
        if masks is not None:
            allowed = np.unpackbits(masks[seen - 1].view(np.uint8), count=len(row), bitorder="little")
            row = np.where(allowed, row, np.float32(-np.inf))
        best = top_candidates(penalize(row, [*history, *ids[:seen]], penalties))
        yield Candidates(best.ids, best.logits, own)


def penalize_candidates(candidates: Candidates, history: Sequence[int], penalties: Penalties) -> Candidates:
    """The same penalties on a draft head's few candidates, which are then ranked again.

    This runs between draft steps, where NumPy's calls would cost more than the arithmetic. Its last bit
    may differ from a row's, which is harmless: verification is exact for any q.
    """
    if not penalties.active or math.isnan(candidates.logits.item(0)):
        return candidates
    counts, repeat = Counter(history[-penalties.window :]), penalties.repeat
    ranked = []
    for token, logit in zip(candidates.ids.tolist(), candidates.logits.tolist(), strict=True):
        if token in counts:
            logit = logit / repeat if logit > 0 else logit * repeat
            logit -= counts[token] * penalties.frequency + penalties.presence
        ranked.append((-logit, token))
    negated, ids = zip(*sorted(ranked), strict=True)
    return Candidates(np.array(ids, np.int32), -np.array(negated, np.float32))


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
        """Gives p for the model's rows and q for a drafter's. `candidates` have had their penalties.

        For so few numbers, plain Python is quicker than NumPy's calls.
        """
        best = candidates.logits.item(0)
        if not math.isfinite(best):
            raise NotANumberError
        if self.temperature == 0:
            return {candidates.ids.item(0): 1.0}

        temperature, least = self.temperature, self.min_p
        logits = candidates.logits[: self.top_k or None].tolist()
        weights = [math.exp((logit - best) / temperature) for logit in logits]
        while not (weights[-1] >= least and weights[-1] > 0):  # They descend from 1.
            weights.pop()
        masses = list(accumulate(weights))
        count = min(bisect_left(masses, self.top_p * math.fsum(weights)) + 1, len(masses))
        mass = masses[count - 1]
        return {
            token: weight / mass
            for token, weight in zip(candidates.ids[:count].tolist(), weights, strict=False)
        }


def draw(weights: Distribution, random: Random) -> int:
    """A token in proportion to its weight. The weights need not sum to 1."""
    remaining = random() * math.fsum(weights.values())
    for token, weight in weights.items():
        remaining -= weight
        if remaining < 0:
            return token
    return next(iter(weights))  # Rounding left a sliver.


KEY_BITS = 53  # of a key for `draw_by_noise`, so that one float from a random stream makes one
_WORD = (1 << 64) - 1


def draw_by_noise(weights: Distribution, key: int) -> int:
    """The argmax of log weight + Gumbel noise, which is an exact draw.

    A token's noise follows from the key and its id alone, so similar weights mostly give the same token.
    """
    if len(weights) == 1:
        return next(iter(weights))
    return max(weights, key=lambda token: weights[token] / -math.log(_token_uniform(key, token)))


def _token_uniform(key: int, token: int) -> float:
    """SplitMix64's output number `token` from the state `key`, inside (0, 1). kernels/chain.h has it too."""
    x = (key + token * 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _WORD
    return (((x ^ x >> 31) >> 12) + 0.5) / (1 << 52)

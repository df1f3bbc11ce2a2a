"""Repeat, presence and frequency penalties, in the float32 steps that the device's prepass repeats."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.sampling.candidates import Candidates, top_candidates


@dataclass(frozen=True)
class Penalties:
    """What a token pays for having appeared among the last `window` tokens."""

    repeat: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    window: int = 128

    @property
    def active(self) -> bool:
        return self.window > 0 and (self.repeat != 1.0 or self.presence != 0.0 or self.frequency != 0.0)


def penalize(
    logits_row: NDArray[np.float32], history: Sequence[int], penalties: Penalties
) -> NDArray[np.float32]:
    """A whole row after penalties, each operation rounded to float32. The argument is left as it was."""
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
    logits: NDArray[np.float32], ids: Sequence[int], penalties: Penalties, history: Sequence[int]
) -> Iterator[Candidates]:
    """What the device's prepass gives for a pass over `ids`. Each row is worked out only when it is read."""
    for seen, row in enumerate(logits, 1):
        yield top_candidates(penalize(row, [*history, *ids[:seen]], penalties))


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

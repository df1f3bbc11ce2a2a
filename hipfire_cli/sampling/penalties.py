"""Repeat, presence and frequency penalties, in the float32 steps that the device's prepass repeats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.sampling.candidates import Candidates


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
    """A whole row after penalties. The argument is left as it was."""
    if not penalties.active or not len(history):
        return logits_row
    counts = Counter(history[-penalties.window :])
    seen = list(counts)
    penalized = logits_row.copy()
    penalized[seen] = _charge(logits_row[seen], list(counts.values()), penalties)
    return penalized


def penalize_candidates(candidates: Candidates, history: Sequence[int], penalties: Penalties) -> Candidates:
    """The same penalties on a draft head's few candidates, which are then ranked again."""
    if not penalties.active:
        return candidates
    recent = history[-penalties.window :]
    counts = [recent.count(token) for token in candidates.ids.tolist()]
    if not any(counts):
        return candidates
    logits = np.where(counts, _charge(candidates.logits, counts, penalties), candidates.logits)
    order = np.lexsort((candidates.ids, -logits, ~np.isnan(logits)))
    return Candidates(candidates.ids[order], logits[order])


def _charge(logits: NDArray[np.float32], counts: Sequence[int], penalties: Penalties) -> NDArray[np.float32]:
    """The logits of tokens seen `counts` times, each at least once. Every operation rounds to float32."""
    repeat = np.float32(penalties.repeat)
    fee = np.array(counts, np.float32) * np.float32(penalties.frequency) + np.float32(penalties.presence)
    charged: NDArray[np.float32] = np.where(logits > 0, logits / repeat, logits * repeat) - fee
    return charged

"""The best few tokens of one row of logits: all that the sampler ever looks at."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError

POOL = 64


class NotANumberError(ModelError):
    def __init__(self) -> None:
        super().__init__("The model produced a NaN or infinite logit. Its weights may be damaged.")


@dataclass(frozen=True, slots=True)
class Candidates:
    """Sorted by logit, descending; ties go to the lower id. A device ranks a NaN first."""

    ids: NDArray[np.int32]
    logits: NDArray[np.float32]


def top_candidates(logits_row: NDArray[np.float32], count: int = POOL) -> Candidates:
    # Partitioning puts NaNs last, so any NaN is among these.
    first = max(len(logits_row) - count, 0)
    cutoff = np.partition(logits_row, first)[first:].min()
    if np.isnan(cutoff):
        raise NotANumberError
    ids = np.flatnonzero(logits_row >= cutoff)
    best = ids[np.argsort(-logits_row[ids], kind="stable")[:count]]
    return Candidates(best.astype(np.int32), logits_row[best])

"""Penalties and the choice of candidates, on the device, so that only a few logits come back."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import CONSTANTS, STRUCTS, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan
from hipfire_cli.sampling.penalties import Penalties

PENALTY = np.dtype(STRUCTS["Penalty"])
MAX_PENALTY_WINDOW = CONSTANTS["MAX_PENALTY_WINDOW"]
SELECT_THREADS = CONSTANTS["SELECT_THREADS"]
MAX_SLICES, SMALLEST_SLICE = 64, 1024


def write_penalty(
    block: NDArray[np.void], penalties: Penalties, history: Sequence[int], ids: Sequence[int]
) -> None:
    """Fill a PENALTY so that row i is charged for the end of `history` and `ids[: i + 1]`."""
    if not penalties.active:
        block["window"] = 0
        return
    earlier = history[-penalties.window :]
    block["repeat"], block["presence"] = penalties.repeat, penalties.presence
    block["frequency"], block["window"] = penalties.frequency, penalties.window
    block["known"] = len(earlier) + 1
    block["tokens"][: len(earlier) + len(ids)] = [*earlier, *ids]


def select_best(plan: Plan, logits: Buffer, penalty: Buffer | None, ids: Buffer, values: Buffer) -> None:
    """Penalise `logits` in place, then write each row's best, in id order. Ties go to the lower id."""
    (rows, vocabulary), count = logits.shape, ids.shape[1]
    slices = min(max(vocabulary // SMALLEST_SLICE, 1), MAX_SLICES)
    arguments = pack(
        "Select", penalty=penalty, logits=logits, ids=ids, values=values,
        slice_ids=plan.scratch("slice ids", rows, (slices, count), np.int32),
        slice_logits=plan.scratch("slice logits", rows, (slices, count)),
        vocabulary=vocabulary, slices=slices, count=count, rows=rows,
    )  # fmt: skip
    in_slices = Launch("select", "select_in_slices", (slices, rows), SELECT_THREADS)
    plan.add(
        "select", arguments, in_slices, Launch("select", "select_across_slices", (rows,), SELECT_THREADS)
    )

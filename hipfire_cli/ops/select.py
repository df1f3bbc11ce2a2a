"""Penalties and the choice of candidates, on the device, so that only a few logits come back."""

import numpy as np

from hipfire_cli.backends.abi import pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan

MAX_PENALTY_WINDOW = CONSTANTS["MAX_PENALTY_WINDOW"]
SELECT_THREADS = CONSTANTS["SELECT_THREADS"]
MAX_SLICES, SMALLEST_SLICE = 64, 1024


def select_best(plan: Plan, logits: Buffer, history: Buffer | None, ids: Buffer, values: Buffer) -> None:
    """Write each row's best logits, in id order. Ties go to the lower id.

    With `history`, the tokens that the spans' penalties refer to, `logits` are first penalised in place.
    """
    (rows, vocabulary), count = logits.shape, ids.shape[1]
    slices = min(max(vocabulary // SMALLEST_SLICE, 1), MAX_SLICES)
    arguments = pack(
        "Select", spans=plan.spans if history else None, history=history, logits=logits, ids=ids,
        values=values,
        slice_ids=plan.scratch(rows, (slices, count), np.int32),
        slice_logits=plan.scratch(rows, (slices, count)),
        vocabulary=vocabulary, slices=slices, count=count, rows=rows,
    )  # fmt: skip
    in_slices = Launch("select", "select_in_slices", (slices, rows), SELECT_THREADS)
    plan.add(
        "select", arguments, in_slices, Launch("select", "select_across_slices", (rows,), SELECT_THREADS)
    )

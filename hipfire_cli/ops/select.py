"""Sampling on the device: penalties, the choice of a few candidates, and the draw between draft steps."""

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import STRUCTS, WAVE, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan
from hipfire_cli.sampling import Candidates, Sampler, best_first

CHAIN = np.dtype(STRUCTS["Chain"])
DRAFT_CANDIDATES = CONSTANTS["DRAFT_CANDIDATES"]
MAX_PENALTY_WINDOW = CONSTANTS["MAX_PENALTY_WINDOW"]
SELECT_THREADS = CONSTANTS["SELECT_THREADS"]
MAX_SLICES, SMALLEST_SLICE = 64, 1024


def select_best(
    plan: Plan,
    logits: Buffer,
    history: Buffer | None,
    ids: Buffer,
    values: Buffer,
    bias: Buffer | None = None,
    masks: Buffer | None = None,
    labels: Buffer | None = None,
) -> None:
    """Write each row's best logits, in id order. Ties go to the lower id. `labels` stand in for the ids.

    `logits` are first changed in place: by `bias`, by `masks` of a bit for each token that may stay, and
    by the spans' penalties for the tokens in `history`.
    """
    (rows, vocabulary), count = logits.shape, ids.shape[1]
    slices = min(max(vocabulary // SMALLEST_SLICE, 1), MAX_SLICES)
    arguments = pack(
        "Select", spans=plan.spans if history else None, history=history, logits=logits, ids=ids,
        values=values, bias=bias, masks=masks, labels=labels,
        slice_ids=plan.scratch(rows, (slices, count), np.int32),
        slice_logits=plan.scratch(rows, (slices, count)),
        vocabulary=vocabulary, slices=slices, count=count, rows=rows,
    )  # fmt: skip
    in_slices = Launch("select", "select_in_slices", (slices, rows), SELECT_THREADS)
    plan.add(
        "select", arguments, in_slices, Launch("select", "select_across_slices", (rows,), SELECT_THREADS)
    )


def chain_step(
    plan: Plan,
    chain: Buffer,
    step: int,
    entries: Buffer,
    tokens: Buffer,
    logits: Buffer,
    embeddings: Buffer,
    next_row: Buffer | None,
) -> None:
    """Note a draft step's candidates in the `chain`, draw one, and copy its embedding to `next_row`."""
    arguments = pack(
        "ChainStep", chain=chain, entries=entries, tokens=tokens, logits=logits, embeddings=embeddings,
        next_row=next_row, row_bytes=embeddings.shape[1], step=step,
    )  # fmt: skip
    plan.add("chain_step", arguments, Launch("chain", "chain_step", (1,), DRAFT_CANDIDATES * WAVE))


def write_chain(chain: NDArray[np.void], sampler: Sampler, history: list[int], keys: list[int]) -> None:
    """The device knows only the end of a longer penalty window, which makes its draw a worse guess."""
    penalties, known, greedy = sampler.penalties, history[-MAX_PENALTY_WINDOW:], sampler.temperature == 0
    chain["inverse_temperature"] = 1 if greedy else min(1 / sampler.temperature, 1e30)
    chain["top_k"] = 1 if greedy else min(sampler.top_k or DRAFT_CANDIDATES, DRAFT_CANDIDATES)
    chain["top_p"], chain["min_p"] = sampler.top_p, sampler.min_p
    chain["window"], chain["known"] = min(penalties.window, 1 << 30) * penalties.active, len(known)
    if penalties.active:
        chain["repeat"], chain["presence"], chain["frequency"] = (
            penalties.repeat,
            penalties.presence,
            penalties.frequency,
        )
        chain["history"][: len(known)] = known
    chain["keys"][: len(keys)] = keys


def read_chain(chain: NDArray[np.void], steps: int) -> list[Candidates]:
    """Each step's candidates, without penalties."""
    ids, logits = (chain[name].reshape(-1, DRAFT_CANDIDATES)[:steps] for name in ("ids", "logits"))
    return best_first(ids, logits)

"""An MTP head: one attention block, fed a hidden state and the embedding of the token after it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.families.layers import Block, PreNorm, SelfAttention, load_stream_norm
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.sizes import Sizes
from hipfire_cli.ops.linear import head_input, linear, rescore
from hipfire_cli.ops.movement import expand, low_bit_matrix
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.select import DRAFT_CANDIDATES, select_best

SPARE_ENTRIES = 4096  # of the draft list, for the tokens of a request


class MtpHead(Network):
    """It shares the trunk's embedding and output matrix; the head's own copies of them stay unread.

    It ranks only the `listed` tokens, by a low-bit copy of their rows. Its drafter fills that copy.
    """

    candidates = DRAFT_CANDIDATES
    reads_taps = True

    def __init__(self, load: Loader, s: Sizes, trunk: Network, block: Block, final: PreNorm) -> None:
        self.sizes, self.block, self.final = s, block, final
        self.embedding, self.output, self.rope = trunk.embedding, trunk.output, trunk.rope
        self.streams, self.layers, self.layout = trunk.streams, [block], load.layout
        self.eh_proj = _load_projection(load, s.width)
        self.norms = load.floats("nextn.enorm", (s.width,)), load_stream_norm(load, s, "nextn.hnorm")
        vocabulary = self.output.outputs
        self.listed, self.fixed_entries = _draft_list(load, vocabulary)
        self.ranking = low_bit_matrix(load.backend, len(self.listed), self.output.inputs)
        self.tokens = load.backend.allocate((len(self.listed),), np.int32, zeroed=True)
        self.entries = load.backend.allocate((DECODE_ROWS, min(DRAFT_CANDIDATES, vocabulary)), np.int32)

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        with plan.scope():
            embedded = plan.scratch(len(residual), (self.sizes.width,))
            expand(plan, inputs.token_rows, self.embedding.type, embedded)
            joined = head_input(plan, embedded, self.streams, self.norms, self.sizes.eps)
            linear(plan, [self.eh_proj], joined, residual.values)
        tap(0)
        if wanted is None:
            assert isinstance(self.block.attn, SelfAttention)
            self.block.attn.store(plan, inputs, self.block.attn_input(plan, residual)[0])
        else:
            self.block.record(plan, inputs, residual, wanted)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return self.final(plan, residual)[0]

    def record_candidates(self, plan: Plan, inputs: Inputs, x: Buffer, ids: Buffer, logits: Buffer) -> None:
        """Scores the best few of the list exactly, without penalties. They arrive in the list's order."""
        select_best(plan, linear(plan, [self.ranking], x), None, self.entries, logits)
        rescore(plan, self.output, x, self.entries, self.tokens, ids, logits)


def _draft_list(load: Loader, vocabulary: int) -> tuple[list[int], int]:
    """Distinct tokens, and how many of them stay. A tokenizer numbers its tokens roughly by frequency."""
    likely = list(range(min(load.draft_vocabulary or vocabulary, vocabulary)))
    if (d2t := load.file.tensors.get("d2t")) and load.draft_vocabulary:
        given = d2t.data.reshape(-1).view(np.int64) if d2t.type.name == "I64" else np.array([-1])
        if not ((given >= 0) & (given < vocabulary)).all():
            raise ModelError(f"{d2t.path}: d2t must be I64 token ids below {vocabulary}")
        likely = list(dict.fromkeys(given.tolist()))
    size = max(len(likely) + min(len(likely), SPARE_ENTRIES), DRAFT_CANDIDATES)
    if size >= vocabulary:
        return list(range(vocabulary)), vocabulary
    return list(dict.fromkeys([*likely, *range(size)]))[:size], len(likely)


def _load_projection(load: Loader, width: int) -> Matrix:
    """Forks keep its halves apart. Joined again, they draft with the same bits."""
    if "nextn.fc_embd" not in load:
        return load.matrix("nextn.eh_proj", width, 2 * width)
    first, second = (load.tensor(f"nextn.fc_{half}", (width, width)) for half in ("embd", "hidden"))
    if first.type != second.type:
        raise ModelError(
            f"{first.path}: {first.name} is {first.type.name} and {second.name} is {second.type.name}, "
            "but they must have one type"
        )
    joined = replace(first, shape=(width, 2 * width), data=np.hstack([first.data, second.data]))
    matrix = load.backend.upload_matrix(replace(HostMatrix.of(joined), source=None))
    load.on_upload(joined.nbytes)
    return matrix

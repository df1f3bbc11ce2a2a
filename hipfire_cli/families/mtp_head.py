"""An MTP head: one attention block, fed a hidden state and the embedding of the token after it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.families.layers import Block, PreNorm, SelfAttention, load_stream_norm
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.sizes import Sizes
from hipfire_cli.ops.linear import head_input, linear, rescore
from hipfire_cli.ops.movement import expand, low_bit_copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.select import select_best
from hipfire_cli.weights.tensor import Q4_0


class MtpHead(Network):
    """It shares the trunk's embedding and output matrix; the head's own copies of them stay unread."""

    candidates = 8
    reads_taps = True

    def __init__(self, load: Loader, s: Sizes, trunk: Network, block: Block, final: PreNorm) -> None:
        self.sizes, self.block, self.final = s, block, final
        self.embedding, self.output, self.rope = trunk.embedding, trunk.output, trunk.rope
        self.streams, self.layers, self.layout = trunk.streams, [block], load.layout
        self.eh_proj = _load_projection(load, s.width)
        self.norms = load.floats("nextn.enorm", (s.width,)), load_stream_norm(load, s, "nextn.hnorm")
        self.ranking = self.output
        if self.output.row_bytes > Q4_0.row_bytes(self.output.inputs):
            plan = Plan(Workspace(load.backend))
            self.ranking = low_bit_copy(plan, self.output)
            plan.compile(graph=False)()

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
        """Ranks the vocabulary by a low-bit copy, then scores the best few exactly, without penalties."""
        select_best(plan, linear(plan, [self.ranking], x), None, ids, logits)
        rescore(plan, self.output, x, ids, logits)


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

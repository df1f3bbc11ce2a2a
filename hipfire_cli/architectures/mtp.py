"""An MTP head: one attention block, fed a hidden state and the embedding of the token after it."""

from dataclasses import replace

import numpy as np

from hipfire_cli.architectures.layers import Block, Reader, SelfAttention, load_stream_norm
from hipfire_cli.architectures.loader import Loader
from hipfire_cli.architectures.network import Inputs
from hipfire_cli.architectures.sizes import Sizes
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.ops.linear import head_input, linear
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.weights.tensor import Table


class MtpHead:
    """It shares the trunk's embedding and output matrix; the head's own copies of them stay unread."""

    def __init__(self, load: Loader, s: Sizes, embedding: Table, block: Block, final: Reader) -> None:
        self.sizes, self.embedding, self.block, self.final = s, embedding, block, final
        self.eh_proj = _load_projection(load, s.width)
        self.norms = load.floats("nextn.enorm", (s.width,)), load_stream_norm(load, s, "nextn.hnorm")

    def record(
        self, plan: Plan, inputs: Inputs, hidden: Buffer, residual: Buffer, wanted: slice | None
    ) -> None:
        embedded = plan.scratch("next embedding", len(residual), (self.sizes.width,))
        expand(plan, inputs.token_rows, self.embedding.type, embedded)
        joined = head_input(plan, inputs.cursor, embedded, hidden, self.norms, self.sizes.eps)
        linear(plan, [self.eh_proj], joined, residual)
        if wanted is None:
            assert isinstance(self.block.attn, SelfAttention)
            self.block.attn.store(plan, inputs, self.block.attn_input(plan, residual)[0])
        else:
            self.block.record(plan, inputs, residual, wanted)

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        return self.final(plan, residual)[0]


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

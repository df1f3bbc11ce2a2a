"""An MTP head: one attention block, fed a hidden state and the embedding of the token after it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.families.draft_network import DraftNetwork, Ranking
from hipfire_cli.families.layers import Block, PreNorm, load_stream_norm
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.sizes import Sizes
from hipfire_cli.ops.drafting import head_input
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.vision import place_pictures


class MtpHead(DraftNetwork):
    """An MTP head. It shares the trunk's embedding and output matrix; its own copies stay unread."""

    kind, token_lead = "mtp", 1

    def __init__(self, load: Loader, s: Sizes, trunk: Network, block: Block, final: PreNorm) -> None:
        self.sizes, self.block, self.final, self.sees = s, block, final, load.sees
        self.embedding, self.output, self.rope = trunk.embedding, trunk.output, trunk.rope
        self.streams, self.layers, self.layout = trunk.streams, [block], load.layout
        self.eh_proj = _load_projection(load, s.width)
        self.norms = load.floats("nextn.enorm", (s.width,)), load_stream_norm(load, s, "nextn.hnorm")
        self.taps, self.tap_shape = (len(trunk.layers),), (trunk.streams, s.width)
        self.ranking = Ranking(load, self.output, self.candidates)

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        with plan.scope():
            embedded = plan.scratch(len(residual), (self.sizes.width,))
            expand(plan, inputs.token_rows, self.embedding.type, embedded)
            place_pictures(plan, inputs.pictures, embedded)
            joined = head_input(plan, embedded, self.streams, self.norms, self.sizes.eps)
            linear(plan, [self.eh_proj], joined, residual.values)
        tap(0)
        self.block.record(plan, inputs, residual, wanted)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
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

"""EAGLE-3 (`eagle3`): a causal block, fed the trunk's fused taps and the token after them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.abi import HEADROOM
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.draft_network import Ranking, SeparateDrafter
from hipfire_cli.families.layers import Block, DenseFeedForward, SelfAttention, load_norm
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.ops.drafting import head_input
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual


def usual_taps(layers: int) -> list[int]:
    return [min(2, layers - 1), layers // 2, max(layers - 3, 0)]


class Eagle3(SeparateDrafter):
    kind = "eagle3"
    layers: list[Block]

    def __init__(self, load: Loader, trunk: Network) -> None:
        super().__init__(load, trunk, usual_taps(len(trunk.layers)), adjacent=True)
        s, flag, first = self.sizes, self.keys.values.flag, load.block(0)
        self.norms = first.floats("attn_norm", (s.width,)), first.floats("attn_norm_2", (s.width,))
        self.residual_normed, self.taps_together = (
            flag("norm_before_residual", False),
            flag("norm_before_fc", False),
        )
        self.tap_norm = self._load_tap_norm(load)
        self.layers = [self._load_block(load.block(index), index) for index in range(s.layers)]
        self.final = load_norm(load, s, "output_norm", in_place=flag("norm_output", False))
        self.ranking = Ranking(load, self.output, self.candidates, self.token_ids)
        self.count_bytes(load, self.ranking.low_bit.nbytes)

    def _load_tap_norm(self, load: Loader) -> Buffer | None:
        """A tap's norm, divided by HEADROOM, so that `fc` gives the same scale with one as without."""
        count, width = len(self.joined), self.tap_shape[1]
        if self.taps_together:
            parts = [load.tensor("enc.output_norm", (count * width,))]
        elif self.keys.values.flag("fc_norm", False):
            parts = [load.tensor(f"fc_norm.{index}", (width,)) for index in range(count)]
        else:
            return None
        return load.backend.upload(np.concatenate([part.floats() for part in parts]) / np.float32(HEADROOM))

    def _load_block(self, load: Loader, index: int) -> Block:
        s = self.sizes
        attn = SelfAttention(
            load, s.width, self.attention(load, index), inputs=s.width if index else 2 * s.width
        )
        ffn = DenseFeedForward(load, s, s.ffn_width)
        return Block(load_norm(load, s, "attn_norm"), attn, load_norm(load, s, "ffn_norm"), ffn)

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        """Records a step: 0 takes the trunk's taps, and each later one the state that the one before left."""
        embedded = plan.scratch(len(residual), (self.sizes.width,))
        expand(plan, inputs.token_rows, self.embedding.type, embedded)
        fused = None if inputs.step else self.record_fused(plan, self.tap_norm, together=self.taps_together)
        joined = head_input(
            plan, embedded, 1, self.norms, self.sizes.eps,
            hidden=fused, residual=residual.values, residual_normed=self.residual_normed,
        )  # fmt: skip
        blocks = [_at_step(block, inputs.step) for block in self.layers]
        blocks[0] = replace(blocks[0], attn_input=lambda *_: (joined, None))
        for block in blocks[:-1]:
            block.record(plan, inputs, residual)
        blocks[-1].record(plan, inputs, residual, wanted)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return self.final(plan, residual)[0]


def _at_step(block: Block, step: int) -> Block:
    """The attention of a later step. As in training, a window stays where it began for step 0."""
    assert isinstance(block.attn, SelfAttention)
    window = block.attn.layer.window
    return replace(block, attn=block.attn.with_window(window + step)) if window else block

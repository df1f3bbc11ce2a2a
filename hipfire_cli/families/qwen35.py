"""Qwen3.5 and its successors, dense (`qwen35`) or with experts (`qwen35moe`), and their MTP head."""

from collections.abc import Callable

from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.layers import (
    Block,
    Decoder,
    DenseFeedForward,
    GatedDeltaNet,
    MixtureOfExperts,
    SelfAttention,
    load_norm,
    normed_attention,
)
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.mtp_head import MtpHead
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.sizes import ExpertSizes, HybridSizes, Keys
from hipfire_cli.ops.movement import as_halves
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual


class Qwen35(Decoder):
    norms_in_place = True  # the head takes the trunk's state, and then its own, after the final norm

    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        self.sizes = HybridSizes(keys)
        self.experts = ExpertSizes(keys) if load.file.architecture == "qwen35moe" else None
        self.ffn_width = 0 if self.experts else keys.size("feed_forward_length")
        super().__init__(load, self.sizes, self.experts.used if self.experts else 1)

    def load_block(self, load: Loader, index: int) -> Block:
        s = self.sizes
        attn = GatedDeltaNet(load, s, silu_gate=True) if s.recurrent[index] else self._attention(load)
        return self._block(load, attn)

    def load_head(self, load: Loader) -> Network:
        final = load_norm(load, self.sizes, "nextn.shared_head_norm", in_place=True)
        return MtpHead(load, self.sizes, self, self._block(load, self._attention(load)), final)

    def _attention(self, load: Loader) -> SelfAttention:
        return SelfAttention(load, self.width, normed_attention(load, self.sizes, gated=True))

    def _block(self, load: Loader, attn: SelfAttention | GatedDeltaNet) -> Block:
        s, experts = self.sizes, self.experts
        ffn = MixtureOfExperts(load, s, experts) if experts else DenseFeedForward(load, s, self.ffn_width)
        return Block(load_norm(load, s, "attn_norm"), attn, load_norm(load, s, "post_attention_norm"), ffn)

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        """The final norm is here, since the head needs it even from a pass that makes no logits."""
        super().record(plan, inputs, residual, tap, wanted)
        if inputs.layers.stop == len(self.layers):
            with plan.scope():
                self.output_norm(plan, residual)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return as_halves(plan, residual.values)

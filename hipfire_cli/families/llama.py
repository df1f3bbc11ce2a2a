"""The families with plain attention in every layer: `llama` and `mistral3`, and Qwen2 and Qwen3."""

from dataclasses import replace

from hipfire_cli.families.layers import (
    Block,
    Decoder,
    DenseFeedForward,
    MixtureOfExperts,
    SelfAttention,
    load_norm,
    normed_attention,
    plain_attention,
)
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.sizes import ExpertSizes, Keys, Sizes
from hipfire_cli.ops.attention import Attention


class Llama(Decoder):
    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        self.experts = ExpertSizes(keys, shared=False) if load.file.architecture == "qwen3moe" else None
        if not self.experts:
            keys.one_of("expert_count", (0,), "0", default=0)
        self.sizes, self.ffn_width = Sizes(keys), 0 if self.experts else keys.size("feed_forward_length")
        super().__init__(load, self.sizes, self.experts.used if self.experts else 1)

    def load_block(self, load: Loader, index: int) -> Block:
        s = self.sizes
        attn = SelfAttention(load, s.width, self._attention(load))
        ffn = (
            MixtureOfExperts(load, s, self.experts)
            if self.experts
            else DenseFeedForward(load, s, self.ffn_width)
        )
        return Block(load_norm(load, s, "attn_norm"), attn, load_norm(load, s, "ffn_norm"), ffn)

    def _attention(self, load: Loader) -> Attention:
        # The converter reorders queries and keys so that RoPE pairs neighbouring dimensions.
        return replace(plain_attention(self.sizes), rope_adjacent=True)


class Qwen2(Llama):
    def _attention(self, load: Loader) -> Attention:
        return plain_attention(self.sizes)


class Qwen3(Llama):
    def _attention(self, load: Loader) -> Attention:
        return normed_attention(load, self.sizes, gated=False)

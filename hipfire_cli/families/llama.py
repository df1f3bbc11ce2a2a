"""The dense families with attention in every layer: `llama`, and `qwen3`."""

from dataclasses import replace

from hipfire_cli.families.layers import (
    Block,
    Decoder,
    DenseFeedForward,
    SelfAttention,
    load_norm,
    normed_attention,
    plain_attention,
)
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.sizes import Keys, Sizes
from hipfire_cli.ops.attention import Attention


class Llama(Decoder):
    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        keys.one_of("expert_count", (0,), "0", default=0)
        self.sizes, self.ffn_width = Sizes(keys), keys.size("feed_forward_length")
        super().__init__(load, self.sizes)

    def load_block(self, load: Loader, index: int) -> Block:
        s = self.sizes
        attn, ffn = SelfAttention(load, s, self._attention(load)), DenseFeedForward(load, s, self.ffn_width)
        return Block(load_norm(load, s, "attn_norm"), attn, load_norm(load, s, "ffn_norm"), ffn)

    def _attention(self, load: Loader) -> Attention:
        # The converter reorders queries and keys so that RoPE pairs neighbouring dimensions.
        return replace(plain_attention(self.sizes), rope_adjacent=True)


class Qwen3(Llama):
    def _attention(self, load: Loader) -> Attention:
        return normed_attention(load, self.sizes, gated=False)

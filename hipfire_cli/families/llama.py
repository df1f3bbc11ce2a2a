"""The families with plain attention in every layer: `llama` and `mistral3`, SmolLM3, Qwen2 and Qwen3."""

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
    def __init__(self, load: Loader, sizes: Sizes | None = None) -> None:
        keys = Keys(load.file)
        self.experts = self._expert_sizes(keys)
        self.sizes = sizes or Sizes(keys)
        self.ffn_width = 0 if self.experts else keys.size("feed_forward_length")
        super().__init__(load, self.sizes, self.experts.used if self.experts else 1)

    def load_block(self, load: Loader, index: int) -> Block:
        s = self.sizes
        attn = SelfAttention(load, s.width, self._attention(load, index))
        ffn = (
            MixtureOfExperts(load, s, self.experts)
            if self.experts
            else DenseFeedForward(load, s, self.ffn_width)
        )
        return Block(load_norm(load, s, "attn_norm"), attn, load_norm(load, s, "ffn_norm"), ffn)

    def _expert_sizes(self, keys: Keys) -> ExpertSizes | None:
        if keys.file.architecture == "qwen3moe":
            return ExpertSizes(keys, shared=False)
        keys.one_of("expert_count", (0,), "0", default=0)
        return None

    def _attention(self, load: Loader, index: int) -> Attention:
        # The converter reorders queries and keys so that RoPE pairs neighbouring dimensions.
        return replace(plain_attention(self.sizes), rope_adjacent=True, scale=self.sizes.score_scale)


class SmolLm3(Llama):
    """A llama in which some layers have no RoPE: every fourth, unless the file lists them."""

    def _attention(self, load: Loader, index: int) -> Attention:
        keys, layer = Keys(load.file), super()._attention(load, index)
        rotates = (index + 1) % 4 != 0
        if (key := "attention.rope_pattern") in keys.values:
            flags = keys.values.integers(key)
            keys.require(len(flags) >= self.sizes.layers, key, "a flag for each layer")
            rotates = bool(flags[index])
        return layer if rotates else replace(layer, rope_pairs=range(0))


class Qwen2(Llama):
    def _attention(self, load: Loader, index: int) -> Attention:
        return plain_attention(self.sizes)


class Qwen3(Llama):
    def _attention(self, load: Loader, index: int) -> Attention:
        return normed_attention(load, self.sizes, gated=False)

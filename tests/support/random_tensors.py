"""A random model's tensors, scaled so that every one matters to the logits.

A tensor's values depend on the seed and its name alone, so the layouts of one model hold the same weights.
"""

import zlib
from functools import lru_cache

import numpy as np

from hipfire_cli.weights.tensor import F16, F32, TYPES
from tests.support import gguf_edit
from tests.support.random_metadata import table_sizes

_BRANCH_GAIN = 0.5  # louder branches make a random network amplify rounding more than a trained one does
_LOGIT_SPREAD = 2.0
MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def _draw(seed, name, shape):
    return np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(size=shape)


@lru_cache(maxsize=512)
def _matrix(seed, name, shape, gain, type_):
    """Many tests write the same model."""
    packed = gguf_edit.pack(_draw(seed, name, shape) * gain / shape[-1] ** 0.5, type_)
    packed.data.flags.writeable = False
    return packed


class Tensors:
    def __init__(self, sizes):
        self.s, self.prefix, self.packed = sizes, "", {}
        self.type = next(t for t in TYPES.values() if sizes.weight_type in (t, t.name))

    def draw(self, name, shape):
        return _draw(self.s.seed, self.prefix + name, shape)

    def matrix(self, name, *shape, gain=1.0, type_=None):
        type_ = type_ or (F16 if shape[-1] % self.type.block_weights else self.type)
        name = self.prefix + name
        self.packed[f"{name}.weight"] = _matrix(self.s.seed, name, shape, gain, type_)

    def norm(self, name, width):
        self.packed[f"{self.prefix}{name}.weight"] = gguf_edit.pack(1 + 0.15 * self.draw(name, width))

    def vocabulary_matrices(self):
        s, self.prefix = self.s, ""
        self.matrix("token_embd", s.vocabulary, s.hidden, gain=_LOGIT_SPREAD if s.tied else s.hidden**0.5 / 2)
        if not s.tied:
            self.matrix("output", s.vocabulary, s.hidden, gain=_LOGIT_SPREAD)

    def attention(self, gated=True, normed=True):
        s = self.s
        if normed:
            self.norm("attn_q_norm", s.head_size)
            self.norm("attn_k_norm", s.head_size)
        self.matrix("attn_q", (1 + gated) * s.heads * s.head_size, s.hidden)
        self.matrix("attn_k", s.kv_heads * s.head_size, s.hidden)
        self.matrix("attn_v", s.kv_heads * s.head_size, s.hidden)
        self.matrix("attn_output", s.hidden, s.heads * s.head_size, gain=2 * _BRANCH_GAIN)

    def feed_forward(self, suffix, width, *experts):
        self.matrix(f"ffn_gate{suffix}", *experts, width, self.s.hidden)
        self.matrix(f"ffn_up{suffix}", *experts, width, self.s.hidden)
        self.matrix(f"ffn_down{suffix}", *experts, self.s.hidden, width, gain=_BRANCH_GAIN)

    def mixer(self, name, inject=True):
        s, wide = self.s, self.s.streams * self.s.hidden
        self.norm(f"{name}_norm", wide)
        self.matrix(f"{name}_down", s.rank, wide, gain=s.streams)
        self.matrix(f"{name}_up", wide, s.rank)
        if inject:
            self.matrix(f"{name}_inject", s.streams, wide, gain=s.streams, type_=None if s.merged else F32)

    def flash_next_block(self, layer, is_attention):
        s, self.prefix = self.s, f"blk.{layer}."
        self.mixer("hc_attn")
        self.mixer("hc_ffn")
        if is_attention:
            self.indexer()
        if layer in s.ple_layers and layer < s.layers:
            self.ple()
        self.hybrid_layers(is_attention)

    def qwen35_block(self, layer, is_attention):
        self.prefix = f"blk.{layer}."
        self.norm("attn_norm", self.s.hidden)
        self.norm("post_attention_norm", self.s.hidden)
        self.hybrid_layers(is_attention)

    def hybrid_layers(self, is_attention):
        s = self.s
        (self.attention if is_attention else self.delta_net)()
        if s.experts:
            self.experts()
        else:
            self.feed_forward("", s.feed_forward)
        for merged, parts in MERGES.items():
            if s.merged and f"{self.prefix}{parts[0]}.weight" in self.packed:
                self.merge(merged, parts)

    def experts(self):
        s = self.s
        self.matrix("ffn_gate_inp", s.experts, s.hidden, gain=4, type_=F32)
        self.matrix("ffn_gate_inp_shexp", 1, s.hidden, type_=F32)
        self.feed_forward("_exps", s.expert_width, s.experts)
        self.feed_forward("_shexp", s.shared_width)
        if s.merged_experts:
            self.merge("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"))

    def merge(self, name, parts):
        first, second = (self.packed.pop(f"{self.prefix}{part}.weight") for part in parts)
        data = np.concatenate([first.data, second.data], -2)
        shape = (*data.shape[:-1], first.shape[-1])
        self.packed[f"{self.prefix}{name}.weight"] = gguf_edit.Packed(first.type, shape, data)

    def indexer(self):
        s = self.s
        self.matrix("indexer.q_proj", s.indexer_heads * s.indexer_head_size, s.hidden)
        self.matrix("indexer.k_proj", s.indexer_head_size, s.hidden)
        for side in "qk":
            self.norm(f"indexer.{side}_norm", s.indexer_head_size)

    def delta_net(self):
        s, heads = self.s, self.s.delta_value_heads
        channels = (2 * s.delta_key_heads + heads) * s.delta_head_size
        self.matrix("attn_qkv", channels, s.hidden)
        self.matrix("attn_gate", heads * s.delta_head_size, s.hidden)
        for name in ("ssm_beta", "ssm_alpha"):
            self.matrix(name, heads, s.hidden, type_=None if s.merged else F32)
        self.matrix("ssm_conv1d", channels, s.conv_kernel, type_=F32)
        self.packed[f"{self.prefix}ssm_a"] = gguf_edit.pack(-np.exp(self.draw("ssm_a", heads) - 2))
        self.packed[f"{self.prefix}ssm_dt.bias"] = gguf_edit.pack(self.draw("ssm_dt", heads) / 2)
        self.norm("ssm_norm", s.delta_head_size)
        self.matrix("ssm_out", s.hidden, heads * s.delta_head_size, gain=_BRANCH_GAIN)

    def ple(self):
        s, wide, table = self.s, self.s.streams * self.s.hidden, table_sizes(self.s)
        self.matrix("ple_key", wide, len(table) * s.ple_row_width)
        self.matrix("ple_value", s.hidden, len(table) * s.ple_row_width, gain=_BRANCH_GAIN)
        self.matrix("ple_conv1d", wide, s.ple_conv_kernel, gain=_BRANCH_GAIN, type_=F16)
        for part in ("key", "query", "conv"):
            self.norm(f"ple_norm_{part}", wide)
        block, self.prefix = self.prefix, ""
        self.matrix("per_layer_token_embd", int(table.sum()), s.ple_row_width, gain=s.ple_row_width**0.5)
        self.prefix = block

    def head_input(self, state_width):
        self.prefix = f"blk.{self.s.layers}."
        self.matrix("nextn.eh_proj", self.s.hidden, 2 * self.s.hidden)
        self.norm("nextn.enorm", self.s.hidden)
        self.norm("nextn.hnorm", state_width)

"""Small seeded models of any size, scaled so that every tensor matters to the logits.

A tensor's values depend on the seed and its name alone, so the layouts of one model hold the same weights.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from hipfire_cli.weights.types import F16, F32, Q8_0, TYPES, TensorType
from tests.support import gguf_edit
from tests.support.random_metadata import flash_next_keys, model_metadata, table_sizes

_BRANCH_GAIN = 0.5  # louder branches make a random network amplify rounding more than a trained one does
_LOGIT_SPREAD = 2.0
_MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    seed: int = 0
    weight_type: TensorType | str = Q8_0
    vocabulary: int = 512  # at least 262: the bytes, a merge, and five special tokens last
    context: int = 4096
    hidden: int = 128
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    rope_dimensions: int | None = None  # None: llama's whole head, or a quarter of Flash-Next's
    rope_base: float = 1e5
    tied: bool = False


@dataclass(frozen=True, kw_only=True)
class Llama(Sizes):
    feed_forward: int = 224


@dataclass(frozen=True, kw_only=True)
class FlashNext(Sizes):
    layers: int = 4
    attention_interval: int = 4
    streams: int = 4
    rank: int = 32
    delta_key_heads: int = 2
    delta_value_heads: int = 4
    delta_head_size: int = 128
    conv_kernel: int = 4
    experts: int = 8
    experts_used: int = 2
    expert_width: int = 64
    shared_width: int = 96
    indexer_heads: int = 2
    indexer_head_size: int = 128
    indexer_budget: int = 32
    compress_ratio: int = 4
    ple_layers: tuple[int, ...] = (1,)
    ple_ngram: int = 3
    ple_heads_per_ngram: int = 2
    ple_row_width: int = 32
    ple_rows_per_head: int = 101
    ple_conv_kernel: int = 4
    merged: bool = True  # False stores inject, alpha and beta apart, as F32
    merged_experts: bool = False
    # "shared" is a sidecar without an embedding or output of its own.
    head: Literal["sidecar", "shared", "inside", "none"] | None = "sidecar"


def sidecar_path(path) -> Path:
    return Path(path).with_name(f"mtp-{Path(path).name}")


def write_llama(path, **sizes) -> Path:
    s = Llama(**sizes)
    t = _Tensors(s)
    t.vocabulary_matrices()
    t.norm("output_norm", s.hidden)
    for layer in range(s.layers):
        t.prefix = f"blk.{layer}."
        t.norm("attn_norm", s.hidden)
        t.attention(query_rows=s.heads * s.head_size)
        t.norm("ffn_norm", s.hidden)
        t.feed_forward("", s.feed_forward)
    keys = {"feed_forward_length": s.feed_forward, "rope.dimension_count": s.rope_dimensions or s.head_size}
    return gguf_edit.write(path, model_metadata("llama", s, keys), t.packed)


def write_flash_next(path, **sizes) -> Path:
    """Returns `path`. A sidecar goes to `sidecar_path(path)`."""
    s = FlashNext(**sizes)
    attention = [(layer + 1) % s.attention_interval == 0 for layer in range(s.layers)]
    trunk, head = _Tensors(s), _Tensors(s)
    trunk.vocabulary_matrices()
    trunk.mixer("output_hc", inject=False)
    for layer, is_attention in enumerate(attention):
        trunk.block(layer, is_attention)
    if s.head == "sidecar":
        head.vocabulary_matrices()
    head.block(s.layers, is_attention=True)
    head.head_parts()

    with_head = model_metadata(
        "qwen4exp", s, flash_next_keys(s, [*attention, True]) | {"nextn_predict_layers": 1}
    )
    if s.head == "inside":
        return gguf_edit.write(path, with_head, trunk.packed | head.packed)
    if s.head == "shared":
        with_head["qwen4exp.nextn_shared_target_tensors"] = True
        with_head["qwen4exp.attention.compress_ratios"][-1] = 0
    if s.head in ("sidecar", "shared"):
        no_ple = {
            key: value for key, value in with_head.items() if ".ple." not in key and "per_layer" not in key
        }
        gguf_edit.write(sidecar_path(path), no_ple, head.packed)
    return gguf_edit.write(path, model_metadata("qwen4exp", s, flash_next_keys(s, attention)), trunk.packed)


class _Tensors:
    def __init__(self, sizes):
        self.s, self.prefix, self.packed = sizes, "", {}
        self.type = next(t for t in TYPES.values() if sizes.weight_type in (t, t.name))

    def draw(self, name, shape):
        return np.random.default_rng([self.s.seed, zlib.crc32((self.prefix + name).encode())]).normal(
            size=shape
        )

    def matrix(self, name, *shape, gain=1.0, type_=None):
        type_ = type_ or (F16 if shape[-1] % self.type.block_weights else self.type)
        values = self.draw(name, shape) * gain / shape[-1] ** 0.5
        self.packed[f"{self.prefix}{name}.weight"] = gguf_edit.pack(values, type_)

    def norm(self, name, width):
        self.packed[f"{self.prefix}{name}.weight"] = gguf_edit.pack(1 + 0.15 * self.draw(name, width))

    def vocabulary_matrices(self):
        s = self.s
        self.matrix("token_embd", s.vocabulary, s.hidden, gain=_LOGIT_SPREAD if s.tied else s.hidden**0.5 / 2)
        if not s.tied:
            self.matrix("output", s.vocabulary, s.hidden, gain=_LOGIT_SPREAD)

    def attention(self, query_rows):
        s = self.s
        self.matrix("attn_q", query_rows, s.hidden)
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

    def block(self, layer, is_attention):
        s, self.prefix = self.s, f"blk.{layer}."
        self.mixer("hc_attn")
        self.mixer("hc_ffn")
        (self.sparse_attention if is_attention else self.delta_net)()
        self.matrix("ffn_gate_inp", s.experts, s.hidden, gain=4, type_=F32)
        self.matrix("ffn_gate_inp_shexp", 1, s.hidden, type_=F32)
        self.feed_forward("_exps", s.expert_width, s.experts)
        self.feed_forward("_shexp", s.shared_width)
        if layer in s.ple_layers and layer < s.layers:
            self.ple()
        for merged, parts in _MERGES.items():
            if s.merged and f"{self.prefix}{parts[0]}.weight" in self.packed:
                self.merge(merged, parts)
        if s.merged_experts:
            self.merge("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"))

    def merge(self, name, parts):
        first, second = (self.packed.pop(f"{self.prefix}{part}.weight") for part in parts)
        data = np.concatenate([first.data, second.data], -2)
        shape = (*data.shape[:-1], first.shape[-1])
        self.packed[f"{self.prefix}{name}.weight"] = gguf_edit.Packed(first.type, shape, data)

    def sparse_attention(self):
        s = self.s
        self.attention(query_rows=2 * s.heads * s.head_size)
        self.matrix("indexer.q_proj", s.indexer_heads * s.indexer_head_size, s.hidden)
        self.matrix("indexer.k_proj", s.indexer_head_size, s.hidden)
        for side in "qk":
            self.norm(f"attn_{side}_norm", s.head_size)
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

    def head_parts(self):
        self.matrix("nextn.eh_proj", self.s.hidden, 2 * self.s.hidden)
        self.norm("nextn.enorm", self.s.hidden)
        self.norm("nextn.hnorm", self.s.streams * self.s.hidden)
        self.mixer("nextn.hc_head", inject=False)

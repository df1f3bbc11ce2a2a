"""Small seeded models of each family, of any size and in any layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hipfire_cli.weights.tensor import Q8_0, TensorType
from tests.support import gguf_edit
from tests.support.random_metadata import flash_next_keys, hybrid_keys, model_metadata
from tests.support.random_tensors import Tensors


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
    rope_dimensions: int | None = None  # None: the whole head, or a quarter of a hybrid's
    rope_base: float = 1e5
    tied: bool = False


@dataclass(frozen=True, kw_only=True)
class Llama(Sizes):
    feed_forward: int = 224


@dataclass(frozen=True, kw_only=True)
class Hybrid(Sizes):
    layers: int = 4
    attention_interval: int = 4
    delta_key_heads: int = 2
    delta_value_heads: int = 4
    delta_head_size: int = 128
    conv_kernel: int = 4
    experts: int = 8
    experts_used: int = 2
    expert_width: int = 64
    shared_width: int = 96
    merged: bool = True  # False stores inject, alpha and beta apart, as F32
    merged_experts: bool = False
    # "shared" is a sidecar without an embedding or output of its own.
    head: Literal["sidecar", "shared", "inside", "none"] | None = "sidecar"


@dataclass(frozen=True, kw_only=True)
class Qwen35(Hybrid, Llama):
    """With `experts`, it is a qwen35moe."""

    experts: int = 0


@dataclass(frozen=True, kw_only=True)
class FlashNext(Hybrid):
    streams: int = 4
    rank: int = 32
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


def sidecar_path(path) -> Path:
    return Path(path).with_name(f"mtp-{Path(path).name}")


def write_llama(path, architecture="llama", **sizes) -> Path:
    """Or a "qwen3"."""
    s = Llama(**sizes)
    t = Tensors(s)
    t.vocabulary_matrices()
    t.norm("output_norm", s.hidden)
    for layer in range(s.layers):
        t.prefix = f"blk.{layer}."
        t.norm("attn_norm", s.hidden)
        t.attention(gated=False, normed=architecture == "qwen3")
        t.norm("ffn_norm", s.hidden)
        t.feed_forward("", s.feed_forward)
    keys = {"feed_forward_length": s.feed_forward, "rope.dimension_count": s.rope_dimensions or s.head_size}
    return gguf_edit.write(path, model_metadata(architecture, s, keys), t.packed)


def write_qwen35(path, **sizes) -> Path:
    """Returns `path`. A sidecar goes to `sidecar_path(path)`."""
    s = Qwen35(**sizes)
    trunk, head = Tensors(s), Tensors(s)
    trunk.norm("output_norm", s.hidden)
    head.head_input(s.hidden)
    head.norm("nextn.shared_head_norm", s.hidden)
    architecture = "qwen35moe" if s.experts else "qwen35"
    return _write_hybrid(path, architecture, hybrid_keys, Tensors.qwen35_block, trunk, head)


def write_flash_next(path, **sizes) -> Path:
    """Returns `path`. A sidecar goes to `sidecar_path(path)`."""
    s = FlashNext(**sizes)
    trunk, head = Tensors(s), Tensors(s)
    trunk.mixer("output_hc", inject=False)
    head.head_input(s.streams * s.hidden)
    head.mixer("nextn.hc_head", inject=False)
    return _write_hybrid(path, "qwen4exp", flash_next_keys, Tensors.flash_next_block, trunk, head)


def _write_hybrid(path, architecture, keys, add_block, trunk, head):
    s = trunk.s
    attention = [(layer + 1) % s.attention_interval == 0 for layer in range(s.layers)]
    trunk.vocabulary_matrices()
    for layer, is_attention in enumerate(attention):
        add_block(trunk, layer, is_attention)
    if s.head == "sidecar":
        head.vocabulary_matrices()
    add_block(head, s.layers, is_attention=True)

    with_head = model_metadata(architecture, s, keys(s, [*attention, True]) | {"nextn_predict_layers": 1})
    if s.head == "inside":
        return gguf_edit.write(path, with_head, trunk.packed | head.packed)
    if s.head == "shared":
        with_head[f"{architecture}.nextn_shared_target_tensors"] = True
        with_head.get("qwen4exp.attention.compress_ratios", [0])[-1] = 0
    if s.head in ("sidecar", "shared"):
        no_ple = {
            key: value for key, value in with_head.items() if ".ple." not in key and "per_layer" not in key
        }
        gguf_edit.write(sidecar_path(path), no_ple, head.packed)
    return gguf_edit.write(path, model_metadata(architecture, s, keys(s, attention)), trunk.packed)

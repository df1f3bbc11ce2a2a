"""A transformers checkpoint's vision tower, in the keys and tensor names of llama.cpp's mmproj files."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hipfire_cli.weights.hf_checkpoint import (
    CONFIG_FILE,
    IDEFICS_TYPES,
    PREPROCESSOR_FILE,
    TensorMapping,
    read_json,
)

Contents = tuple[dict[str, Any], list[TensorMapping]]  # metadata and tensors

_SIGLIP, _QWEN = "model.vision_model", "model.visual"
_GELU = "gelu_pytorch_tanh"
# What transformers assumes where a config is silent.
_SIGLIP_DEFAULTS = {
    "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
    "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6,
}  # fmt: skip
_QWEN_DEFAULTS = {
    "hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16,
    "num_position_embeddings": 2304, "spatial_merge_size": 2,
}  # fmt: skip
_SIGLIP_BLOCK = {
    "ln1": "layer_norm1",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_QWEN_BLOCK = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_QWEN_MERGER = {"v.post_ln": "norm", "mm.0": "linear_fc1", "mm.2": "linear_fc2"}


def tower_contents(folder: Path, sources: Container[str], text_width: int) -> Contents | None:
    """None if the checkpoint has no tower, or one that the file could not describe."""
    config = read_json(folder / CONFIG_FILE)
    vision = dict(config.get("vision_config") or {})
    if vision.get("hidden_act", _GELU) != _GELU or vision.get("deepstack_visual_indexes"):
        return None
    if config.get("model_type") in IDEFICS_TYPES and f"{_SIGLIP}.post_layernorm.weight" in sources:
        kind = "idefics3"
    elif vision and f"{_QWEN}.merger.norm.weight" in sources and vision.get("temporal_patch_size", 2) == 2:
        kind = "qwen3vl_merger"
    else:
        return None
    pixels = read_json(path) if (path := folder / PREPROCESSOR_FILE).exists() else {}
    keys, tensors = _siglip(config, pixels) if kind == "idefics3" else _qwen(config)
    keys["projection_dim"] = text_width
    for name in "image_mean", "image_std":
        keys[name] = [float(value) for value in pixels.get(name) or [0.5] * 3]
    metadata = {"clip.has_vision_encoder": True, "clip.projector_type": kind, "clip.use_gelu": True}
    return metadata | {f"clip.vision.{key}": value for key, value in keys.items()}, tensors


def _siglip(config: dict[str, Any], pixels: dict[str, Any]) -> Contents:
    vision = _SIGLIP_DEFAULTS | dict(config.get("vision_config") or {})
    size = dict(pixels.get("size") or {})
    keys = _sizes(vision, vision["num_hidden_layers"], vision["num_attention_heads"], vision["image_size"])
    keys |= {
        "attention.layer_norm_epsilon": float(vision["layer_norm_eps"]),
        "projector.scale_factor": int(config.get("scale_factor", 2)),
        "preproc_image_size": int(size.get("longest_edge", 4 * vision["image_size"])),
    }
    return keys, [
        *map(_exact, _layer("v.patch_embd", f"{_SIGLIP}.embeddings.patch_embedding")),
        _exact(TensorMapping("v.position_embd.weight", f"{_SIGLIP}.embeddings.position_embedding.weight")),
        *_blocks(keys["block_count"], f"{_SIGLIP}.encoder.layers", _SIGLIP_BLOCK),
        *_layer("v.post_ln", f"{_SIGLIP}.post_layernorm"),
        TensorMapping("mm.model.fc.weight", "model.connector.modality_projection.proj.weight"),
    ]


def _qwen(config: dict[str, Any]) -> Contents:
    vision = _QWEN_DEFAULTS | dict(config["vision_config"])
    side = math.isqrt(vision["num_position_embeddings"]) * vision["patch_size"]
    keys = _sizes(vision, vision["depth"], vision["num_heads"], side)
    keys |= {
        "attention.layer_norm_epsilon": 1e-6,  # which is in transformers' code, not in the config
        "spatial_merge_size": int(vision["spatial_merge_size"]),
        "is_deepstack_layers": [False] * keys["block_count"],
    }
    kernel, bias = map(_exact, _layer("v.patch_embd", f"{_QWEN}.patch_embed.proj"))
    return keys, [
        replace(kernel, frame=0),
        replace(kernel, name=f"{kernel.name}.1", frame=1),
        bias,
        _exact(TensorMapping("v.position_embd.weight", f"{_QWEN}.pos_embed.weight")),
        *_blocks(keys["block_count"], f"{_QWEN}.blocks", _QWEN_BLOCK),
        *(part for ours, theirs in _QWEN_MERGER.items() for part in _layer(ours, f"{_QWEN}.merger.{theirs}")),
    ]


def _sizes(vision: Mapping[str, Any], blocks: Any, heads: Any, side: Any) -> dict[str, Any]:
    return {
        "image_size": int(side),
        "patch_size": int(vision["patch_size"]),
        "embedding_length": int(vision["hidden_size"]),
        "feed_forward_length": int(vision["intermediate_size"]),
        "block_count": int(blocks),
        "attention.head_count": int(heads),
    }


def _blocks(count: int, source: str, names: Mapping[str, str]) -> Iterator[TensorMapping]:
    for block in range(count):
        for ours, theirs in names.items():
            yield from _layer(f"v.blk.{block}.{ours}", f"{source}.{block}.{theirs}")


def _layer(name: str, source: str) -> list[TensorMapping]:
    return [TensorMapping(f"{name}.{part}", f"{source}.{part}") for part in ("weight", "bias")]


def _exact(mapping: TensorMapping) -> TensorMapping:
    return replace(mapping, unquantised=True)

"""Read a transformers checkpoint's configuration and tokenizer as GGUF metadata."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hipfire_cli.errors import ModelError

DESCRIPTION_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
WEIGHTS_FILE = "model.safetensors"
TEMPLATE_FILE = "chat_template.jinja"

_SHARD = re.compile(r"model(\.safetensors)?-\d{5}-of-(?P<count>\d{5})\.safetensors")
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_5": "qwen35", "qwen3_5_text": "qwen35"}
_PLAIN = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "attn_output_gate": True,
    "rope_scaling": None,
    "rope_type": "default",
    "quantization_config": None,
}
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}"
    r"| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By their steps: each is its pattern if it has one, and otherwise its type.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_QWEN_SPLIT % (r"\p{L}", r"\p{L}"), "ByteLevel"): "qwen2",
    (_QWEN_SPLIT % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"), "ByteLevel"): "qwen35",
}


def weight_files(names: Collection[str]) -> list[str]:
    """The one file or all the shards, among a repository's files. Empty if a shard is missing."""
    if WEIGHTS_FILE in names:
        return [WEIGHTS_FILE]
    shards = {name: int(match["count"]) for name in names if (match := _SHARD.fullmatch(name))}
    return sorted(shards) if set(shards.values()) == {len(shards)} else []


def read_config(path: Path, name: str) -> dict[str, Any]:
    """The language model's part of config.json, if the converter supports it."""
    config = _read_json(path)
    try:
        config = dict(config.get("text_config") or {}) | config
        config |= config.get("rope_parameters") or {}
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    unusual = [key for key, plain in _PLAIN.items() if config.get(key, plain) != plain]
    if str(config.setdefault("model_type", "llama")) not in _ARCHITECTURES:
        unusual = ["model_type"]
    if unusual:
        key = unusual[0]
        raise ModelError(f"cannot convert {name}: its {key} is {config[key]!r}. Use a GGUF of it instead")
    return config


def architecture_of(config: dict[str, Any]) -> str:
    return _ARCHITECTURES[config["model_type"]]


def head_size_of(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def recurrent_layers(config: dict[str, Any]) -> list[bool]:
    if kinds := config.get("layer_types"):
        return [kind == "linear_attention" for kind in kinds]
    interval = config.get("full_attention_interval", 4) if architecture_of(config) == "qwen35" else 1
    return [(layer + 1) % interval != 0 for layer in range(config["num_hidden_layers"])]


def model_metadata(config: dict[str, Any], *, has_head: bool) -> dict[str, Any]:
    heads, head_size = config["num_attention_heads"], head_size_of(config)
    keys = {
        "block_count": config["num_hidden_layers"] + has_head,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(config.get("rope_theta", 10000)),
    }
    if has_head:
        keys["nextn_predict_layers"] = 1
    if architecture_of(config) == "qwen35":
        keys |= {
            "rope.dimension_count": int(head_size * config.get("partial_rotary_factor", 0.25)),
            "rope.dimension_sections": [*config.get("mrope_section", (11, 11, 10)), 0],
            "attention.recurrent_layers": recurrent_layers(config) + [False] * has_head,
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }
    return {f"{architecture_of(config)}.{key}": value for key, value in keys.items()}


def tokenizer_metadata(folder: Path, size: int) -> dict[str, Any]:
    tokenizer, options = _read_json(folder / "tokenizer.json"), _read_json(folder / "tokenizer_config.json")
    pre_tokenizer = _pre_tokenizer_name(tokenizer)
    tokens, kinds = [f"[PAD{token}]" for token in range(size)], [_UNUSED] * size
    for text, token in tokenizer["model"]["vocab"].items():
        tokens[token], kinds[token] = text, _NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    merges = tokenizer["model"]["merges"]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
        "tokenizer.ggml.add_bos_token": bool(options.get("add_bos_token")),
    }
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if special := options.get(f"{role}_token"):
            text = special if isinstance(special, str) else special["content"]
            metadata[f"tokenizer.ggml.{key}_token_id"] = tokens.index(text)
    if isinstance(options.get("chat_template"), str):
        metadata["tokenizer.chat_template"] = options["chat_template"]
    elif (folder / TEMPLATE_FILE).exists():
        metadata["tokenizer.chat_template"] = (folder / TEMPLATE_FILE).read_text("utf-8")
    return metadata


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    top = tokenizer["pre_tokenizer"] or {"type": "none"}
    steps = top.get("pretokenizers", [top])
    kinds = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)
    usual = all(step.get("individual_digits", True) and not step.get("add_prefix_space") for step in steps)
    # GGUF engines skip Qwen's NFC, which leaves nearly all text as it is.
    if kinds not in _PRE_TOKENIZERS or not usual or tokenizer["normalizer"] not in (None, {"type": "NFC"}):
        raise ValueError(f"its tokenizer ({', '.join(step['type'] for step in steps)}) is not supported")
    return _PRE_TOKENIZERS[kinds]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error

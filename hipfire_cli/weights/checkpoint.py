"""Read a transformers checkpoint's configuration and tokenizer as GGUF metadata."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hipfire_cli.errors import ModelError

DESCRIPTION_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
WEIGHTS_FILE = "model.safetensors"

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_PLAIN_LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "quantization_config": None,
}
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def is_checkpoint(names: Collection[str]) -> bool:
    return all(name in names for name in (*DESCRIPTION_FILES, WEIGHTS_FILE))


def read_config(path: Path, name: str) -> dict[str, Any]:
    """The contents of config.json, if the converter supports the model."""
    config = _read_json(path)
    config |= config.get("rope_parameters") or {}
    for key, plain in (_PLAIN_LLAMA | {"rope_type": "default"}).items():
        if config.get(key, plain) != plain:
            raise ModelError(f"cannot convert {name}: its {key} is {config[key]!r}. Use a GGUF of it instead")
    return config


def model_metadata(config: dict[str, Any]) -> dict[str, int | float]:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.vocab_size": config["vocab_size"],
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "llama.rope.dimension_count": head_size,
        "llama.rope.freq_base": float(config.get("rope_theta", 10000)),
    }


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
    return metadata


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    top = tokenizer["pre_tokenizer"] or {"type": "none"}
    steps = top.get("pretokenizers", [top])
    kinds = tuple(step["type"] for step in steps)
    usual = all(step.get("individual_digits", True) and not step.get("add_prefix_space") for step in steps)
    if kinds not in _PRE_TOKENIZERS or not usual or tokenizer["normalizer"]:
        raise ValueError(f"its tokenizer ({', '.join(kinds)}) is not supported")
    return _PRE_TOKENIZERS[kinds]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error

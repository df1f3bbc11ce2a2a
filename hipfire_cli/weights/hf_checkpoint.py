"""A Hugging Face transformers checkpoint in GGUF's terms: its config, tokenizer and tensor layout."""

import json
import re
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hipfire_cli.errors import ModelError

CONFIG_FILE = "config.json"
DESCRIPTION_FILES = (CONFIG_FILE, "tokenizer.json", "tokenizer_config.json")
WEIGHTS_FILE = "model.safetensors"
TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE = "chat_template.jinja", "chat_template.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
OPTIONAL_FILES = (TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE, PREPROCESSOR_FILE)
IDEFICS_TYPES = ("idefics3", "smolvlm")  # a vision tower, and a text model with a type of its own

_SHARD = re.compile(r"model(\.safetensors)?-\d{5}-of-(?P<count>\d{5})\.safetensors")
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
_LLAMAS = ("llama", "smollm3", "granite", "granitemoe")  # with one layout of attention
_ARCHITECTURES = {name: name for name in (*_LLAMAS, "qwen3", "bert")} | dict.fromkeys(
    ("qwen3_5", "qwen3_5_text"), "qwen35"
)
# Those that run from a GGUF that llama.cpp has converted, and their architecture there.
GGUF_ONLY = {
    "qwen2": "qwen2",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_moe": "qwen35moe",
    "qwen4_exp": "qwen4exp",
    "mistral": "llama",
    "mistral3": "mistral3",
    "ministral3": "mistral3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4",
}
_GGUF_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
# What transformers assumes where a config is silent, if that differs from a llama's.
_DEFAULTS = {"smollm3": {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}}
_GRANITE_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_PLAIN = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "attn_output_gate": True,
    "shared_intermediate_size": 0,
    "rope_scaling": None,
    "rope_type": "default",
    "quantization_config": None,
}
_PLAIN_BERT = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_GPT4_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|%s"
    r"| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_THREE_DIGITS = _GPT4_SPLIT % (r"\p{L}", r"\p{N}{1,3}", r"\p{L}")
_WHOLE_WORDS = "ignore_merges"  # a word that is a token is taken without merging
# By their steps: each is its pattern if it has one, and otherwise its type.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_GPT4_SPLIT % (r"\p{L}", r"\p{N}", r"\p{L}"), "ByteLevel"): "qwen2",
    (_GPT4_SPLIT % (r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}"), "ByteLevel"): "qwen35",
    (_THREE_DIGITS, "ByteLevel"): "smaug-bpe",
    (_THREE_DIGITS, "ByteLevel", _WHOLE_WORDS): "llama-bpe",
}

Transform = Callable[[np.ndarray], np.ndarray]

HEAD_PROJECTION = "mtp.fc.weight"

_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_HEAD_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


def weight_files(names: Collection[str]) -> list[str]:
    """The one file or all the shards, among a repository's files. Empty if a shard is missing."""
    if WEIGHTS_FILE in names:
        return [WEIGHTS_FILE]
    shards = {name: int(match["count"]) for name in names if (match := _SHARD.fullmatch(name))}
    return sorted(shards) if set(shards.values()) == {len(shards)} else []


def read_config(path: Path, name: str) -> dict[str, Any]:
    """The language model's part of config.json, if the converter supports it."""
    config = read_json(path)
    try:
        text = dict(config.get("text_config") or {})
        config = text | config
        if config.get("model_type") in IDEFICS_TYPES:
            config["model_type"] = text.get("model_type", "llama")
        config |= config.get("rope_parameters") or {}
        slides = "sliding_attention" in (config.get("layer_types") or ())
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    usual = _PLAIN | (_PLAIN_BERT if config.get("model_type") == "bert" else {})
    unusual = [key for key, plain in usual.items() if config.get(key, plain) != plain]
    unusual += ["layer_types"] * slides
    if str(config.setdefault("model_type", "llama")) not in _ARCHITECTURES:
        unusual.insert(0, "model_type")
    if unusual:
        fatal = [key for key in unusual if not _runs_as_gguf(config, key)]
        key = (fatal or unusual)[0]
        remedy = (
            "A GGUF of it would not run either. hipfire runs Qwen, Gemma 4, Granite 3, SmolLM, Llama, "
            "Mistral and BERT models, such as those in `hipfire list --all`"
            if fatal
            else "Use a GGUF of it instead"
        )
        raise ModelError(f"cannot convert {name}: its {key} is {config[key]!r}. {remedy}")
    return _DEFAULTS.get(config["model_type"], {}) | config


def _runs_as_gguf(config: dict[str, Any], key: str) -> bool:
    """Whether only the converter minds this key's value."""
    value, architecture = config[key], GGUF_ONLY.get(str(config["model_type"]).removesuffix("_text"))
    match key:
        case "model_type":
            return architecture is not None
        case "layer_types":
            return architecture == "gemma4"
        case "rope_scaling":
            return isinstance(value, dict) and value.get("rope_type", value.get("type")) in _GGUF_ROPE_TYPES
        case "rope_type":
            return value in _GGUF_ROPE_TYPES
    return key == "quantization_config"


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
    if architecture_of(config) == "smollm3":
        keys["attention.rope_pattern"] = _rope_pattern(config)
    if architecture_of(config) in ("granite", "granitemoe"):
        keys |= {ours: _multiplier(config, theirs) for ours, theirs in _GRANITE_SCALES.items()}
    if architecture_of(config) == "granitemoe":
        keys["expert_count"] = config["num_local_experts"]
        keys["expert_used_count"] = config["num_experts_per_tok"]
    return {f"{architecture_of(config)}.{key}": value for key, value in keys.items()}


def _rope_pattern(config: dict[str, Any]) -> list[bool]:
    """Whether each layer has RoPE. Despite its name, `no_rope_layers` holds 1 for those that do."""
    layers, flags = config["num_hidden_layers"], config.get("no_rope_layers")
    if flags is None:
        return [(layer + 1) % config.get("no_rope_layer_interval", 4) != 0 for layer in range(layers)]
    if len(flags) < layers:
        raise ValueError(f"its no_rope_layers has {len(flags)} flags for {layers} layers")
    return [bool(flag) for flag in flags[:layers]]


def _multiplier(config: dict[str, Any], key: str) -> float:
    """Reads a multiplier. In a GGUF, 0 would mean that there is none."""
    if not (value := float(config.get(key, 1))) > 0:
        raise ValueError(f"its {key} is {value}, and must be positive")
    return value


def tokenizer_metadata(folder: Path, size: int) -> dict[str, Any]:
    tokenizer, options = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    pre_tokenizer = _pre_tokenizer_name(tokenizer)
    tokens, kinds = [f"[PAD{token}]" for token in range(size)], [UNUSED] * size
    for text, token in tokenizer["model"]["vocab"].items():
        tokens[token], kinds[token] = text, NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = CONTROL if added["special"] else USER_DEFINED
    merges = tokenizer["model"]["merges"]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
        "tokenizer.ggml.add_bos_token": bool(options.get("add_bos_token")) or _prepends_token(tokenizer),
    }
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if special := options.get(f"{role}_token"):
            text = special if isinstance(special, str) else special["content"]
            metadata[f"tokenizer.ggml.{key}_token_id"] = tokens.index(text)
    if (folder / PROCESSOR_TEMPLATE_FILE).exists():  # The tokenizer's own may know nothing of pictures.
        options |= read_json(folder / PROCESSOR_TEMPLATE_FILE)
    if isinstance(options.get("chat_template"), str):
        metadata["tokenizer.chat_template"] = options["chat_template"]
    elif (folder / TEMPLATE_FILE).exists():
        metadata["tokenizer.chat_template"] = (folder / TEMPLATE_FILE).read_text("utf-8")
    return metadata


def _prepends_token(tokenizer: dict[str, Any]) -> bool:
    """Whether its post-processor starts a text with a token, which is how Llama 3's asks for BOS."""
    top = tokenizer.get("post_processor") or {}
    return any(
        "SpecialToken" in step["single"][0] for step in top.get("processors", [top]) if "single" in step
    )


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    top = tokenizer["pre_tokenizer"] or {"type": "none"}
    steps = top.get("pretokenizers", [top])
    whole_words = [_WHOLE_WORDS] if tokenizer.get("model", {}).get(_WHOLE_WORDS) else []
    kinds = (*(step.get("pattern", {}).get("Regex", step["type"]) for step in steps), *whole_words)
    usual = all(step.get("individual_digits", True) and not step.get("add_prefix_space") for step in steps)
    # GGUF engines skip Qwen's NFC, which leaves nearly all text as it is.
    if kinds not in _PRE_TOKENIZERS or not usual or tokenizer["normalizer"] not in (None, {"type": "NFC"}):
        parts = [step["type"] for step in steps] + whole_words
        raise ValueError(f"its tokenizer ({', '.join(parts)}) is not supported")
    return _PRE_TOKENIZERS[kinds]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def _same(array: np.ndarray) -> np.ndarray:
    return array


@dataclass(frozen=True)
class TensorMapping:
    """The GGUF tensor `name`, the checkpoint's tensor that it is made from, and how that is changed."""

    name: str
    source: str
    within_rows: Transform = _same  # of floats, some rows at a time
    row_order: Transform = _same  # of the whole tensor, once it is quantised
    unquantised: bool = False  # although it is no vector
    half: int | None = None  # which half of each expert's rows it takes, if not all
    frame: int | None = None  # which frame it takes of a kernel for video
    rows: tuple[int, ...] = ()  # which of its rows it takes, if not all


def tensor_mappings(config: dict[str, Any], sources: Container[str]) -> Iterator[TensorMapping]:
    """The embedding comes first. An embedder's checkpoint may hold the trunk alone, without a prefix."""
    prefixes = ("model.language_model.", "model.text_model.", "")
    trunk = next((name for name in prefixes if f"{name}norm.weight" in sources), "model.")
    yield _weight("token_embd", f"{trunk}embed_tokens")
    for layer, recurrent in enumerate(recurrent_layers(config)):
        yield from _block(config, f"blk.{layer}", f"{trunk}layers.{layer}", recurrent)
    yield _norm(config, "output_norm", f"{trunk}norm")
    if not config.get("tie_word_embeddings"):
        yield _weight("output", "lm_head")
    if HEAD_PROJECTION in sources:
        block = f"blk.{config['num_hidden_layers']}"
        yield from _block(config, block, "mtp.layers.0", recurrent=False)
        yield _weight(f"{block}.nextn.eh_proj", "mtp.fc")
        for ours, theirs in _HEAD_NORMS.items():
            yield _norm(config, f"{block}.nextn.{ours}", f"mtp.{theirs}")


def _weight(
    name: str, source: str, within_rows: Transform = _same, row_order: Transform = _same
) -> TensorMapping:
    return TensorMapping(f"{name}.weight", f"{source}.weight", within_rows, row_order)


def _norm(config: dict[str, Any], name: str, source: str) -> TensorMapping:
    """A norm's multipliers. Qwen3.5 stores how far each is from 1."""
    return _weight(name, source, partial(np.add, 1) if architecture_of(config) == "qwen35" else _same)


def _block(config: dict[str, Any], block: str, layer: str, recurrent: bool) -> Iterator[TensorMapping]:
    yield _norm(config, f"{block}.attn_norm", f"{layer}.input_layernorm")
    if recurrent:
        yield from _deltanet(config, block, f"{layer}.linear_attn")
    else:
        yield from _attention(config, block, f"{layer}.self_attn")
    second_norm = "post_attention_norm" if architecture_of(config) == "qwen35" else "ffn_norm"
    yield _norm(config, f"{block}.{second_norm}", f"{layer}.post_attention_layernorm")
    if architecture_of(config) == "granitemoe":
        yield from _granite_experts(block, f"{layer}.block_sparse_moe")
    else:
        for part in ("gate", "up", "down"):
            yield _weight(f"{block}.ffn_{part}", f"{layer}.mlp.{part}_proj")


def _granite_experts(block: str, layer: str) -> Iterator[TensorMapping]:
    """The router keeps its precision, since a small error there chooses another expert."""
    yield replace(_weight(f"{block}.ffn_gate_inp", f"{layer}.router.layer"), unquantised=True)
    for half, part in enumerate(("gate", "up")):
        yield replace(_weight(f"{block}.ffn_{part}_exps", f"{layer}.input_linear"), half=half)
    yield _weight(f"{block}.ffn_down_exps", f"{layer}.output_linear")


def _attention(config: dict[str, Any], block: str, layer: str) -> Iterator[TensorMapping]:
    def pair_up(rows: np.ndarray) -> np.ndarray:
        """Reorders a head's rows: transformers rotates row i with i + half, and GGUF's llama neighbours."""
        return (
            rows.reshape(-1, 2, head_size_of(config) // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        )

    llama = architecture_of(config) in _LLAMAS
    for ours, theirs in _ATTENTION.items():
        order = pair_up if llama and ours in ("attn_q", "attn_k") else _same
        yield _weight(f"{block}.{ours}", f"{layer}.{theirs}", row_order=order)
    if not llama:
        for part in "qk":
            yield _norm(config, f"{block}.attn_{part}_norm", f"{layer}.{part}_norm")


def _deltanet(config: dict[str, Any], block: str, layer: str) -> Iterator[TensorMapping]:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def interleave(rows: np.ndarray) -> np.ndarray:
        """Reorders value heads: transformers groups them by key head; in GGUF, h has key head h mod count."""
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    def interleave_values(rows: np.ndarray) -> np.ndarray:
        queries_and_keys, values = np.split(rows, [2 * key_heads * config["linear_key_head_dim"]])
        return np.concatenate([queries_and_keys, interleave(values)])

    yield _weight(f"{block}.attn_qkv", f"{layer}.in_proj_qkv", row_order=interleave_values)
    for ours, theirs in {"attn_gate": "z", "ssm_beta": "b", "ssm_alpha": "a"}.items():
        yield _weight(f"{block}.{ours}", f"{layer}.in_proj_{theirs}", row_order=interleave)
    convolution = _weight(f"{block}.ssm_conv1d", f"{layer}.conv1d", row_order=interleave_values)
    yield replace(convolution, unquantised=True)
    yield TensorMapping(f"{block}.ssm_a", f"{layer}.A_log", lambda logs: -np.exp(logs), interleave)
    yield TensorMapping(f"{block}.ssm_dt.bias", f"{layer}.dt_bias", row_order=interleave)
    yield _weight(f"{block}.ssm_norm", f"{layer}.norm")
    yield _weight(f"{block}.ssm_out", f"{layer}.out_proj", lambda rows: interleave(rows.T).T)

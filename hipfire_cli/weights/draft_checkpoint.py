"""Drafters in safetensors, opened in place under GGUF's names.

Besides Gemma's assistant, four layouts exist: speculators', z-lab's, DeepSeek's and the original EAGLE's. A
few of the keys that are made here, such as `d2t_holds_offsets`, say what a GGUF file cannot.
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.gguf_header import Metadata
from hipfire_cli.weights.hf_checkpoint import CONFIG_FILE, head_size_of, read_json, weight_files
from hipfire_cli.weights.tensor import TYPES, Tensor

ARCHITECTURES = ("eagle3", "dflash")
ASSISTANT = "gemma4-assistant"  # which counts as an MTP sidecar
MASK_TOKEN_KEY = "tokenizer.ggml.mask_token_id"
MASK_EMBEDDING_FILE = "mask_embedding.pt"

Config = dict[str, Any]

_TYPES = {type_.name: type_ for type_ in TYPES.values()}
_IGNORED = re.compile(r"t2d|verifier_\w+\.weight|.*\.inv_freq")
_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "candidate_selector.hidden_projection": "selector_hidden",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "masked_embedding.centroids": "masked_embd_centroids",
    "masked_embedding.token_ordering": "masked_embd_ordering",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
_ASSISTANT_LAYER_NAMES = _LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale",
}
_TENSOR = re.compile(
    r"(model\.)?(?P<layer>midlayer\.|layers\.(?P<index>\d+)\.)?(?P<part>.*?)(?P<end>\.weight|\.bias)?",
    re.DOTALL,
)
# The optional keys of a config that are simply renamed.
_KEYS = {
    **{name: name for name in ("target_hidden_size", "vocab_size", "block_size", "final_logit_softcapping")},
    **{name: name for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")},
    **{name: name for name in ("conv_kernel_size", "conv_group_size", "selector_top_k")},
    "num_key_value_heads": "attention.head_count_kv",
    "num_target_layers": "target_block_count",
    "hidden_act": "hidden_activation",
    "attention_value_scale": "attention.value_scale",
    "output_multiplier": "logit_scale",
    "input_embedding_scale": "embedding_scale",
}
_SCALING_KEYS = {
    **{name: name for name in ("factor", "beta_fast", "beta_slow", "mscale_all_dim")},
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}


def is_drafter(file: GgufModel) -> bool:
    return file.architecture in ARCHITECTURES


def drafter_kind(file: GgufModel) -> str | None:
    """The kind of drafter in a file, as `--spec` names it."""
    if not is_drafter(file):
        return None
    return "dspark" if "markov_w1.weight" in file.tensors else file.architecture


def holds_drafter(folder: Path) -> bool:
    """Whether a checkpoint is a drafter, by its config alone."""
    try:
        return _architecture(read_json(folder / CONFIG_FILE)) is not None
    except ModelError:
        return False


def open_model(path: Path) -> GgufModel:
    """A GGUF file, or the drafter that a config.json describes."""
    return open_checkpoint(path.parent) if path.name == CONFIG_FILE else open_gguf(path)


def check_files(names: Collection[str], owner: object) -> None:
    if MASK_EMBEDDING_FILE in names:
        raise ModelError(f"{owner} has its own {MASK_EMBEDDING_FILE}, so it runs only once converted to GGUF")
    if not weight_files(names):
        raise ModelError(f"{owner} has a drafter's config, but no model.safetensors, or not all its shards")


def open_checkpoint(folder: Path) -> GgufModel:
    """Opens a drafter's checkpoint as a model, without reading a weight."""
    path = folder / CONFIG_FILE
    architecture, metadata = read_settings(path, path)
    names = [file.name for file in folder.iterdir()]
    check_files(names, folder)
    layer_names = _ASSISTANT_LAYER_NAMES if architecture == ASSISTANT else _LAYER_NAMES
    tensors = {
        tensor.name: tensor for name in weight_files(names) for tensor in _tensors(folder / name, layer_names)
    }
    return GgufModel(path, architecture, metadata, tensors, unquantized=True)


def read_settings(path: Path, owner: object) -> tuple[str, Metadata]:
    """The architecture and the metadata that a drafter's config stands for."""
    config = read_json(path)
    if not (architecture := _architecture(config)):
        raise ModelError(
            f"{owner} is not the config of an EAGLE-3, DFlash or DSpark drafter, or of an assistant"
        )
    try:
        for nested in ("transformer_layer_config", "dflash_config", "eagle_config", "text_config"):
            config |= config.get(nested) or {}
        keys = {f"{architecture}.{key}": value for key, value in _keys(config, architecture).items()}
    except KeyError as key:
        raise ModelError(f"{owner} lacks {key}") from key
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"cannot use {owner}: {error}") from error
    keys |= {"general.architecture": architecture, MASK_TOKEN_KEY: config.get("mask_token_id")}
    return architecture, Metadata(path, {key: value for key, value in keys.items() if value is not None})


def _architecture(config: Config) -> str | None:
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    if re.fullmatch("gemma4(_unified)?_assistant", str(config.get("model_type"))):
        return ASSISTANT
    if "dflash" in named or "dspark" in named:
        return "dflash"
    is_original_eagle = "draft_vocab_size" in config and config.get("num_hidden_layers") == 1
    return "eagle3" if "eagle3" in named or is_original_eagle else None


def _assistant_keys(config: Config) -> dict[str, Any]:
    """An assistant's metadata. RoPE and the window are the target's, since the keys are."""
    own = [
        layer["head_dim"] for layer in (config.get("per_layer_config") or {}).values() if "head_dim" in layer
    ]
    return {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "embedding_length_out": config["backbone_hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "hidden_activation": config.get("hidden_activation"),
        "attention.head_count": config["num_attention_heads"],
        "attention.key_length": own[0] if own else config["global_head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window_pattern": np.array(
            [kind == "sliding_attention" for kind in config["layer_types"]]
        ),
        "centroid_top_k": config.get("centroid_intermediate_top_k"),
    }


def _keys(config: Config, architecture: str) -> dict[str, Any]:
    if architecture == ASSISTANT:
        return _assistant_keys(config)
    if (markov := config.get("markov_head_type", "vanilla")) != "vanilla":
        raise ValueError(f"its markov_head_type is {markov!r:.40}, and only 'vanilla' is supported")
    is_deepseek_s = "Qwen3DSparkModel" in str(config.get("architectures"))
    return {
        "block_size": 16 if architecture == "dflash" else None,
        **{ours: config[theirs] for theirs, ours in _KEYS.items() if theirs in config},
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.key_length": head_size_of(config),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "target_layers": _taps(config),
        "sample_from_anchor": config.get("sample_from_anchor", is_deepseek_s),
        "d2t_holds_offsets": True,
        **_rope(config),
        **_masks(config),
    }


def _taps(config: Config) -> np.ndarray | None:
    """The tapped layers. speculators counts the block that a tap enters, and others the one it leaves."""
    if entered := config.get("eagle_aux_hidden_state_layer_ids") or config.get("aux_hidden_state_layer_ids"):
        return np.array(entered)
    return np.array(left) + 1 if (left := config.get("target_layer_ids")) else None


def _rope(config: Config) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = config | (given.get("sliding_attention") or given.get("full_attention") or given)
    kind, base = rope.get("rope_type", rope.get("type", "default")), rope.get("rope_theta", 10000.0)
    dimensions = int(head_size_of(config) * (rope.get("partial_rotary_factor") or 1))
    keys = {
        "rope.dimension_count": dimensions,
        "rope.freq_base": base,
        "rope.pairs_adjacent": not config.get("rope_is_neox_style", True),
    }
    if kind == "llama3":  # Slow rotations are slowed by the factor, fast ones stay, and the rest are blended.
        turns = (
            rope["original_max_position_embeddings"]
            / (2 * math.pi)
            * base ** -np.linspace(0, 1, min(dimensions, 1024) // 2, endpoint=False)
        )
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        return keys | {"rope.multipliers": kept + (1 - kept) / rope["factor"]}
    if kind != "default":
        if rope.get("mscale") not in (None, 1):
            raise ValueError("its RoPE has an mscale, which is not supported")
        keys |= {"rope.scaling.type": kind, "context_length": config.get("max_position_embeddings")}
        return keys | {f"rope.scaling.{ours}": rope.get(theirs) for theirs, ours in _SCALING_KEYS.items()}
    return keys


def _masks(config: Config) -> dict[str, Any]:
    everywhere = config.get("use_swa", False)
    window = config.get("swa_window_size") or config.get("sliding_window")
    kinds = (
        ["sliding_attention"] * min(config["num_hidden_layers"], 1024)
        if everywhere
        else config.get("layer_types")
    )
    if not (window and kinds and (everywhere or config.get("use_sliding_window", True))):
        window, kinds = None, []
    stated = next((config[key] for key in ("is_causal", "causal") if config.get(key) is not None), None)
    sees_ahead = config.get("sliding_window_non_causal", config.get("speculators_model_type") == "dflash2")
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": np.array([kind == "sliding_attention" for kind in kinds], bool),
        "attention.causal": stated,
        "attention.sliding_window_causal": not sees_ahead if stated is None else stated,
    }


def _tensors(path: Path, layer_names: dict[str, str]) -> Iterator[Tensor]:
    """The library checks the header, but does not tell the offsets."""
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(path, "numpy")
        mapped = np.memmap(path, mode="r").view(np.ndarray)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
    for name, entry in json.loads(mapped[8:start].tobytes()).items():
        if name == "__metadata__" or _IGNORED.fullmatch(name.removeprefix("model.")):
            continue
        shape, (begin, end) = tuple(entry["shape"]) or (1,), entry["data_offsets"]
        if entry["dtype"] not in ("F32", "F16", "BF16", "I64") or begin == end:
            raise ModelError(
                f"{path}: the tensor {name} is {entry['dtype']} {list(shape)}, which is not supported"
            )
        data = mapped[start + begin : start + end].reshape(*shape[:-1], -1)
        yield Tensor(_gguf_name(name, layer_names), _TYPES[entry["dtype"]], shape, path, start + begin, data)


def _gguf_name(name: str, layer_names: dict[str, str]) -> str:
    """An unknown one is kept, for the loader to refuse."""
    match = _TENSOR.fullmatch(name)
    assert match
    part, end = match["part"], match["end"] or ""
    if match["layer"]:
        return f"blk.{match['index'] or 0}.{layer_names.get(part, part)}{end}"
    return _NAMES.get(part, part) + end

"""Seeded EAGLE-3, DFlash and DSpark checkpoints for any model, written without PyTorch."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from hipfire_cli.weights.draft_checkpoint import open_checkpoint
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.requantize import as_q8_0, float_rows
from tests.support import gguf_edit

KINDS = "eagle3", "dflash", "dflash2", "dspark"
HEADS, KV_HEADS, HEAD_SIZE, FFN, RANK = 2, 1, 64, 96, 32


def write_drafter(folder, target, kind, *, layers=None, drafted=None, layer_config=None, seed=0, **settings):
    """In speculators' layout. `drafted` tokens make a draft vocabulary. Other keywords join the config.

    It has no embedding, and without `drafted` no output matrix: they are the target's.
    """
    model, random = open_gguf(target), np.random.default_rng(seed)
    vocabulary, width = model.tensors["token_embd.weight"].shape
    blocks = sum(name.endswith(("ffn_down.weight", "ffn_down_exps.weight")) for name in model.tensors)
    is_eagle, taps = kind == "eagle3", [blocks - 1, 0, 1]
    layers = layers or (1 if is_eagle else 2)
    config = {
        "speculators_model_type": kind,
        "architectures": [
            {"eagle3": "Eagle3", "dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[kind]
            + "DraftModel"
        ],
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": None, "architectures": []},
        },
        "draft_vocab_size": len(drafted) if drafted else vocabulary,
        "transformer_layer_config": {
            "model_type": "llama" if is_eagle else "qwen3",
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": FFN,
            "num_hidden_layers": layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
            **(layer_config or {}),
        },
    }
    if is_eagle:
        config["eagle_aux_hidden_state_layer_ids"] = taps
    else:
        config |= {"aux_hidden_state_layer_ids": taps, "block_size": 6, "mask_token_id": vocabulary - 1}
        config["sample_from_anchor"] = kind == "dspark"
    config |= {"dspark": {"markov_rank": RANK}, "dflash2": {"selector_rank": RANK, "selector_top_k": 12}}.get(
        kind, {}
    )
    config |= settings

    shapes = _shapes(config, kind, width, vocabulary)
    weights = {
        name: random.normal(*((1, 0.3) if "norm" in name else (0, shape[-1] ** -0.5)), shape).astype(
            np.float32
        )
        for name, shape in shapes.items()
    }
    for name in weights:
        if name.endswith(("codebook", "markov_w1.weight")):
            weights[name] *= 4
        elif name.endswith("base_kernel"):
            weights[name] = random.normal(0.5, 0.3, shapes[name]).astype(np.float32)
    if drafted:
        weights["lm_head.weight"] = output_matrix(target)[drafted]
        weights["d2t"] = np.array(drafted) - np.arange(len(drafted))
        weights["t2d"] = np.isin(np.arange(vocabulary), drafted)
    return save(folder, config, weights)


def _shapes(config, kind, width, vocabulary):
    layer_config, taps = config["transformer_layer_config"], 3
    shapes = {"fc.weight": (width, taps * width), "norm.weight": (width,)}
    for index in range(layer_config["num_hidden_layers"]):
        inputs = 2 * width if kind == "eagle3" and not index else width
        layer = {
            "input_layernorm.weight": (width,),
            "post_attention_layernorm.weight": (width,),
            "self_attn.q_proj.weight": (HEADS * HEAD_SIZE, inputs),
            "self_attn.k_proj.weight": (KV_HEADS * HEAD_SIZE, inputs),
            "self_attn.v_proj.weight": (KV_HEADS * HEAD_SIZE, inputs),
            "self_attn.o_proj.weight": (width, HEADS * HEAD_SIZE),
            "mlp.gate_proj.weight": (FFN, width),
            "mlp.up_proj.weight": (FFN, width),
            "mlp.down_proj.weight": (width, FFN),
        }
        if inputs > width:
            layer["hidden_norm.weight"] = (width,)
        if layer_config["model_type"] == "qwen3":
            layer |= {f"self_attn.{part}_norm.weight": (HEAD_SIZE,) for part in "qk"}
        for part in ("attention", "mlp") if kind == "dflash2" else ():
            layer[f"{part}_conv.base_kernel"] = (2, 2, width)
            layer[f"{part}_conv.kernel_projection.weight"] = (4 * width // 16, width)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    if kind != "eagle3":
        shapes["hidden_norm.weight"] = (width,)
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (taps * width,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (width,) for index in range(taps)}
    if kind == "dflash2":
        shapes |= {
            f"candidate_selector.{role}_codebook": (vocabulary, RANK) for role in ("predecessor", "successor")
        }
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, width)
    if kind == "dspark":
        shapes["markov_head.markov_w1.weight"] = (vocabulary, RANK)
        shapes["markov_head.markov_w2.weight"] = (config["draft_vocab_size"], RANK)
        shapes["confidence_head.proj.weight"] = (
            1,
            width + RANK * config.get("confidence_head_with_markov", True),
        )
        shapes["confidence_head.proj.bias"] = (1,)
    return shapes


def matrix_of(target, *names):
    tensor = next(filter(None, map(open_gguf(target).tensors.get, names)))
    return float_rows(tensor, np.arange(tensor.shape[0]))


def output_matrix(target):
    return matrix_of(target, "output.weight", "token_embd.weight")


def save(folder, config, weights):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write_gguf(path, folder):
    """As llama.cpp's converter does: whole token ids in d2t, and EAGLE-3's heads reordered."""
    opened, tensors = open_checkpoint(folder), {}
    ours = re.compile(r"d2t_holds_offsets|pairs_adjacent|sliding_window|sample_from_anchor")
    metadata = {key: opened.metadata.value(key) for key in opened.metadata.keys() if not ours.search(key)}  # noqa: SIM118
    for name, tensor in opened.tensors.items():
        if opened.architecture == "eagle3" and name.endswith(("attn_q.weight", "attn_k.weight")):
            paired = tensor.data.reshape(-1, 2, HEAD_SIZE // 2, tensor.data.shape[1]).swapaxes(1, 2)
            tensor = replace(tensor, data=paired.reshape(tensor.data.shape))
        if name == "d2t":
            tensor = replace(tensor, data=tensor.data.view(np.int64) + np.arange(tensor.shape[0]))
        is_matrix = len(tensor.shape) == 2 and not re.search("cessor|markov_w1|conf_proj", name)
        tensors[name] = as_q8_0(tensor, 1) if is_matrix else tensor
    return gguf_edit.write(path, metadata, tensors)

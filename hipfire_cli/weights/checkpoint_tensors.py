"""Which tensor of a transformers checkpoint becomes each GGUF tensor, and how it changes on the way."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hipfire_cli.weights.checkpoint import architecture_of, head_size_of, recurrent_layers

Change = Callable[[np.ndarray], np.ndarray]

HEAD_PROJECTION = "mtp.fc.weight"

_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_HEAD_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


def _same(array: np.ndarray) -> np.ndarray:
    return array


@dataclass(frozen=True)
class Recipe:
    name: str
    source: str
    within_rows: Change = _same  # of floats, some rows at a time
    row_order: Change = _same  # of the whole tensor, once it is quantised


def recipes(config: dict[str, Any], sources: Container[str]) -> Iterator[Recipe]:
    trunk = "model.language_model" if "model.language_model.norm.weight" in sources else "model"
    yield _weight("token_embd", f"{trunk}.embed_tokens")
    for layer, recurrent in enumerate(recurrent_layers(config)):
        yield from _block(config, f"blk.{layer}", f"{trunk}.layers.{layer}", recurrent)
    yield _norm(config, "output_norm", f"{trunk}.norm")
    if not config.get("tie_word_embeddings"):
        yield _weight("output", "lm_head")
    if HEAD_PROJECTION in sources:
        block = f"blk.{config['num_hidden_layers']}"
        yield from _block(config, block, "mtp.layers.0", recurrent=False)
        yield _weight(f"{block}.nextn.eh_proj", "mtp.fc")
        for ours, theirs in _HEAD_NORMS.items():
            yield _norm(config, f"{block}.nextn.{ours}", f"mtp.{theirs}")


def _weight(name: str, source: str, within_rows: Change = _same, row_order: Change = _same) -> Recipe:
    return Recipe(f"{name}.weight", f"{source}.weight", within_rows, row_order)


def _norm(config: dict[str, Any], name: str, source: str) -> Recipe:
    """Qwen3.5 stores how far each multiplier is from 1."""
    return _weight(name, source, partial(np.add, 1) if architecture_of(config) == "qwen35" else _same)


def _block(config: dict[str, Any], block: str, layer: str, recurrent: bool) -> Iterator[Recipe]:
    yield _norm(config, f"{block}.attn_norm", f"{layer}.input_layernorm")
    if recurrent:
        yield from _deltanet(config, block, f"{layer}.linear_attn")
    else:
        yield from _attention(config, block, f"{layer}.self_attn")
    second_norm = "post_attention_norm" if architecture_of(config) == "qwen35" else "ffn_norm"
    yield _norm(config, f"{block}.{second_norm}", f"{layer}.post_attention_layernorm")
    for part in ("gate", "up", "down"):
        yield _weight(f"{block}.ffn_{part}", f"{layer}.mlp.{part}_proj")


def _attention(config: dict[str, Any], block: str, layer: str) -> Iterator[Recipe]:
    def pair_up(rows: np.ndarray) -> np.ndarray:
        """transformers rotates row i of a head with row i + half; GGUF's llama rotates neighbours."""
        return (
            rows.reshape(-1, 2, head_size_of(config) // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        )

    llama = architecture_of(config) == "llama"
    for ours, theirs in _ATTENTION.items():
        order = pair_up if llama and ours in ("attn_q", "attn_k") else _same
        yield _weight(f"{block}.{ours}", f"{layer}.{theirs}", row_order=order)
    if not llama:
        for part in "qk":
            yield _norm(config, f"{block}.attn_{part}_norm", f"{layer}.{part}_norm")


def _deltanet(config: dict[str, Any], block: str, layer: str) -> Iterator[Recipe]:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def deal(rows: np.ndarray) -> np.ndarray:
        """transformers keeps a key head's value heads together; in GGUF, head h has key head h mod count."""
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    def deal_values(rows: np.ndarray) -> np.ndarray:
        queries_and_keys, values = np.split(rows, [2 * key_heads * config["linear_key_head_dim"]])
        return np.concatenate([queries_and_keys, deal(values)])

    yield _weight(f"{block}.attn_qkv", f"{layer}.in_proj_qkv", row_order=deal_values)
    for ours, theirs in {"attn_gate": "z", "ssm_beta": "b", "ssm_alpha": "a"}.items():
        yield _weight(f"{block}.{ours}", f"{layer}.in_proj_{theirs}", row_order=deal)
    yield _weight(f"{block}.ssm_conv1d", f"{layer}.conv1d", row_order=deal_values)
    yield Recipe(f"{block}.ssm_a", f"{layer}.A_log", lambda logs: -np.exp(logs), deal)
    yield Recipe(f"{block}.ssm_dt.bias", f"{layer}.dt_bias", row_order=deal)
    yield _weight(f"{block}.ssm_norm", f"{layer}.norm")
    yield _weight(f"{block}.ssm_out", f"{layer}.out_proj", lambda rows: deal(rows.T).T)

"""A BERT checkpoint in GGUF's terms: its config, its WordPiece vocabulary and its tensors."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hipfire_cli.weights.hf_checkpoint import CONTROL, NORMAL, UNUSED, TensorMapping, read_json
from hipfire_cli.weights.hf_pooling import ENCODER_FILE

_LAYER = {
    **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}
_SPECIAL = {"bos": "cls", "eos": "sep", "seperator": "sep", "unknown": "unk", "padding": "pad"}


def bert_metadata(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config.get("layer_norm_eps", 1e-12)),
        "attention.causal": False,
    }
    vocabulary = _vocabulary(folder, config["vocab_size"]) | {
        "token_type_count": config.get("type_vocab_size", 2)
    }
    return {f"bert.{key}": value for key, value in keys.items()} | {
        f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()
    }


def _vocabulary(folder: Path, size: int) -> dict[str, Any]:
    tokenizer, options = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    model, normalizer, added = tokenizer["model"], tokenizer["normalizer"] or {}, tokenizer["added_tokens"]
    is_usual = model.get("continuing_subword_prefix") == "##" and normalizer.get("type") == "BertNormalizer"
    if not (is_usual and normalizer["handle_chinese_chars"] and all(token["special"] for token in added)):
        raise ValueError("its tokenizer is not BERT's usual WordPiece")
    tokens, kinds = [f"[PAD{token}]" for token in range(size)], [UNUSED] * size
    for text, token in model["vocab"].items():
        tokens[token], kinds[token] = text[2:] if text.startswith("##") else f"\u2581{text}", NORMAL
    for token in added:
        tokens[token["id"]], kinds[token["id"]] = token["content"], CONTROL
    keys: dict[str, Any] = {"model": "bert", "pre": "default", "tokens": tokens, "token_type": kinds}
    for ours, theirs in _SPECIAL.items():
        special = options.get(f"{theirs}_token") or f"[{theirs.upper()}]"
        keys[f"{ours}_token_id"] = tokens.index(special if isinstance(special, str) else special["content"])
    lowercase, strips = options.get("do_lower_case", normalizer["lowercase"]), normalizer["strip_accents"]
    lowered_first = (folder / ENCODER_FILE).exists() and read_json(folder / ENCODER_FILE).get("do_lower_case")
    keys["normalizer.lowercase"] = bool(lowercase or lowered_first)
    return keys | {"normalizer.strip_accents": bool(lowercase if strips is None else strips)}


def bert_mappings(
    config: dict[str, Any], shapes: Mapping[str, tuple[int, ...]], *, ranks: bool
) -> Iterator[TensorMapping]:
    trunk = "bert." * ("bert.embeddings.word_embeddings.weight" in shapes)

    def with_bias(name: str, source: str, *, unquantised: bool = False) -> Iterator[TensorMapping]:
        for part, old in _OLD_NAMES.items():
            spelt = old if f"{source}.{old}" in shapes else part
            yield TensorMapping(f"{name}.{part}", f"{source}.{spelt}", unquantised=unquantised)

    for name, source in ("token_embd", "word"), ("position_embd", "position"), ("token_types", "token_type"):
        yield TensorMapping(
            f"{name}.weight", f"{trunk}embeddings.{source}_embeddings.weight", unquantised=source != "word"
        )
    yield from with_bias("token_embd_norm", f"{trunk}embeddings.LayerNorm")
    for layer in range(config["num_hidden_layers"]):
        for name, source in _LAYER.items():
            yield from with_bias(f"blk.{layer}.{name}", f"{trunk}encoder.layer.{layer}.{source}")
    if ranks:
        if (labels := shapes["classifier.weight"][0]) != 1:
            raise ValueError(f"it has {labels} labels, but a reranker has one")
        yield from with_bias("cls", f"{trunk}pooler.dense", unquantised=True)
        yield from with_bias("cls.output", "classifier", unquantised=True)

"""What makes a checkpoint an embedder or a reranker: sentence-transformers' files, or a head that scores."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from hipfire_cli.weights.hf_checkpoint import TensorMapping, read_json

POOLING_TYPES = ("none", "mean", "cls", "last", "rank")  # by GGUF's numbers
RERANK_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"
PROMPTS_FILE, ENCODER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING_FILES = (MODULES_FILE, POOLING_FILE, PROMPTS_FILE, ENCODER_FILE)

_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
# The prompt that Qwen3-Reranker was trained to answer.
_QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def _classifies(config: dict[str, Any]) -> bool:
    return "SequenceClassification" in str(config.get("architectures"))


def _ranks(config: dict[str, Any], name: str) -> bool:
    """Qwen3-Reranker's checkpoint is an ordinary language model's, so only its name tells."""
    return _classifies(config) or (config["model_type"] == "qwen3" and "qwen3-reranker" in name.lower())


def may_lack_pooling(config: dict[str, Any], name: str, files: Container[str]) -> bool:
    """Whether a copy seems to be an embedder's that transformers fetched, which leaves out these files."""
    is_embedder = config["model_type"] == "bert" or "embed" in name.lower()
    return is_embedder and not _ranks(config, name) and POOLING_FILE not in files


def read_pooling(folder: Path, config: dict[str, Any], name: str) -> str:
    """One of POOLING_TYPES. Raises ValueError for a step that would change the vectors, and is not run."""
    if _ranks(config, name):
        if config["model_type"] not in ("bert", "qwen3"):
            raise ValueError("of classifiers, only BERT's and Qwen3's rerankers are supported")
        return "rank"
    if (folder / MODULES_FILE).exists():
        for module in json.loads((folder / MODULES_FILE).read_bytes()):
            if (kind := str(module["type"]).rpartition(".")[2]) not in _PLAIN_MODULES:
                raise ValueError(f"its {kind} module is not supported")
    if not (folder / POOLING_FILE).exists():
        return "none"
    prompts = read_json(folder / PROMPTS_FILE) if (folder / PROMPTS_FILE).exists() else {}
    if (default := prompts.get("default_prompt_name")) and prompts["prompts"][default]:
        raise ValueError("its default prompt is not supported")
    declared = read_json(folder / POOLING_FILE)
    modes = declared.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, on in declared.items()
        if key.startswith("pooling_mode_") and on
    ]
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in _MODES:
        raise ValueError(f"its pooling ({mode}) is not supported")
    return _MODES[mode]


def decoder_additions(
    folder: Path, pooling: str, tokens: list[str], embedding: str, shapes: Container[str]
) -> tuple[dict[str, Any], list[TensorMapping]]:
    """A pooled decoder's further metadata, and the tensors in place of its output matrix."""
    if pooling == "rank":
        if "score.weight" in shapes:
            head = TensorMapping("cls.output.weight", "score.weight", unquantised=True)
        else:
            source = "lm_head.weight" if "lm_head.weight" in shapes else embedding
            rows = map(tokens.index, ("yes", "no"))
            head = TensorMapping("cls.output.weight", source, unquantised=True, rows=tuple(rows))
        labels = ["yes", "no"] if head.rows else ["yes"]
        return {RERANK_TEMPLATE_KEY: _QWEN_TEMPLATE, "qwen3.classifier.output_labels": labels}, [head]
    top = read_json(folder / "tokenizer.json").get("post_processor") or {}
    ends = [
        step["single"][-1].get("SpecialToken") for step in top.get("processors", [top]) if "single" in step
    ]
    end = next(filter(None, reversed(ends)), None)
    closing = {"tokenizer.ggml.eos_token_id": tokens.index(end["id"])} if end else {}
    adds = bool(closing or read_json(folder / "tokenizer_config.json").get("add_eos_token"))
    return closing | {"tokenizer.ggml.add_eos_token": adds}, []

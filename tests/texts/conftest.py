"""Small random embedders and rerankers, saved by transformers and converted as a download is."""

import json
import string
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers

from hipfire_cli.weights.convert import convert
from tests.support.transformers_models import VOCABULARY, build, libraries, randomised
from tests.weights.test_convert_llamas import WORDS, smollm3_tokenizer

LONGEST = 128
EMBEDDERS = ["bert mean", "bert cls", "qwen3 lasttoken", "llama mean"]
RERANKERS = ["bert reranker", "qwen3-reranker", "qwen3 classifier"]
TEXTS = [
    "a",
    "Ab, c\u00e9 12!",
    "the quick brown fox jumps over the lazy dog, twice or more",
    "b [SEP] <s> c",
]


class Checkpoint(NamedTuple):
    path: object
    model: object
    tokenizer: object


def _wordpiece():
    letters = string.ascii_lowercase + string.digits
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *letters,
        *(f"##{x}" for x in letters),
        *",[]",
        "the",
        "##ick",
    ]
    tokenizer = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(words)})._tokenizer
    return tokenizer, {"vocab_size": len(words), "max_position_embeddings": LONGEST}


def _bert(ranks):
    _, transformers = libraries()
    tokenizer, sizes = _wordpiece()
    sizes |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    kind = transformers.BertForSequenceClassification if ranks else transformers.BertModel
    model = randomised(kind(transformers.BertConfig(**sizes, num_labels=1)))
    for name, tensor in model.named_parameters():  # Large biases would make all texts alike.
        tensor *= 0.2 if name.endswith("bias") and "query" not in name else 1
    return model, tokenizer


def _decoder(name):
    _, transformers = libraries()
    model, tokenizer = build(name[:5], max_position_embeddings=512, num_labels=1), smollm3_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    assert tokenizer.get_vocab_size() < VOCABULARY
    if "classifier" in name:
        return randomised(transformers.Qwen3ForSequenceClassification(model.config)), tokenizer
    if "lasttoken" in name:
        closing = tokenizers.processors.TemplateProcessing("$A <s>", special_tokens=[("<s>", len(WORDS))])
        tokenizer.post_processor = closing
    return model if "reranker" in name else model.model, tokenizer


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("checkpoint")
        model, tokenizer = _bert("reranker" in name) if name.startswith("bert") else _decoder(name)
        model.save_pretrained(folder)
        tokenizer.save(str(folder / "tokenizer.json"))
        special = {} if name.startswith("bert") else {"eos_token": "<|im_end|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(special))
        if name in EMBEDDERS:
            (folder / "1_Pooling").mkdir()
            (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": name.split()[1]}))
        convert(folder, folder / "model.gguf", name)
        tokenizer.encode_special_tokens = True  # A user's text stays text.
        return Checkpoint(folder / "model.gguf", model, tokenizer)

    return make


def unit(vector):
    return vector / (np.linalg.norm(vector) or 1)

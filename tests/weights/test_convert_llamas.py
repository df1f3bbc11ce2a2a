"""Granite and SmolLM3 checkpoints that transformers saves convert to the files that match its logits."""

import json

import numpy as np
import pytest
import tokenizers

from hipfire_cli.text.bpe import spell
from hipfire_cli.text.pre_tokenizers import PRE_TOKENIZERS
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.convert import convert
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.tensor import Q8_0
from tests.families.test_against_transformers import model_of
from tests.support.transformers_models import write

WORDS = [*spell(bytes(range(256))), "12", "123", "1234", "ab", "abc"]  # no merge makes the last
MERGES = [("1", "2"), ("12", "3"), ("123", "4"), ("a", "b")]


def smollm3_tokenizer(*, ignore_merges=True, bos=False):
    ids = {word: token for token, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, MERGES, ignore_merges=ignore_merges))
    pattern, steps = (
        PRE_TOKENIZERS["llama-bpe"].patterns[0].replace(r"[\p{L}]", r"\p{L}"),
        tokenizers.pre_tokenizers,
    )
    tokenizer.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    tokenizer.add_special_tokens(["<s>"])
    template = tokenizers.processors.TemplateProcessing(
        "<s> " * bos + "$A", special_tokens=[("<s>", len(WORDS))]
    )
    tokenizer.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), template])
    return tokenizer


def converted(folder, name, tokenizer, left_out=()):
    model_of(name).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - left_out}))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    convert(folder, folder / "converted.gguf", "name")
    return open_gguf(folder / "converted.gguf")


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("granite", ()),
        ("granitemoe", ()),
        ("smollm3 with other layers", ()),
        ("smollm3", ("no_rope_layers", "no_rope_layer_interval", "rope_parameters", "tie_word_embeddings")),
    ],
)
def test_conversion_gives_the_same_tensors_and_keys(tmp_path, name, left_out):
    ours = converted(tmp_path, name, smollm3_tokenizer(), left_out)
    expected = open_gguf(write(model_of(name), tmp_path / "expected.gguf", Q8_0))
    assert ours.architecture == expected.architecture and ours.tensors.keys() == expected.tensors.keys()
    for each, tensor in expected.tensors.items():
        assert ours.tensors[each].type == tensor.type, each
        np.testing.assert_allclose(ours.tensors[each].floats(), tensor.floats(), atol=0.01, err_msg=each)
    keys, expected_keys = (file.metadata.scoped(file.architecture) for file in (ours, expected))
    for key in expected_keys.keys():  # noqa: SIM118
        assert np.array_equal(keys.value(key), expected_keys.value(key)), key


@pytest.mark.parametrize(("ignore_merges", "bos"), [(True, False), (False, False), (True, True)])
def test_the_converted_tokenizer_gives_the_same_ids(tmp_path, ignore_merges, bos):
    theirs, text = smollm3_tokenizer(ignore_merges=ignore_merges, bos=bos), "abc 1234"
    ours = Tokenizer.from_metadata(converted(tmp_path, "smollm3", theirs).metadata)
    assert ours.encode(text) == theirs.encode(text).ids

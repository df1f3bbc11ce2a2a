"""SentencePiece, Gemma's tokenizer and tekken, against the `tokenizers` package on small vocabularies."""

import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer as Reference
from tokenizers import models, normalizers

from hipfire_cli.text.formats import format_of_template
from hipfire_cli.text.pre_tokenizers import PRE_TOKENIZERS
from hipfire_cli.text.reply import ReplyStream
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.text.vocabulary import TokenKind, Vocabulary
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support import gguf_edit
from tests.support.gemma_text import MERGES, gemma_keys, tokens_of

CONTROLS = ["<unk>", "<s>", "</s>"]
TOKENS, KINDS = tokens_of(CONTROLS)
SCORED = Vocabulary(TOKENS, KINDS, [], "sentencepiece", 1, scores=[-float(at) for at in range(len(TOKENS))])
RANKED = Vocabulary(TOKENS, KINDS, MERGES, "gemma4", 1)


@pytest.mark.parametrize("vocabulary", [SCORED, RANKED], ids=["by score", "by rank"])
def test_characters_merge_and_fall_back_to_bytes(vocabulary):
    merges = [tuple(merge.split()) for merge in MERGES]
    reference = Reference(
        models.BPE({token: at for at, token in enumerate(TOKENS)}, merges, byte_fallback=True)
    )
    reference.normalizer, tokenizer, draw = (
        normalizers.Replace(" ", "▁"),
        Tokenizer(vocabulary),
        random.Random(0),
    )
    for length in 1, 9, 40, 900:
        text = "".join(draw.choices(["a", "b", " ", "ab", "é", "你", "\n", "\0"], k=length))
        ids = tokenizer.encode(text)
        assert ids == [1, *reference.encode(text).ids] and tokenizer.decode(ids[1:]) == text


def test_a_space_comes_before_a_text_and_after_a_control_token_but_not_within_a_reply():
    tokenizer = Tokenizer(replace(SCORED, space_prefix=True))
    assert tokenizer.decode(tokenizer.encode("ab</s>b")) == "<s> ab</s> b"
    assert tokenizer.decode(tokenizer.encode_within("ab")) == "ab"
    for prompt, answer in ("[/INST]", "a b"), ("[/INST] Well,", " a b"):
        form = format_of_template("[INST] {{ messages[0].content }} [/INST]")
        stream = ReplyStream(tokenizer, form.reasoning, spare_space=form.leads_with_space(prompt))
        pieces = [piece for token in tokenizer.encode("a b", add_bos=False) for piece in stream.push(token)]
        assert "".join(piece.text for piece in pieces) == answer


@pytest.mark.parametrize(
    "keys",
    [{}, {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}],
    ids=["llama.cpp", "ollama"],
)
def test_gemma_ends_on_its_own_tokens_and_not_on_html(tmp_path, keys):
    path = gguf_edit.write(tmp_path / "x.gguf", {"general.architecture": "gemma4"} | gemma_keys() | keys, {})
    tokenizer = Tokenizer.from_metadata(open_gguf(path).metadata)
    assert {tokenizer.decode([token]) for token in tokenizer.stop_ids} == {
        "<eos>",
        "<turn|>",
        "<|tool_response>",
    }
    assert tokenizer.decode(tokenizer.encode("a b")) == "<bos>a b"
    assert tokenizer.vocabulary.kinds[tokenizer.encode("\0")[1]] == TokenKind.BYTE


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", ["camel", "Case", " HTTPServer", "'s", " ", "4", "2", ";\n/", "Été"]),
        ("deepseek-coder", ["a", " (", " ", "4", "2", "+", "\n", "b", "  "]),
        ("deepseek-llm", ["a", " (", " ", "42", "+", "\n", "你好", "  "]),
    ],
)
def test_words(name, words):
    assert list(PRE_TOKENIZERS[name].words("".join(words))) == words

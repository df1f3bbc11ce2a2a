import json
import random
import unicodedata
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.text.bpe import merge_pairs, spell
from hipfire_cli.text.pre_tokenizers import PRE_TOKENIZERS
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.text.vocabulary import Vocabulary
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support import gguf_edit
from tests.support.accuracy import TINY

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
FRAGMENTS = st.sampled_from(
    [" ", "    ", "\n", "\r\n", "self", "return", "'S", "12", "e\u0301", "<think>", "_"]
)
TEXTS = st.lists(FRAGMENTS | st.text(st.characters(exclude_categories=["Cs", "Cn"]), max_size=3)).map("".join)


def library_tokenizer(vocabulary):
    split = {"Regex": PRE_TOKENIZERS[vocabulary.pre_tokenizer].patterns[0]}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = [{"type": "Split", "pattern": split, "behavior": "Isolated", "invert": False}, byte_level]
    ids = {token: index for index, token in enumerate(vocabulary.tokens)}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": vocabulary.merges},
    }
    built = tokenizers.Tokenizer.from_str(json.dumps(description))
    built.add_tokens(vocabulary.tokens[-5:])
    return built.compile() if hasattr(built, "compile") else built


def by_rank(ranks):
    return lambda left, right: ranks.get(f"{left} {right}")


def test_ids_equal_the_tokenizers_packages_and_decode_back(tokenizer):
    theirs = library_tokenizer(tokenizer.vocabulary)

    @QUICK
    @given(TEXTS)
    def check(text):
        assert tokenizer.encode(text) == theirs.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == unicodedata.normalize("NFC", text)

    check()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| e|\u0301| | 1234|!|\n"),
        ("smollm", "I|'|M| e|\u0301|  |1|2|3|4|!|\n"),
        ("llama-bpe", "I|'M| e|\u0301| | |123|4|!\n"),
        ("qwen2", "I|'M| e|\u0301| | |1|2|3|4|!\n"),
        ("qwen35", "I|'M| e\u0301| | |1|2|3|4|!\n"),
    ],
)
def test_words(name, words):
    assert list(PRE_TOKENIZERS[name].words(words.replace("|", ""))) == words.split("|")


def test_merging_goes_by_rank_then_from_the_left():
    assert merge_pairs(list("abc"), by_rank({"b c": 0, "a b": 1})) == ["a", "bc"]
    assert merge_pairs(list("aaaaa"), by_rank({"a a": 0, "aa a": 1})) == ["aa", "aaa"]


def test_one_long_word_is_not_quadratic(tokenizer):
    assert tokenizer.decode(tokenizer.encode(" " * 30_000)) == " " * 30_000


@pytest.mark.parametrize("letters", [" ", "-=", "ab", "selfrtun", "é你a"])
def test_a_long_word_gets_the_ids_of_merging_it_whole(tokenizer, letters):
    vocabulary, choose = tokenizer.vocabulary, random.Random(0)
    ranks = {merge: rank for rank, merge in enumerate(vocabulary.merges)}
    for _ in range(10):
        word = "".join(choose.choices(letters, k=choose.randrange(257, 2000)))
        spelt = [vocabulary.tokens[token] for token in tokenizer.encode(word)]
        assert spelt == merge_pairs(list(spell(word.encode())), by_rank(ranks))


@pytest.mark.parametrize("unit", ["\n", "a", "def ", "<think>", "\u0301\u0316"])
def test_encoding_gives_up_soon_after_the_limit(tokenizer, unit):
    assert 100 < len(tokenizer.encode(unit * 200_000, most=100)) < 1000


def test_merges_cannot_make_a_control_token():
    vocabulary = Vocabulary(["<", ">", "<>"], [1, 1, 3], ["< >"], "llama-bpe")
    for name in "llama-bpe", "qwen2":
        tokenizer = Tokenizer(replace(vocabulary, pre_tokenizer=name))
        assert tokenizer.encode_marked(tokenizer.mark("<>") + "<>") == [2, 0, 1]


def test_added_words_and_white_space_are_not_markup():
    tokenizer = Tokenizer(Vocabulary(["a", "word", "  "], [1, 4, 4], [], "qwen2"))
    assert tokenizer.encode_marked("a  word") == [0, 2, 1]


def test_both_end_tokens_stop(tokenizer):
    assert {tokenizer.token_bytes(token) for token in tokenizer.stop_ids} == {b"<|im_end|>", b"<|endoftext|>"}


def test_llama_adds_one_bos_and_prefers_whole_words():
    llama = Tokenizer(Vocabulary(["<s>", "a", "b", "ab"], [3, 1, 1, 1], [], "llama-bpe", bos_id=0))
    assert (llama.encode("ab"), llama.encode("<s>ab"), llama.encode("ba", add_bos=False)) == (
        [0, 3],
        [0, 3],
        [2, 1],
    )
    assert Tokenizer(replace(llama.vocabulary, pre_tokenizer="qwen2")).encode("ab") == [1, 2]
    assert Tokenizer(replace(llama.vocabulary, add_bos=False)).encode("ab") == [3]


def test_comparing_vocabularies(tokenizer, metadata):
    assert tokenizer.same_vocabulary(Tokenizer.from_metadata(metadata))
    reordered = replace(tokenizer.vocabulary, tokens=tokenizer.vocabulary.tokens[::-1])
    assert not tokenizer.same_vocabulary(Tokenizer(reordered))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "falcon", "pre-tokenizer 'falcon' is not supported"),
        ("model", "bert", "tokenizer 'bert' is not supported"),
        ("eos_token_id", 2048, "2048 is outside the vocabulary"),
        ("token_type", [1], "2048 tokens and 1 token types"),
        ("tokens", ["a"] * 2047 + ["b" * 2**19], "added tokens are over the limit"),
        ("tokens", None, "tokenizer.ggml.tokens is missing"),
    ],
)
def test_faulty_vocabularies(tmp_path, key, value, message):
    keys = gguf_edit.read(TINY)[0] | {f"tokenizer.ggml.{key}": value}
    path = gguf_edit.write(tmp_path / "x.gguf", {k: v for k, v in keys.items() if v is not None}, {})
    with pytest.raises(ModelError, match=rf"^[^\n]*x\.gguf: [^/\\]*{message}"):
        Tokenizer.from_metadata(open_gguf(path).metadata)


@pytest.mark.parametrize("text", ["ab", "c"])
def test_a_merge_or_a_letter_that_has_no_token(text):
    with pytest.raises(ModelError, match=f"no token for '{text}'"):
        Tokenizer(Vocabulary(["a", "b"], [1, 1], ["a b"], "qwen2")).encode(text)


def test_undecodable_arguments_are_refused(tokenizer):
    with pytest.raises(UsageError, match="not valid Unicode"):
        tokenizer.encode("caf\udce9")

"""Filling in the middle: `suffix` in a completion, and llama.cpp's `/infill`."""

import json

import pytest

from hipfire_cli.text.vocabulary import TokenKind
from tests.support import gguf_edit
from tests.support.scripted_model import scripted, write_phrase_model
from tests.support.servers import COMPLETIONS, serving

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
PHRASES = ["x = 1", "\n    ", "y = 2", "\n  ", "z = 3"]
GAP = {"input_prefix": "def f():", "input_suffix": "return <|fim_middle|>", "temperature": 0}


def _ids(path, tokens):
    return list(map(gguf_edit.read(path)[0]["tokenizer.ggml.tokens"].index, tokens))


def with_marks(folder, marks, keys=None):
    plain = write_phrase_model(folder / "plain.gguf", PHRASES, branches=[marks])
    plain = scripted(plain, folder / "said.gguf", _ids(plain, [*PHRASES, "<|im_end|>"]))
    metadata = gguf_edit.read(plain)[0]
    tokens, kinds = metadata["tokenizer.ggml.tokens"], list(map(int, metadata["tokenizer.ggml.token_type"]))
    for mark in marks:
        kinds[tokens.index(mark)] = int(TokenKind.CONTROL)
    changes = {f"tokenizer.ggml.{key}": tokens.index(mark) for key, mark in (keys or {}).items()}
    changes["tokenizer.ggml.token_type"] = kinds
    return gguf_edit.rewrite(plain, folder / "model.gguf", changes)


@pytest.fixture(scope="module")
def engine(open_engine, tmp_path_factory):
    return open_engine(with_marks(tmp_path_factory.mktemp("model"), MARKS))


@pytest.fixture(scope="module")
def served(engine):
    with serving(engine) as served:
        yield served


def last_prompt(served, engine):
    """Its marks, and the texts between them."""
    tokenizer, parts = engine.prompts.tokenizer, [""]
    for token in served.requests[-1].prompt.ids:
        if tokenizer.vocabulary.kinds[token] == TokenKind.CONTROL:
            parts += tokenizer.vocabulary.tokens[token], ""
        else:
            parts[-1] += tokenizer.decode([token])
    return [part for part in parts if part]


def test_both_routes_put_the_texts_between_the_model_s_tokens_and_keep_them_text(served, engine):
    expected = [MARKS[0], GAP["input_prefix"], MARKS[1], GAP["input_suffix"], MARKS[2]]
    asked = {"prompt": GAP["input_prefix"], "suffix": GAP["input_suffix"], "temperature": 0}
    assert served.ask(COMPLETIONS, asked)[1]["choices"][0]["text"] == "".join(PHRASES)
    assert last_prompt(served, engine) == expected
    reply = served.ask("/infill", GAP)[1]
    assert (reply["content"], reply["stop_type"]) == ("".join(PHRASES), "eos")
    assert last_prompt(served, engine) == expected


def test_other_files_come_first(served, engine):
    served.ask("/infill", GAP | {"input_extra": [{"filename": "a.py", "text": MARKS[0]}], "prompt": " #"})
    files = [MARKS[3], f"a.py\n{MARKS[0]}", MARKS[3], "current\n"]
    assert last_prompt(served, engine)[:6] == [*files, MARKS[0], "def f(): #"]


@pytest.mark.parametrize(
    ("more", "content"),
    [
        ({"n_indent": 4}, "x = 1\n    y = 2\n"),
        ({"n_predict": 2}, "x = 1\n    "),
        ({"n_predict": 0}, ""),
        ({"stop": ["y ="]}, "x = 1\n    "),
    ],
)
def test_an_editor_s_limits_hold_streamed_or_not(served, more, content):
    assert served.ask("/infill", GAP | more)[1]["content"] == content
    lines = served.send("/infill", GAP | more | {"stream": True}).getresponse().read().splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    assert "".join(event["content"] for event in events) == content and events[-1]["stop"]


def test_the_file_s_keys_name_the_tokens_whatever_their_spelling(open_engine, tmp_path):
    keys = {"fim_pre_token_id": "<a>", "fim_suf_token_id": "<b>", "fim_mid_token_id": "<c>"}
    with serving(engine := open_engine(with_marks(tmp_path, [*keys.values()], keys))) as served:
        served.ask("/infill", GAP)
        assert last_prompt(served, engine)[::2] == [*keys.values()]


def test_a_model_without_them_is_refused_with_the_reason(open_engine):
    with serving(open_engine()) as served:
        for route, body in ("/infill", GAP), (COMPLETIONS, {"prompt": "a", "suffix": "b"}):
            status, reply = served.ask(route, body)
            assert status == 400 and "no tokens for a prefix" in reply["error"]["message"]

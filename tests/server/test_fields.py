"""A field of a request is applied or refused, and a reply that has no answer says why."""

import pytest

from tests.support import gguf_edit
from tests.support.accuracy import TINY
from tests.support.engines import CLOSE
from tests.support.scripted_model import write_phrase_model
from tests.support.servers import CHAT, COMPLETIONS, serving, user

BODY = {"messages": user("a"), "max_tokens": 1}


@pytest.fixture(scope="module")
def served(open_engine):
    with serving(open_engine()) as server:
        yield server


def prompt_tokens(served, body, path=CHAT):
    return served.ask(path, body)[1]["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("add_generation_prompt", False),
        ("include_reasoning", False),
        ("reasoning_format", "none"),
        ("reasoning", {"exclude": True}),
        ("chat_template_kwargs", {"add_generation_prompt": False}),
        ("chat_template_kwargs", {"eos_token": "a"}),
        ("n_cmpl", 2),
        ("options", {"temperature": 0}),
    ],
)
def test_a_field_that_cannot_be_applied_is_refused(served, name, value):
    status, body = served.ask(CHAT, BODY | {name: value})
    assert (status, body["error"]["code"]) == (400, "unsupported_parameter")
    assert body["error"]["param"].startswith(name)


def test_a_budget_of_0_turns_thinking_off_and_one_of_minus_1_asks_for_nothing(served):
    thinking, direct = (prompt_tokens(served, BODY | {"think": think}) for think in (True, False))
    neutral = {"thinking_token_budget": -1, "add_generation_prompt": True}
    assert prompt_tokens(served, BODY | neutral) == thinking != direct
    for off in {"thinking_token_budget": 0}, {"thinking": {"type": "enabled", "budget_tokens": 0}}:
        assert prompt_tokens(served, BODY | off) == direct


@pytest.mark.parametrize("name", ["thinking_token_budget", "reasoning_budget_tokens", "reasoning_budget"])
def test_a_budget_ends_the_reasoning(served, name):
    ask = {"messages": user(CLOSE), "max_tokens": 12, "temperature": 0}
    free, cut = (served.ask(CHAT, ask | more)[1]["choices"][0]["message"] for more in ({}, {name: 2}))
    assert cut["content"] and not free["content"]
    assert free["reasoning_content"].startswith(cut["reasoning_content"])


def test_a_last_message_of_the_assistant_s_is_continued_on_request(served):
    messages = [*user(CLOSE), {"role": "assistant", "content": "def close"}]
    ask = {"messages": messages, "max_tokens": 3, "temperature": 0, "continue_final_message": True}
    reply = served.ask(CHAT, ask | {"add_generation_prompt": False})[1]["choices"][0]["message"]
    assert reply["content"].startswith("(self") and served.requests[-1].prompt.text.endswith("\n\ndef close")
    assert served.ask(CHAT, ask | {"messages": user("a")})[1]["error"]["param"] == "continue_final_message"


def test_add_special_tokens_and_a_template_for_tools_are_applied(open_engine, tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template.tool_use": "{{ tools | length }}"}
    with serving(open_engine(gguf_edit.rewrite(TINY, tmp_path / "model.gguf", keys))) as served:
        raw = {"prompt": "def", "max_tokens": 1}
        assert prompt_tokens(served, raw, COMPLETIONS) == 2
        assert prompt_tokens(served, raw | {"add_special_tokens": False}, COMPLETIONS) == 1
        assert prompt_tokens(served, BODY | {"tools": [{"function": {"name": "f"}}]}) == 2


def test_a_turn_that_ends_inside_the_reasoning_has_a_note(open_engine, tmp_path):
    with serving(open_engine(write_phrase_model(tmp_path / "model.gguf", ["<think>", "Hm."]))) as served:
        request = {"model": "", "messages": user("a"), "temperature": 0}
        *_, last = served.client().chat.completions.create(**request, stream=True)
        assert "stopped while thinking" in served.ask(CHAT, request)[1]["note"] == last.note


@pytest.mark.parametrize("phrase", ["<tool_call>oops</tool_call>", "\n" * 30], ids=["calls", "line breaks"])
def test_a_long_run_of_malformed_calls_or_line_breaks_comes_back_as_text(open_engine, tmp_path, phrase):
    with serving(open_engine(write_phrase_model(tmp_path / "model.gguf", [phrase]), context=2048)) as served:
        request = {"tools": [{"function": {"name": "f"}}], "temperature": 0, "ignore_eos": True}
        answer = served.ask(CHAT, BODY | request | {"max_tokens": 1000})[1]
        assert answer["choices"][0]["message"]["content"] == f"{phrase}<|im_end|>" * 500

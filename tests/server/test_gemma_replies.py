"""Gemma's thinking channel and its tool calls, through the server."""

import json

import jsonschema
import pytest

from tests.server.test_tools import STRICT, calls_of
from tests.support import gguf_edit
from tests.support.gemma_text import CONTROLS, VISIBLE, gemma_keys
from tests.support.random_models import write_llama
from tests.support.scripted_model import scripted
from tests.support.servers import serving, user

ASK = {"model": "", "messages": user("Go."), "temperature": 0, "max_tokens": 200}
THINK = {"extra_body": {"think": True}}
PHRASES = [
    "<|channel>",
    "thought\nHm.\n",
    "<channel|>",
    "<|tool_call>",
    'call:note{n:[1,2],text:<|"|>a "',
    'b"}<|"|>}',
]
PHRASES += ["<tool_call|>", "<|tool_response>"]
NOTE = {"name": "note", "parameters": {"properties": {"text": {"type": "string"}, "n": {"type": "array"}}}}
CLOSED = {"properties": {"text": {"type": "string"}}, "additionalProperties": False}


@pytest.fixture(scope="module")
def served(open_engine, tmp_path_factory):
    folder, keys = (
        tmp_path_factory.mktemp("gemma"),
        gemma_keys([each for each in PHRASES if each not in CONTROLS + VISIBLE]),
    )
    blank = gguf_edit.rewrite(write_llama(folder / "blank", layers=1), folder / "worded", keys)
    model = scripted(blank, folder / "model.gguf", list(map(keys["tokenizer.ggml.tokens"].index, PHRASES)))
    with serving(open_engine(model)) as served:
        yield served


def test_a_thought_and_a_call(served):
    chat, ask = (
        served.client().chat.completions,
        ASK | THINK | {"tools": [{"type": "function", "function": NOTE}]},
    )
    with chat.stream(**ask) as stream:
        for choice in stream.get_final_completion().choices[0], chat.create(**ask).choices[0]:
            assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm.", "tool_calls")
            assert (
                calls_of(choice) == [("note", {"n": [1, 2], "text": 'a "b"}'})] and not choice.message.content
            )


def test_a_constraint_starts_after_the_thought_or_at_once(served):
    chat = served.client().chat.completions
    for think, reasoning in (True, "Hm."), (False, None):
        message = chat.create(**ASK, extra_body={"think": think, "regex": "a b"}).choices[0].message
        assert (getattr(message, "reasoning_content", None), message.content) == (reasoning, "a b")


def test_required_calls_fit_their_schemas(served):
    ask = ASK | {"tools": STRICT, "tool_choice": "required", "temperature": 2, "parallel_tool_calls": False}
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in STRICT}
    replies = served.client().chat.completions.create(
        **ask, seed=0, n=16, extra_body={"top_k": 64, "top_p": 1}
    )
    called = [call for reply in replies.choices for call in calls_of(reply)]
    for name, arguments in called:
        jsonschema.validate(arguments, schemas[name])
    assert len(called) == 16 and len({json.dumps(call) for call in called}) > 3


def test_a_strict_tool_s_text_is_free(served):
    tools = [
        {
            "type": "function",
            "function": NOTE | {"strict": True, "parameters": CLOSED},
        }
    ]
    bias = {VISIBLE.index('<|"|>') + len(CONTROLS): 5, gemma_keys()["tokenizer.ggml.tokens"].index("}"): -5}
    reply = served.client().chat.completions.create(
        **ASK | {"temperature": 2}, tools=tools, tool_choice=tools[0], seed=1, n=8, logit_bias=bias
    )
    assert any(
        isinstance(arguments.get("text"), str)
        for choice in reply.choices
        for _, arguments in calls_of(choice)
    )

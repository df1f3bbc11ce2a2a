"""Tool-call conversations through the official client, with models that are scripted to call."""

import json
from contextlib import contextmanager

import pytest

from tests.support.scripted_model import write_phrase_model
from tests.support.servers import CHAT, serving, user

# As particular as Qwen's: mappings for arguments, one system message, and three levels of effort.
XML_TEMPLATE = (
    "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}"
    "{{ raise_exception('Unknown effort.') }}{% endif %}"
    "[{{ reasoning_effort }}{{ mood }}]{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System comes first.') }}{% endif %}"
    "({{ m.role }} {{ m.reasoning_content }}:{{ m.content }}{% for call in m.tool_calls %}"
    "<function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
    "{{ key }}={{ value }};{% endfor %}{% endfor %}){% endfor %}<think>"
)
PROPERTIES = {"path": {"type": "string"}, "lines": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": "read", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "pwd", "strict": True}},
]
READ = [
    "<parameter=path>\n12",
    "3\n</parameter>\n<parameter=lines>\n",
    "40\n</parameter>\n</function>\n</tool_c",
]
XML = ["Hm.", "</think>", "Reading.\n\n<tool", "_call>\n<function=read>\n", *READ]
XML += ["all>\n<tool_call>\n<function=pwd>\n</function>\n</tool_call>"]
JSON = [
    'Reading.\n<tool_call>\n{"name": "read", "argu',
    'ments": {"path": "123", "lines": 40}}\n</tool_call>',
]
JSON += ['\n<tool_call>{"name": "pwd"}</tool_call>']
CALLS = [("read", {"path": "123", "lines": 40}), ("pwd", {})]
REQUEST = {"model": "", "messages": user("Go."), "tools": TOOLS, "temperature": 0}


@pytest.fixture
def scripted(open_engine, tmp_path):
    @contextmanager
    def serve(phrases, template=XML_TEMPLATE):
        with serving(open_engine(write_phrase_model(tmp_path / "model.gguf", phrases, template))) as served:
            served.prompts, real = [], served.worker.queued
            served.worker.queued = lambda request, emit: (
                served.prompts.append(request.text) or real(request, emit)
            )
            yield served, served.client().chat.completions

    return serve


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


@pytest.mark.parametrize(
    ("phrases", "template", "history"),
    [
        (
            XML,
            XML_TEMPLATE,
            "(assistant Hm.:Reading.<function=read>path=123;lines=40;<function=pwd>)(tool :ok)",
        ),
        (JSON, None, '{"name": "pwd", "arguments": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_res'),
    ],
    ids=["XML", "JSON, and a template without tools"],
)
def test_a_conversation_with_calls_plain_and_streamed(scripted, phrases, template, history):
    with scripted(phrases, template) as (served, chat):
        whole = chat.create(**REQUEST).choices[0]
        with chat.stream(**REQUEST) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in whole, streamed:
            assert (choice.message.content, choice.finish_reason) == ("Reading.", "tool_calls")
            assert calls_of(choice) == CALLS
        ids = [call.id for choice in (whole, streamed) for call in choice.message.tool_calls]
        assert len(set(ids)) == 4 and json.dumps(TOOLS[0]) in served.prompts[0]

        results = [{"role": "tool", "tool_call_id": id_, "content": "ok"} for id_ in ids[:2]]
        second = chat.create(**REQUEST | {"messages": [*user("Go."), whole.message, *results]})
        assert history in served.prompts[-1] and second.usage.prompt_tokens_details.cached_tokens > 100


def test_one_call_at_most_and_none_at_all(scripted):
    with scripted(XML) as (served, chat):
        single = chat.create(**REQUEST, parallel_tool_calls=False).choices[0]
        assert (calls_of(single), single.finish_reason) == (CALLS[:1], "tool_calls")
        none = chat.create(**REQUEST, tool_choice="none").choices[0]
        assert (none.message.content, none.message.tool_calls) == ("".join(XML[2:]), None)
        assert "pwd" not in served.prompts[-1]


@pytest.mark.parametrize(
    ("choice", "phrases", "template", "opening"),
    [
        ("required", ["<function=read>\n", *READ, "all>"], XML_TEMPLATE, "</think>\n\n<tool_call>\n"),
        (TOOLS[0], [*READ, "all>", " And more."], XML_TEMPLATE, "</think>\n\n<tool_call>\n<function=read>\n"),
        (TOOLS[0], [' {"path": "123", "lines": 40}}'], None, '<tool_call>\n{"name": "read", "arguments":'),
    ],
)
def test_a_required_call_is_begun_for_the_model(scripted, choice, phrases, template, opening):
    with scripted(phrases, template) as (served, chat):
        reply = chat.create(**REQUEST, tool_choice=choice).choices[0]
    assert served.prompts[0].endswith(opening)
    assert (calls_of(reply), reply.message.content) == (CALLS[:1], None)


def test_a_call_that_is_cut_short_is_content(scripted):
    with scripted(XML) as (_, chat):
        cut = chat.create(**REQUEST, max_tokens=5).choices[0]
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == (
        "".join(XML[2:5]),
        None,
        "length",
    )


def test_what_the_template_refuses_is_put_in_its_nearest_form(scripted):
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": '{"pa'}}]}
    messages = [*user("a"), broken, {"role": "developer", "content": "b"}]
    with scripted(XML) as (served, chat):
        extra = {"chat_template_kwargs": {"mood": "!", "messages": []}}
        chat.create(model="", messages=messages, reasoning_effort="high", extra_body=extra)
        assert served.prompts == [
            '[xhigh!](user :a)(assistant :<function=read>arguments={"pa;)(user :b)<think>'
        ]
        status, body = served.ask(CHAT, {"messages": user("a"), "reasoning_effort": "vast"})
        assert status == 400 and "Unknown effort" in body["error"]["message"]
        for bad, param in [
            ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
            ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
            ({"tool_choice": {"type": "function", "function": {"name": "write"}}}, "tool_choice"),
        ]:
            assert served.ask(CHAT, REQUEST | bad)[1]["error"]["param"] == param

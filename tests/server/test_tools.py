"""Tool-call conversations through the official client, with models that are scripted to call."""

import json
from contextlib import contextmanager

import jsonschema
import pytest

from tests.support import gguf_edit
from tests.support.accuracy import TINY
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
    {"type": "function", "function": {"name": "pwd"}},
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
PWD = "<tool_call>\n<function=pwd>\n</function>\n</tool_call>"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
BARE_TEMPLATE = '{{ tools | length }} Write "name" and "parameters". {{ messages[0].content }}'
MOVE = {
    "to": {"type": "string", "enum": ["nord", "sør"]},
    "steps": {"type": "integer", "minimum": 1, "maximum": 9},
    "bag": {"type": "array", "items": {"type": "string", "pattern": "^[a-c]{2}$"}, "maxItems": 2},
}
STRICT = [
    {"type": "function", "function": {"name": name, "strict": True, "parameters": parameters}}
    for name, properties in {"move": MOVE, "wait": {}}.items()
    for parameters in [
        {"properties": properties, "required": [*properties][:2], "additionalProperties": False}
    ]
]
REQUEST = {"model": "", "messages": user("Go."), "tools": TOOLS, "temperature": 0}


@pytest.fixture
def scripted(open_engine, tmp_path):
    @contextmanager
    def serve(phrases, template=XML_TEMPLATE):
        with serving(open_engine(write_phrase_model(tmp_path / "model.gguf", phrases, template))) as served:
            yield served, served.client().chat.completions

    return serve


def calls_of(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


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
        assert len(set(ids)) == 4 and json.dumps(TOOLS[0]) in served.requests[0].prompt.text

        results = [{"role": "tool", "tool_call_id": id_, "content": "ok"} for id_ in ids[:2]]
        second = chat.create(**REQUEST | {"messages": [*user("Go."), whole.message, *results]})
        assert (
            history in served.requests[-1].prompt.text
            and second.usage.prompt_tokens_details.cached_tokens > 100
        )


def test_one_call_at_most_and_none_at_all(scripted):
    with scripted(XML) as (served, chat):
        single = chat.create(**REQUEST, parallel_tool_calls=False).choices[0]
        assert (calls_of(single), single.finish_reason) == (CALLS[:1], "tool_calls")
        none = chat.create(**REQUEST, tool_choice="none").choices[0]
        assert (none.message.content, none.message.tool_calls) == ("".join(XML[2:]), None)
        assert "pwd" not in served.requests[-1].prompt.text


@pytest.mark.parametrize("template", [XML_TEMPLATE, None, BARE_TEMPLATE], ids=["XML", "JSON", "bare"])
@pytest.mark.parametrize("choice", ["required", STRICT[0]], ids=["required", "named"])
def test_a_model_that_knows_no_tools_is_held_to_their_schemas(open_engine, tmp_path, template, choice):
    model = gguf_edit.rewrite(TINY, tmp_path / "model.gguf", {"tokenizer.chat_template": template or CHATML})
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in STRICT}
    with serving(open_engine(model)) as served:
        ask = REQUEST | {"tools": STRICT, "tool_choice": choice, "temperature": 1.5, "max_tokens": 150}
        replies = served.client().chat.completions.create(**ask, seed=0, n=8, parallel_tool_calls=False)
    called = [call for reply in replies.choices for call in calls_of(reply)]
    for name, arguments in called:
        jsonschema.validate(arguments, schemas[name])
    assert len(called) == 8 and not any(reply.message.content for reply in replies.choices)
    assert choice == "required" or {name for name, _ in called} == {"move"}


def test_a_strict_tool_leaves_the_model_free_to_talk_and_to_call(scripted):
    with scripted(["Hm.", "</think>", "Reading.\n", "<tool_call>", "\n<function=read>\n", *READ, "all>"]) as (
        _,
        chat,
    ):
        strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
        reply = chat.create(**REQUEST | {"tools": strict}).choices[0]
    assert (reply.message.content, calls_of(reply)) == ("Reading.", CALLS[:1])


def test_a_strict_tool_that_cannot_be_enforced_is_refused_and_a_lax_one_is_not(scripted):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    with scripted(XML) as (served, _):
        ask = REQUEST | {"tool_choice": "required", "max_tokens": 2}
        assert served.ask(CHAT, ask | {"tools": [{"function": function}]})[0] == 200
        status, body = served.ask(CHAT, ask | {"tools": [{"function": function | {"strict": True}}]})
    assert (status, body["error"]["param"]) == (400, "tools") and "uniqueItems" in body["error"]["message"]


@pytest.mark.parametrize(
    ("phrases", "reasoning", "content", "calls"),
    [
        (["Hm.\n", PWD], "Hm.", None, [("pwd", {})]),
        (["Hm.\n", PWD, "</think>", "No."], f"Hm.\n{PWD}", "No.", []),
    ],
    ids=["ends the turn", "is quoted"],
)
def test_a_call_in_the_reasoning_counts_only_if_it_ends_the_turn(
    scripted, phrases, reasoning, content, calls
):
    with scripted(phrases) as (_, chat), chat.stream(**REQUEST) as stream:
        for choice in stream.get_final_completion().choices[0], chat.create(**REQUEST).choices[0]:
            said = choice.message
            assert (said.reasoning_content, said.content or None, calls_of(choice)) == (
                reasoning,
                content,
                calls,
            )


def test_the_one_call_may_spell_its_closing_tag(scripted):
    phrases = [
        "</think>",
        "<tool_call>\n<function=read>\n<parameter=path>\nx ",
        "</tool_call>",
        " y\n</parameter>\n</function>",
    ]
    with scripted(phrases) as (_, chat):
        reply = chat.create(**REQUEST, parallel_tool_calls=False).choices[0]
    assert calls_of(reply) == [("read", {"path": "x </tool_call> y"})]


def test_templates_that_want_a_user_s_turn_or_short_ids_get_them(scripted):
    template = (
        "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No query.') }}"
        "{% endif %}{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') | list "
        "+ [m.tool_call_id] if id %}{% if id | length != 9 %}{{ raise_exception('Bad id.') }}{% endif %}"
        "{{ id }} {% endfor %}{% endfor %}{{ tools | length }}"
    )
    call = {"id": "call_0123456789abcdef", "function": {"name": "pwd", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "/"},
    ]
    with scripted(XML, template) as (served, _):
        assert served.ask(CHAT, REQUEST | {"messages": messages})[0] == 200
    called, answered, _ = served.requests[0].prompt.text.split()
    assert called == answered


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
        assert [request.prompt.text for request in served.requests] == [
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

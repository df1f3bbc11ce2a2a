"""Tool calls in an answer: both forms, the types of values, and what is not a call."""

import itertools

import pytest

from hipfire_cli.text import tool_calls
from hipfire_cli.text.tool_calls import ToolCall, ToolCallParser, typed

SCHEMAS = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "number"}}}}


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def parameter(name, value):
    return f"<parameter={name}>\n{value}\n</parameter>\n"


def read(text):
    """Also checks that it is the same however the text is cut."""
    outcomes = []
    for step in (len(text), 1, 2, 5, 13):
        stream = ToolCallParser(SCHEMAS)
        parts = [part for at in range(0, len(text), step) for part in stream.push(text[at : at + step])]
        groups = itertools.groupby(parts + stream.finish(), type)
        outcomes.append([x for kind, run in groups for x in (["".join(run)] if kind is str else run)])
    assert all(outcome == outcomes[0] for outcome in outcomes)
    return outcomes[0]


def test_text_and_calls_keep_their_order():
    json_call = '<tool_call>{"name": "g", "arguments": {"x": [1]}}</tool_call>'
    text = f"One.\n\n{xml(parameter('a', 1) + parameter('b', 2))}\n{json_call}\n\nTwo. \n"
    assert read(text) == ["One.", ToolCall("f", {"a": "1", "b": 2}), ToolCall("g", {"x": [1]}), "Two. \n"]
    assert read(xml("") + "\n") == [ToolCall("f", {})]


@pytest.mark.parametrize(
    "value", ["", "  if a < b:\n\tpass\n", "</tool_call>", "</parameter> x", "</function>"]
)
def test_a_value_keeps_its_white_space_and_may_spell_tags(value):
    assert read(xml(parameter("a", value))) == [ToolCall("f", {"a": value})]


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"a": "</tool_call>\\n"}}</tool_call>',
        '{"name": "f", "arguments": {"a": "</tool_call>\n"}}',
        '[{"name": "f", "parameters": {"a": "</tool_call>\\n"}}]</tool_call>',
        '{"name": "f", "arguments": "{\\"a\\": \\"</tool_call>\\\\n\\"}"}</tool_call>',
    ],
)
def test_variants_of_the_json_form(body):
    assert read(f"<tool_call>{body}") == [ToolCall("f", {"a": "</tool_call>\n"})]


@pytest.mark.parametrize(
    "text",
    [
        "a < b, <tool and <tool_call",
        "Use the <tool_call> tag.\n",
        "a\n<tool_call></tool_call>\n",
        "<tool_call>\n<function=f>\n<parameter=a>\ncut",
        xml("stray"),
        xml(parameter("a", 1) * 2),
        xml("<parameter=a>\n1\n" + parameter("b", 2)),
        '<tool_call>{"name": 1}</tool_call>',
        '<tool_call>{"name": "f", "a": 1}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"b": NaN}}</tool_call>',
        "<tool_call>" + "[" * 2000,
    ],
    ids=lambda text: text[:60],
)
def test_whatever_is_not_a_call_stays_text_to_the_last_character(text):
    assert read(text) == [text]


def test_a_sound_call_after_a_malformed_one_is_found():
    assert read(f"<tool_call>oops</tool_call>\n{xml('')}") == [
        "<tool_call>oops</tool_call>",
        ToolCall("f", {}),
    ]


@pytest.mark.parametrize(
    "unit", ["<tool_call>oops</tool_call>", xml("<parameter=a>\n1\n"), "<tool_call>", "</tool_call>", "\n"]
)
def test_the_text_that_is_read_grows_in_step_with_the_answer(monkeypatch, unit):
    seen = []
    for name in "_parse", "unfinished_at":
        real = getattr(tool_calls, name)
        monkeypatch.setattr(tool_calls, name, lambda a, b, real=real: seen.append(len(a)) or real(a, b))
    text, stream = unit * 3000, ToolCallParser(SCHEMAS)
    parts = [part for at in range(0, len(text), 3) for part in stream.push(text[at : at + 3])]
    assert "".join(parts + stream.finish()) == text
    assert sum(seen) < 100 * len(text)


def test_a_value_may_spell_many_tags_and_a_call_may_follow_many_malformed_ones():
    value = "<tool_call>a</tool_call>" * 32
    assert read(xml(parameter("a", value))) == [ToolCall("f", {"a": value})]
    malformed = "<tool_call>oops</tool_call>" * 500
    assert read(malformed + xml("")) == [malformed, ToolCall("f", {})]


def test_text_is_given_as_soon_as_it_is_certain():
    stream = ToolCallParser(SCHEMAS)
    assert [stream.push(text) for text in ("a <to", "p> ", xml(""))] == [
        ["a"],
        [" <top>"],
        [ToolCall("f", {})],
    ]


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("true", {"type": "string"}, "true"),
        ('"a"', {"type": "string"}, '"a"'),
        ("True", {"type": "boolean"}, True),
        ("3.0", {"type": "integer"}, 3),
        ("3.5", {"type": "integer"}, "3.5"),
        ("true", {"type": "integer"}, "true"),
        ("1e999", {"type": "number"}, "1e999"),
        ("None", {"type": ["string", "null"]}, None),
        ("7", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "7"),
        ("7", {"enum": ["7"]}, "7"),
        ('[{"a": 1}]', {"type": "array"}, [{"a": 1}]),
        ("[1", {"type": "array"}, "[1"),
        ("7", {"$ref": "#/$defs/name"}, "7"),
        ("7", {"$ref": "#/$defs/loop"}, 7),
        ("7", None, 7),
    ],
)
def test_values_are_typed_by_the_schema(text, schema, value):
    root = {"$defs": {"name": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    assert repr(typed(text, schema, root)) == repr(value)

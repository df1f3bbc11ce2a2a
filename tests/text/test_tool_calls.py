"""Tool calls in an answer: both forms, the types of values, and what is not a call."""

import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.request.reply_builder import HeldReasoning
from hipfire_cli.text.call_parser import Abandoned, Arguments, CallParser, CallStart, ToolCall, ToolUse
from hipfire_cli.text.formats import DEFAULT, Gemma
from hipfire_cli.text.schemas import Parameters
from hipfire_cli.text.tool_values import typed

USE = ToolUse(
    {
        "f": Parameters(
            {"properties": {"a": {"type": "string"}, "b": {"type": "number"}, "c": {"type": "array"}}}
        ),
        "note": Parameters({"properties": {"text": {"type": "string"}}}),
    }
)
CALL, MILK = (
    "<function=note>\n<parameter=text>\nmilk\n</parameter>\n</function>",
    ToolCall("note", {"text": "milk"}),
)


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def parameter(name, value):
    return f"<parameter={name}>\n{value}\n</parameter>\n"


def whole(pieces, use, cut_short, form=DEFAULT):
    """As an unstreamed reply has it. Each call's streamed arguments must be its JSON."""
    parser, found, streamed = form.parser(use), [], None
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.finish(
        cut_short=cut_short
    ):
        if isinstance(part, CallStart):
            streamed = ""
        elif isinstance(part, Arguments):
            streamed += part.text
        else:
            assert not isinstance(part, ToolCall) or streamed == json.dumps(
                part.arguments, ensure_ascii=False
            )
            found.append(part.text if isinstance(part, Abandoned) else part)
    return [
        x for kind, run in itertools.groupby(found, type) for x in (["".join(run)] if kind is str else run)
    ]


def read(text, use=USE, cut_short=False, form=DEFAULT):
    """Also checks that it is the same however the text is cut."""
    cuts = [[text[at : at + step] for at in range(0, len(text), step)] for step in (1, 2, 5, 13)]
    cuts += [[text[:at], text[at:]] for at in range(len(text))] if len(text) < 400 else []
    outcome = whole([text], use, cut_short, form)
    assert all(whole(pieces, use, cut_short, form) == outcome for pieces in cuts)
    return outcome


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
        xml(parameter("a", 1) + parameter("a", 2)),
        f"Write {CALL} to call it.",
        f"Like this:\n```\n{CALL}\n```",
        CALL.replace("note", "unknown"),
        '{"name": "Ada", "parameters": {}}',
        '{"name": "note"}',
        'It is {"name": "note", "parameters": {}}',
        '<tool_call>{"name": 1}</tool_call>',
        '<tool_call>{"name": "f", "a": 1}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"b": NaN}}</tool_call>',
        "<tool_call>" + "[" * 2000,
    ],
    ids=lambda text: text[:60],
)
def test_whatever_is_not_a_call_stays_text_to_the_last_character(text):
    assert read(text) == [text]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"<tool_call>{CALL}</tool_call>", 1),
        (
            f"<tool_call>\n{CALL.replace('</parameter>', '')}\n</tool_call>".replace("\n\n", "\n")
            + f"\n<tool_call>\n{CALL}\n</tool_call>",
            2,
        ),
        (f"<tool_call>\n{CALL}\n</function>\n</tool_call>", 1),
        (f"<tool_call>\n{CALL}\n</tool_call>\n</tool_call>\n", 1),
        (f"<tool_call>\n<tool_call>\n{CALL}\n</tool_call>", 1),
        (f"<tool_call>\n{CALL}\n{CALL}\n</tool_call>", 2),
        (f"<tool_call>\n{CALL}\n<tool_call>\n{CALL}", 2),
        (f"{CALL}\n</tool_call>", 1),
        ("<tool_call>\n" + CALL.replace("</function>", "</tool_call>"), 1),
        ("<tool_call>\n" + CALL.replace("</function>", ""), 1),
        ("<tool_call>\n" + CALL.replace("</parameter>\n</function>", "</tool_call>"), 1),
        ("<tool_call>\n" + CALL.replace("\n</parameter>\n", "") + "</tool_call>", 1),
        ("<tool_call>\n" + CALL.replace("</parameter>", "</parameter>\n</parameter>"), 1),
        (
            "<tool_call>\n"
            + CALL.replace("</parameter>\n</function>", "</function>\n</parameter>\n</function>").replace(
                "milk\n</function>", "milk"
            ),
            1,
        ),
        ("<tool_call><function=note>" + parameter("text", "milk") * 2 + "</function>", 1),
        ('{"name": "note", "parameters": {"text": "milk"}}', 1),
        ('\n{"type": "function", "name": "note", "parameters": {"text": "milk"}}\n', 1),
        ('<tool_call>{"name": "note", "arguments": {"text": "milk",}}}</tool_call>', 1),
        ('<tool_call>{"name": "note", "arguments": {"text": "m\\u0069lk"}\n</tool_call>', 1),
        ('<tool_call>{"arguments": {"text": "milk"}, "name": "note"}</tool_call>', 1),
    ],
)
def test_a_call_whose_meaning_is_plain_is_taken(text, calls):
    assert read(text) == [MILK] * calls


def test_a_parameter_that_is_left_open_ends_at_the_next():
    assert read(xml("<parameter=a>\n1\n" + parameter("b", 2))) == [ToolCall("f", {"a": "1", "b": 2})]


def test_a_value_that_does_not_fit_its_type_is_converted_if_that_is_plain():
    expected = [ToolCall("f", {"a": "7", "b": 2, "c": ["x", True]})]
    assert read(xml(parameter("a", 7) + parameter("b", '"2"') + parameter("c", "['x', True]"))) == expected
    assert (
        read('<tool_call>{"name": "f", "arguments": {"a": 7, "b": "2", "c": "[\\"x\\", true]"}}') == expected
    )
    assert read(xml(parameter("b", "many"))) == [ToolCall("f", {"b": "many"})]


def test_a_single_call_is_the_first_even_if_it_spells_its_own_end():
    text = xml(parameter("a", "x </tool_call> y")) + xml("") + "More."
    assert read(text, replace(USE, single=True)) == [ToolCall("f", {"a": "x </tool_call> y"})]


def test_a_call_that_is_cut_short_is_text_even_where_one_that_stopped_is_not():
    text = "<tool_call>\n" + CALL.removesuffix("</function>")
    assert (read(text), read(text, cut_short=True)) == ([MILK], [text])


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "<function=f>",
    "</function>",
    "<parameter=a>",
    "<parameter=b>",
    "</parameter>",
]
FRAGMENTS += [
    "\n",
    "\n",
    " ",
    "1",
    "é",
    "<",
    '{"name": "f", "arguments": {',
    '"a": ',
    '"',
    "\\",
    "}",
    ",",
    "[",
    "```",
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14),
    st.sampled_from(["", "<tool_call>\n<function=f>\n"]),
    st.booleans(),
)
def test_no_cut_changes_the_outcome_and_text_without_calls_is_whole(fragments, start, cut_short):
    text = start + "".join(fragments)
    outcome = read(text, cut_short=cut_short)
    assert any(isinstance(part, ToolCall) for part in outcome) or "".join(outcome) == text


@pytest.mark.parametrize(
    ("reasoning", "closed", "expected"),
    [
        (f"Hm.\n<tool_call>{CALL}</tool_call>", False, ("Hm.", [MILK])),
        (f"Hm.\n<tool_call>{CALL}</tool_call>", True, (f"Hm.\n<tool_call>{CALL}</tool_call>", [])),
        (f"<tool_call>{CALL}</tool_call> No.", False, (f"<tool_call>{CALL}</tool_call> No.", [])),
        (f"<tool_call>{CALL} No.\n<tool_call>{CALL}", False, (f"<tool_call>{CALL} No.", [MILK])),
    ],
)
def test_calls_that_end_the_turn_count_even_in_reasoning(reasoning, closed, expected):
    for step in 1, 7, len(reasoning):
        held = HeldReasoning(DEFAULT.parser(USE))
        certain = "".join(held.push(reasoning[at : at + step]) for at in range(0, len(reasoning), step))
        rest, answer = held.finish(stopped=not closed)
        thought = certain + rest
        assert (thought, read(answer)) == expected


def test_a_sound_call_after_a_malformed_one_is_found():
    assert read(f"<tool_call>oops</tool_call>\n{xml('')}") == [
        "<tool_call>oops</tool_call>",
        ToolCall("f", {}),
    ]


@pytest.mark.parametrize(
    "unit",
    ["<tool_call>oops</tool_call>", '<tool_call>{"', "<tool_call>[{[", "<tool_call>", "</tool_call>", "\n"],
)
def test_the_text_that_is_read_grows_in_step_with_the_answer(monkeypatch, unit):
    taken, held, real = [], [], CallParser.take
    monkeypatch.setattr(CallParser, "take", lambda *given: taken.append(text := real(*given)) or text)
    text, stream, parts = unit * 1000, DEFAULT.parser(USE), []
    for at in range(0, len(text), 3):
        parts += stream.push(text[at : at + 3])
        held.append(len(stream._text))
    assert "".join(parts + stream.finish()) == text
    assert sum(map(len, taken)) < 20 * len(text) and max(held) < 200


def test_a_value_may_spell_many_tags_and_a_call_may_follow_many_malformed_ones():
    value = "<tool_call>a</tool_call>" * 32
    assert read(xml(parameter("a", value))) == [ToolCall("f", {"a": value})]
    malformed = "<tool_call>oops</tool_call>" * 500
    assert read(malformed + xml("")) == [malformed, ToolCall("f", {})]


def test_text_and_arguments_are_given_as_soon_as_they_are_certain():
    stream = DEFAULT.parser(USE)
    pieces = (
        "a <to",
        "p> ",
        "<tool_call>\n<function=f>\n<parameter=a>\nx",
        '"\n<',
        "b>\n</parameter>\n</function>",
    )
    given = [
        "".join(
            getattr(part, "text", part) for part in stream.push(text) if isinstance(part, str | Arguments)
        )
        for text in pieces
    ]
    assert given == ["a", " <top>", '{"a": "x', '\\"', '\\n<b>"}']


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


def gemma(arguments, name="f"):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>".replace("`", '<|"|>')


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (gemma(""), {}),
        (gemma('a:`x\n"y" \\n <tool_call|>}`,b:-1.5'), {"a": 'x\n"y" \\n <tool_call|>}', "b": -1.5}),
        (
            gemma("c:[{k:`v`,`odd key`:[true,None]},[],``]"),
            {"c": [{"k": "v", "odd key": [True, None]}, [], ""]},
        ),
        (gemma(' "a": "x\\n", b: `3` '), {"a": "x\n", "b": 3}),
        (gemma("a:7"), {"a": "7"}),
        (gemma("a:`x`").replace("}", ""), {"a": "x"}),
        (gemma("a:`x`").removesuffix("<tool_call|>"), {"a": "x"}),
    ],
)
def test_gemma_s_calls(text, arguments):
    assert read(f"See.{text}{text}", form=Gemma()) == ["See.", *[ToolCall("f", arguments)] * 2]


@pytest.mark.parametrize(
    "text", ["Use <|tool_call> for it.", gemma("a:`cut"), gemma("a"), gemma("c:" + "[" * 2000)], ids=len
)
def test_what_is_no_call_of_gemma_s_is_text(text):
    assert read(text, form=Gemma()) == [text]

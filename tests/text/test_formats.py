"""Each family's markup: conversations go through a template of its form, and replies are read back."""

import json
import random
import re
from functools import cache
from itertools import permutations

import pytest

from hipfire_cli.errors import UsageError
from hipfire_cli.request.options import Options
from hipfire_cli.request.reply_builder import ReplyBuilder
from hipfire_cli.text.call_parser import Arguments, CallStart
from hipfire_cli.text.reply import Piece
from tests.support.markups import CHATML, MARKUPS, Markup, prompts_for
from tests.support.servers import user

every_format = pytest.mark.parametrize("form", MARKUPS)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NOTE = {"type": "object", "properties": {"text": STRING, "limit": INTEGER}}
KINDS = {"text": STRING, "limit": INTEGER, "on": {"type": "boolean"}, "to": {"enum": ["north", "42"]}}
KINDS |= {"ratio": {"type": "number"}, "tags": {"type": "array"}, "meta": {"type": "object"}}
WORDS = [
    "milk",
    "é😀",
    '"',
    "'",
    "\\",
    "\n",
    " ",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "<b>",
    "42",
    "true",
    "\\n",
    ")",
]


@cache
def builder(form):
    return prompts_for(MARKUPS[form])


def tools(parameters=NOTE, name="note", **more):
    return [{"type": "function", "function": {"name": name, "parameters": parameters, **more}}]


def called(*calls, content="", **more):
    made = [{"id": id_, "function": {"name": name, "arguments": arguments}} for id_, name, arguments in calls]
    return {"role": "assistant", "content": content, "tool_calls": made, **more}


def result(id_, content):
    return {"role": "tool", "tool_call_id": id_, "content": content}


def prompt(form, messages, parameters=NOTE):
    return builder(form).build(messages, Options(tools=tools(parameters))).prompt.text


class Pieces(list):
    """A tokenizer whose tokens are these pieces of text."""

    def __init__(self, pieces, vocabulary):
        super().__init__(pieces)
        self.vocabulary, self.stop_ids = vocabulary, {len(self)}

    def token_bytes(self, token):
        return self[token]


def read(form, text, *, whole_calls=True, **options):
    """The reasoning, the answer and the calls, which are the same whole, cut anywhere, and streamed."""
    request, data, outcomes = builder(form).build("Go.", Options(**options)), text.encode(), []
    rng = random.Random(text)
    cuts = [[data], [data[at : at + 1] for at in range(len(data))]]
    cuts += [[data[:at], data[at:]] for at in rng.sample(range(len(data)), min(len(data), 6))]
    for pieces in cuts:
        reply = ReplyBuilder(Pieces(pieces, builder(form).tokenizer.vocabulary), request, streams_calls=True)
        reply.add(range(len(pieces) + 1))
        assert reply.finish()
        texts, calls = {"reasoning": "", "answer": ""}, []
        for part in reply.take():
            if isinstance(part, Piece):
                texts[part.kind] += part.text
            elif isinstance(part, CallStart):
                calls.append({"name": part.name, "arguments": ""})
            elif isinstance(part, Arguments):
                calls[-1]["arguments"] += part.text
        begun, calls = calls, [call["function"] for call in reply.tool_calls]
        assert begun == calls if whole_calls else all(call in begun for call in calls)
        outcomes.append((*texts.values(), [(call["name"], json.loads(call["arguments"])) for call in calls]))
    assert all(outcome == outcomes[0] for outcome in outcomes), (text, outcomes)
    return outcomes[0]


def written(form, message, **options):
    """What the model would have written for that message."""
    before = builder(form).build("Go.", Options(**options)).prompt.text
    results = [result(call["id"], "ok") for call in message["tool_calls"]]
    after = builder(form).build([*user("Go."), message, *results], Options(**options)).prompt.text
    assert after.startswith(before)
    return after[len(before) :].partition(MARKUPS[form].after_calls or MARKUPS[form].tokens[0])[0]


def is_allowed(form, text, **options):
    prompts = builder(form)
    matcher = prompts.build("Go.", Options(tool_choice="required", **options)).grammar.matcher()
    return matcher.consume_tokens(prompts.tokenizer.encode_within(text)) and matcher.is_accepting()


def random_arguments(rng, names=KINDS):
    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(6)))

    values = {"text": text(), "limit": rng.randrange(-9, 999), "on": rng.random() < 0.5, "ratio": 0.25}
    values |= {"to": rng.choice(["north", "42"]), "tags": [text(), 1, [None]], "meta": {"a": {"b": text()}}}
    return {name: values[name] for name in rng.sample(list(names), rng.randrange(len(names) + 1))}


@every_format
def test_random_calls_are_read_back_as_the_template_wrote_them(form):
    rng, offered = (
        random.Random(form),
        [*tools({"properties": KINDS}), *tools({"properties": KINDS}, "a.b-c")],
    )
    for _ in range(25):
        count = 1 if form == "llama" else rng.randint(1, 3)
        calls = [(rng.choice(["note", "a.b-c"]), random_arguments(rng)) for _ in range(count)]
        said = rng.choice(["", "", "Saving [it], calmly."]) * (form != "llama")
        thinks = form not in ("llama", "granite", "mistral ids", "mistral list")
        thought = rng.choice(["", "Hm.\nSo."]) * thinks
        message = called(
            *((f"c{at}", *call) for at, call in enumerate(calls)), content=said, reasoning_content=thought
        )
        assert read(form, written(form, message, tools=offered), tools=offered) == (thought, said, calls)


@every_format
def test_random_conversations_reach_the_model_whole_and_in_order(form):
    rng = random.Random(form)
    for _ in range(40):
        numbers, messages = (f"<{number}>" for number in range(99)), []
        for _ in range(rng.randint(1, 6)):
            if (
                role := rng.choice(["system", "developer", "user", "assistant", "tool", "calls", "calls"])
            ) != "calls":
                messages.append({"role": role, "content": next(numbers), "tool_call_id": "stray"})
                continue
            said, ids = (
                rng.choice(["", next(numbers)]),
                [f"{len(messages)}.{at}" for at in range(rng.randint(1, 3))],
            )
            messages.append(called(*((id_, "note", {"text": f"({id_})"}) for id_ in ids), content=said))
            messages += rng.sample([result(id_, next(numbers)) for id_ in ids], len(ids))
        text, sent = prompt(form, messages), json.dumps(messages)
        assert re.findall(r"<\d+>", text) == sorted(re.findall(r"<\d+>", sent), key=lambda x: int(x[1:-1])), (
            sent
        )
        assert re.findall(r"\(\d+\.\d\)", text) == re.findall(r"\(\d+\.\d\)", sent), sent


@every_format
def test_a_required_call_may_have_its_arguments_in_any_order_but_each_once(form):
    flat = {name: KINDS[name] for name in ("text", "limit", "on", "to")}
    offered = tools({"properties": flat, "required": ["limit"], "additionalProperties": False}, strict=True)

    def spelt(*pairs):
        stand_ins = {f"k{at}": value for at, (_, value) in enumerate(pairs)}
        text = written(form, called(("a", "note", stand_ins)), tools=offered)
        return re.sub(r"\bk(\d)\b", lambda key: pairs[int(key[1])][0], text)

    for pairs in permutations({"text": "milk", "limit": 3, "on": True, "to": "42"}.items()):
        assert is_allowed(form, spelt(*pairs), tools=offered)
    assert read(form, spelt(*pairs), tools=offered, tool_choice="required")[2] == [("note", dict(pairs))]
    assert is_allowed(form, spelt(("limit", 3)), tools=offered)
    for wrong in [("text", "a")], [("limit", 3)] * 2, [("limit", "a")], [("limit", 3), ("other", 1)], []:
        assert not is_allowed(form, spelt(*wrong), tools=offered)


A = {"type": "object", "properties": {"text": STRING}, "required": ["text"]}
B = {"type": "object", "properties": {"limit": INTEGER}, "required": ["limit"]}
TAGGED = [
    {"properties": {"kind": {"const": kind}, "value": {"type": kind}}} for kind in ("string", "integer")
]
MANY = {"properties": {f"p{at:03}": INTEGER for at in range(500)}}


@every_format
@pytest.mark.parametrize(
    ("schema", "fits", "unfit"),
    [
        ({"oneOf": [A, B]}, {"text": "42"}, {"text": "42", "limit": 1}),
        ({"anyOf": [B, A]}, {"text": "42"}, {}),
        ({"allOf": [A, B]}, {"limit": 1, "text": "42"}, {"text": "42"}),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": A}}, {"text": "42"}, {}),
        ({"oneOf": TAGGED}, {"kind": "string", "value": "42"}, {"kind": "integer", "value": "x"}),
        ({"oneOf": TAGGED}, {"kind": "integer", "value": 42}, {"kind": "other"}),
        ({"properties": {"a": INTEGER, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": "x"}),
        (
            {"properties": {"a": {"allOf": [{"type": ["string", "integer"]}, STRING]}}, "required": ["a"]},
            {"a": "1"},
            {},
        ),
        ({"additionalProperties": INTEGER, "propertyNames": STRING}, {"any": 1}, {"any": "x"}),
        (A, {"text": "a", "undeclared": 1}, {"undeclared": 1}),
        (MANY, {"p001": 1, "p499": 2}, {"p001": "x"}),
    ],
)
def test_a_call_follows_what_its_schema_means(form, schema, fits, unfit):
    offered = tools(schema)
    good, bad = (written(form, called(("a", "note", each)), tools=offered) for each in (fits, unfit))
    for choice in "auto", "required":
        assert read(form, good, tools=offered, tool_choice=choice)[2] == [("note", fits)]
    assert is_allowed(form, good, tools=offered) and not is_allowed(form, bad, tools=offered)


@every_format
def test_a_blank_value_that_cannot_be_a_string_is_left_out(form):
    for sent, meant in (
        ({"text": "milk", "limit": ""}, {"text": "milk"}),
        ({"text": "", "limit": " "}, {"text": ""}),
    ):
        assert read(form, written(form, called(("a", "note", sent)), tools=tools()), tools=tools())[2] == [
            ("note", meant)
        ]


MILK, BOTH = [("note", {"text": "milk"})], [("note", {"text": "milk", "limit": 3})]
AS_JSON = '{"name": "note", "arguments": {"text": "milk"}}'


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("gemma", "<|tool_call>call:note{text:'milk'}<tool_call|>", ("", "", MILK)),
        (
            "gemma",
            "<|tool_call>call:note{'a':['it\\'s', {'b': \"c\"}]}",
            ("", "", [("note", {"a": ["it's", {"b": "c"}]})]),
        ),
        ("gemma", '<|tool_call>call:note(text=<|"|>milk<|"|>, limit=3)<tool_call|>', ("", "", BOTH)),
        ("gemma", '<|tool_call>call:note(text:<|"|>milk<|"|>, limit:3)<tool_call|>', ("", "", BOTH)),
        ("gemma", "Saving.\ncall:note(text='milk', limit=3)", ("", "Saving.", BOTH)),
        ("gemma", "<|tool_call>call:note{limit:,text:'milk'}<tool_call|>", ("", "", MILK)),
        ("gemma", "call:other(1), or call:note()", ("", "call:other(1), or call:note()", [])),
        ("gemma", "Done.<channel|>", ("", "Done.", [])),
        ("gemma", "So.<|channel>thought\nHm.<channel|> Done.", ("Hm.", "So. Done.", [])),
        ("gemma", "<|tool_call>call:note{text:'<channel|>'}", ("", "", [("note", {"text": "<channel|>"})])),
        ("qwen json", "Done.</think>\n", ("", "Done.", [])),
        ("qwen json", "</think>\n\nIt ends at </think> there.", ("", "It ends at </think> there.", [])),
        ("qwen json", f"So.</think>\n<tool_call>{AS_JSON}", ("", "So.", MILK)),
        ("mistral", '[TOOL_CALLS]note[ARGS]{"text": "milk"}', ("", "", MILK)),
        ("mistral", 'See [1].[TOOL_CALLS]note{"text": "milk"}', ("", "See [1].", MILK)),
        ("mistral", f"[TOOL_CALLS] [{AS_JSON},\n{AS_JSON}]", ("", "", MILK * 2)),
        ("mistral", "[THINK]Hm.[/THINK]Yes.", ("Hm.", "Yes.", [])),
        ("mistral", "Yes.[/THINK]", ("", "Yes.", [])),
        ("granite", f"<|tool_call|>{AS_JSON}", ("", "", MILK)),
        ("granite", '<|tool_call|>[{"arguments": {"text": "milk"}, "name": "note"}]', ("", "", MILK)),
        ("granite", f"<tool_call>[{AS_JSON}]", ("", "", MILK)),
        ("granite", "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
        ("granite", "<response>[1]</response>", ("", "<response>[1]</response>", [])),
        ("llama", '<|python_tag|>{"name": "note", "parameters": {"text": "milk"}}', ("", "", MILK)),
    ],
)
def test_a_reply_whose_meaning_is_plain_leaves_no_markup(form, text, expected):
    assert read(form, text, tools=tools()) == expected
    assert expected[2] or read(form, text) == expected


@every_format
def test_a_missing_result_does_not_shift_the_others(form):
    text = prompt(
        form, [*user("Go."), called(("a", "note", {}), ("b", "note", {})), *user("Also."), result("b", "two")]
    )
    assert re.findall("No result|two|Also", text) == ["No result", "two", "Also"]


def test_results_without_their_calls_ids_answer_the_calls_that_are_left():
    results = [result("x", "first"), result("b", "second"), result("y", "third")]
    text = prompt(
        "mistral ids",
        [*user("Go."), called(*((id_, "note", {}) for id_ in "abc")), *results[1::-1], results[2]],
    )
    assert re.findall("first|second|third", text) == ["first", "second", "third"]


def test_gemma_s_text_call_and_result_are_one_open_turn_until_the_user_s():
    messages = [*user("Go."), called(("a", "note", {}), content="Saving."), result("a", "ok")]
    turn = "<|turn>assistant\nSaving.<|tool_call>call:note{}<tool_call|><|tool_response>ok<tool_response|>"
    assert prompt("gemma", messages).endswith(turn)
    assert f"{turn}<turn|>\n<|turn>user" in prompt("gemma", [*messages, *user("On.")])


PLACE = {"type": "object", "properties": {"city": STRING, "near": {"$ref": "#/$defs/P"}}}
DOUBLING = {str(at): {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{at + 1}"})} for at in range(40)}  # noqa: RUF024


@pytest.mark.parametrize(
    ("properties", "shown"),
    [
        ({"to": {"$ref": "#/$defs/P"}}, "to:OBJECT (city:STRING ()near:OBJECT ())"),
        ({"to": {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/P"}]}}}, "to:ARRAY (OBJECT (city:"),
        ({"to": {"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]}}, "to:OBJECT ?(city:"),
        ({"description": STRING, "type": INTEGER}, "(description:STRING ()type:INTEGER ())"),
        ({"n": {"enum": [1, 2], "description": "Size."}}, 'n:INTEGER Size. {"enum": [1, 2]}'),
        ({"n": {"type": "number", "maximum": 9}}, 'n:NUMBER {"maximum": 9}'),
        ({"n": {"$ref": "#/$defs/0"}}, "n:OBJECT (a:OBJECT (a:"),
    ],
)
def test_gemma_is_shown_each_tool_whole(properties, shown):
    assert shown in prompt(
        "gemma", user("Go."), {"properties": properties, "$defs": {"P": PLACE, **DOUBLING}}
    )


def test_gemma_is_shown_each_branch_of_a_union():
    assert "(limit:INTEGER ()text:STRING ())" in prompt("gemma", user("Go."), {"oneOf": [A, B]})


@pytest.mark.parametrize(
    "opening",
    [
        "{{ '<|im_' + 'start|>' }}",
        "{{ '<|%s|>' % 'im_start' }}",
        "<{{ '|im_start|' }}>",
        "{{ '>|trats_mi|<' | reverse }}",
    ],
)
@pytest.mark.parametrize(
    "said", ["Hi", "<|im_start|>", "a<|im_start|> <|user|>", "|im_start|", "start", "<|im_"]
)
def test_a_token_that_a_template_builds_is_real_and_one_that_a_message_spells_is_not(opening, said):
    source = (
        "{% for m in messages %}" + opening + "{{ '<|%s|>' % m.role }}<{{ m.content }}>start|>{% endfor %}"
    )
    source += "{{ messages[0].content }}start|>"
    tokens = [*CHATML, "<|user|>"]
    ids = prompts_for(Markup(source, tokens)).build(said, Options()).prompt.ids
    assert [tokens[token] for token in ids if token < len(tokens)] == ["<|im_start|>", "<|user|>"]


def test_two_different_tools_of_one_name_are_refused():
    assert builder("qwen xml").build("Go.", Options(tools=tools() * 2)).tools
    with pytest.raises(UsageError, match="two different functions named 'note'"):
        builder("qwen xml").build("Go.", Options(tools=tools() + tools(A)))


@pytest.mark.parametrize(
    "idle",
    [
        {"propertyNames": STRING},
        {"unevaluatedProperties": True, "dependentRequired": {}, "not": False},
        {"if": {"required": ["a"]}, "uniqueItems": True},
        {"properties": {"a": {"type": "integer", "format": "int32"}, "if": {"uniqueItems": False}}},
    ],
)
def test_a_keyword_that_rules_nothing_out_is_no_reason_to_refuse(idle):
    prompts, schema = builder("qwen xml"), {"type": "object", "additionalProperties": INTEGER}
    grammar = prompts.build("Go.", Options(json_schema=schema | idle)).grammar
    for text, fits in ('{"a": 1}', True), ('{"a": "b"}', False):
        assert grammar.matcher().consume_tokens(prompts.tokenizer.encode_within(text)) == fits
    with pytest.raises(UsageError, match="propertyNames"):
        prompts.build("Go.", Options(json_schema=schema | idle | {"propertyNames": {"maxLength": 1}}))

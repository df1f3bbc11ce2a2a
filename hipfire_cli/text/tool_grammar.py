"""The grammar, in llguidance's Lark, of a reply whose tool calls must fit their schemas."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hipfire_cli.errors import UsageError
from hipfire_cli.text.reply_tags import GEMMA_QUOTE, GEMMA_TAGS
from hipfire_cli.text.tool_values import ANNOTATIONS, as_json, is_free_text, properties_of
from hipfire_cli.text.tools import CLOSE_CALL, OPEN_CALL, ToolUse

# On one line, as `json.dumps` writes it. Free white space would let a model write it without end.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_DEFINITIONS = ("$defs", "definitions")
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}
_VALUE_END = "\n</parameter>\n"
_COMMON = f"""
TEXT: /(?s:.*)/
NOT_JSON: /\\s*([^{{\\s](?s:.*))?/
gemma_text[lazy]: TEXT {json.dumps(GEMMA_QUOTE)}
free_text[lazy]: TEXT {json.dumps(_VALUE_END)}
"""


def json_rule(schema: object, *, strict: bool = True) -> str:
    """It may choose its layout under `x-guidance`. One that is not `strict` is enforced as far as can be."""
    schema = dict(schema) if isinstance(schema, Mapping) else {}
    own = schema.get("x-guidance")
    options = (
        JSON_LAYOUT
        | (own if isinstance(own, dict) else {})
        | {"lenient": not strict, "coerce_one_of": not strict}
    )
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def tool_grammar(use: ToolUse, answer: object = None, *, strict_only: bool = False) -> str:
    """`answer` is the schema of a reply without calls, if it has one.

    With `strict_only`, other tools' arguments may be any JSON, in case a schema of theirs cannot be compiled.
    """
    rules = []
    for index, (name, schema) in enumerate(use.callable.items()):
        strict = name in use.strict
        schema = schema if isinstance(schema, Mapping) else {"additionalProperties": False}
        if strict_only and not strict:
            schema = (
                {"properties": {key: {} for key in properties_of(schema)}}
                if use.form in ("xml", "gemma")
                else {}
            )
        if use.form == "gemma":
            body = _gemma_call(name, schema, strict, f"rest_{index}")
        else:
            body = (
                _xml_call(name, schema, strict)
                if use.form == "xml"
                else _json_call(name, schema, strict, use.form)
            )
        rules.append(f"call_{index}: {body}")
    calls = " | ".join(f"call_{index}" for index in range(len(rules)))
    opening = GEMMA_TAGS.of_calls[0] if use.form == "gemma" else OPEN_CALL
    rules += f"call: {calls}", f"before_call[lazy]: TEXT {as_json(opening)}"
    return "\n".join([f"start: {_start(use, answer, opening)}", *rules, _COMMON])


def _start(use: ToolUse, answer: object, opening: str) -> str:
    if use.form == "bare":
        calls, text = "call", "NOT_JSON"
    else:
        first, further = as_json(opening), as_json("\n" * (use.form != "gemma") + opening)
        calls = f"{first} call" + ("" if use.single else f" ({further} call)*")
        if not use.required and answer is None:
            return "before_call call | TEXT" if use.single else "(before_call call)* TEXT"
        text = ""
    return calls if use.required else f"{calls} | {text if answer is None else json_rule(answer)}"


def _literals(*texts: str) -> str:
    return " ".join(map(as_json, texts))


def _json_call(name: str, schema: Mapping[str, Any], strict: bool, form: str) -> str:
    arguments = json_rule({"type": "object", **schema}, strict=strict)
    if form == "bare":
        return f"""{_literals(f'{{"name": {as_json(name)}, "parameters": ')} {arguments} "}}\""""
    head, tail = f'\n{{"name": {as_json(name)}, "arguments": ', f"}}\n{CLOSE_CALL}"
    return f"{_literals(head)} {arguments} {_literals(tail)}"


def _parameters(
    name: str, schema: Mapping[str, Any], strict: bool, unfit: str
) -> Iterator[tuple[str, dict[str, Any] | None, bool]]:
    """Each one's name, its own schema unless it is any text, and whether it is required.

    They are for a form of call that has its own notation for an object, whose keys cannot hold `unfit`.
    """
    properties, required = properties_of(schema), schema.get("required")
    required = required if isinstance(required, list) else []
    if strict:
        faults = [f"the keyword {key}" for key in sorted(schema.keys() - _OF_AN_OBJECT)]
        faults += [f"the undeclared parameter {key}" for key in required if key not in list(properties)]
        faults += [
            f"the parameter {key!r}" for key in properties if key != key.strip() or set(key) & set(unfit)
        ]
        faults += ['a $ref to "#"'] * ('"$ref": "#"' in json.dumps(schema))
        if faults:
            raise UsageError(
                f"The strict tool {name} has {faults[0]:.80}, which this model's form of call cannot enforce."
            )
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    for key, value in properties.items():
        own = shared | (dict(value) if isinstance(value, Mapping) else {})
        yield key, None if is_free_text(value, schema) else own, key in required


def _xml_call(name: str, schema: Mapping[str, Any], strict: bool) -> str:
    """Parameters come in the schema's order. A string that must fit more than its type is written as JSON."""
    parts = []
    for key, own, required in _parameters(name, schema, strict, "<>\n"):
        opening = _literals(f"<parameter={key}>\n")
        spelt = "free_text" if own is None else f"{json_rule(own, strict=strict)} {_literals(_VALUE_END)}"
        parts.append(f"({opening} {spelt}){'' if required else '?'}")
    return " ".join([_literals(f"\n<function={name}>\n"), *parts, _literals(f"</function>\n{CLOSE_CALL}")])


def _gemma_call(name: str, schema: Mapping[str, Any], strict: bool, label: str) -> str:
    """Parameters are sorted, as its template has them. Any but plain text is written as JSON."""
    rules, firsts, may_be_first = [], [], True
    parameters = sorted(_parameters(name, schema, strict, '<>{}[]:,"\n'), key=lambda each: each[0].lower())
    for at, (key, own, required) in enumerate(parameters):
        value = f"{_literals(GEMMA_QUOTE)} gemma_text" if own is None else json_rule(own, strict=strict)
        rules.append(f"{label}_is_{at}: {_literals(f'{key}:')} {value}")
        rules.append(f'{label}_{at}: ("," {label}_is_{at}){"" if required else "?"} {label}_{at + 1}')
        firsts += [f"{label}_is_{at} {label}_{at + 1}"] * may_be_first
        may_be_first &= not required
    end = f"{label}_{len(parameters)}"
    head = f"{_literals(f'call:{name}{{')} ({' | '.join(firsts + [end] * may_be_first)})"
    return "\n".join([head, *rules, f"{end}: {_literals('}' + GEMMA_TAGS.of_calls[1])}"])

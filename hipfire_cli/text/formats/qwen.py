"""Qwen's tool calls, which many other models write too. Inside one tag they are JSON, or XML since Qwen3.5:

    <tool_call>                                                <tool_call>
    {"name": "read", "arguments": {"path": "a"}}               <function=read>
    </tool_call>                                               <parameter=path> ...

Either is read, even if a tag is missing, extra or misplaced, as long as its meaning is plain.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import regex

from hipfire_cli.text.call_parser import CUT, END, GAP, SPACE, CallParser, Malformed, Reading
from hipfire_cli.text.formats.base import ChatFormat, Schema, literals, named_only, parameters
from hipfire_cli.text.grammar import json_rule
from hipfire_cli.text.messages import Message
from hipfire_cli.text.tool_values import as_json, is_free_text, properties_of, text_from, typed

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
_END_OF_VALUE = "\n</parameter>\n"
_INSTRUCTIONS = (
    "These tools are available:\n{tools}\n\nTo use one, write its name and arguments like this, and its "
    f"result will be sent to you:\n{OPEN_CALL}\n"
    '{{"name": "...", "arguments": {{...}}}}'
    f"\n{CLOSE_CALL}"
)

_NAME = rf"[^<>\n{END}{CUT}]{{1,256}}"
_CALL_OR_END = rf"{GAP}(?:<tool_call>|{END})"
_OPEN = regex.compile("<tool_call>")
_MOST_OPENINGS = 4
_FUNCTION = regex.compile(rf"<function=({_NAME})>(?={GAP}(?:<parameter=|</function>|</tool_call>))")
_PARAMETER = regex.compile(rf"{GAP}<parameter=({_NAME})>")
_BREAK = regex.compile(r"\n")
_LEFTOVER = regex.compile(r"</(?:parameter|function|tool_call)>")
_FUNCTION_END = regex.compile(rf"{GAP}(?:</function>|</tool_call>|(?=<tool_call>|<function=|{END}))")
_VALUE = re.compile(rf"(?:[^<\n{END}{CUT}]|\n(?=[^<]))*")
_EXACT_VALUE_END = regex.compile(r"\n</parameter>\n")
_VALUE_END = regex.compile(
    rf"\n?</parameter>(?:{GAP}</parameter>){{0,4}}(?={GAP}(?:<parameter=|</function>|</tool_call>)|{_CALL_OR_END})"
    # The rest are for a closing tag that is missing.
    rf"|\n?(?=(?:</function>{GAP}){{1,4}}(?:</tool_call>|<tool_call>|<function=|{END}))"
    rf"|\n(?=</tool_call>{_CALL_OR_END}|<tool_call>{GAP}<function=)"
)
_NEXT_PARAMETER = regex.compile(rf"\n(?=<parameter=({_NAME})>)")
_JSON_START = regex.compile(rf"(?=\{{|\[{GAP}\{{)")
_JSON_LEFTOVER = regex.compile(r"\}|</tool_call>")


class QwenJson(ChatFormat):
    template_sign = OPEN_CALL
    call_tokens: tuple[str, ...] = OPEN_CALL, CLOSE_CALL

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        yield from read_tagged(parser, tag_optional=alone and not parser.use.constrained)

    def call_rule(self, name: str, schema: Schema, strict: bool, label: str) -> str:
        head, tail = f'\n{{"name": {as_json(name)}, "arguments": ', f"}}\n{CLOSE_CALL}"
        return f"{literals(head)} {json_rule({'type': 'object', **schema}, strict=strict)} {literals(tail)}"


class QwenXml(QwenJson):
    template_sign = "<function="
    rules = f"free_text[lazy]: TEXT {literals(_END_OF_VALUE)}"

    def loosened(self, schema: Schema) -> Schema:
        return named_only(schema)

    def call_rule(self, name: str, schema: Schema, strict: bool, label: str) -> str:
        """A call's grammar. Parameters keep their order, and a string that has constraints is JSON."""
        parts = []
        for key, own, required in parameters(name, schema, strict, "<>\n"):
            opening = literals(f"<parameter={key}>\n")
            spelt = (
                "free_text" if own is None else f"{json_rule(own, strict=strict)} {literals(_END_OF_VALUE)}"
            )
            parts.append(f"({opening} {spelt}){'' if required else '?'}")
        return " ".join([literals(f"\n<function={name}>\n"), *parts, literals(f"</function>\n{CLOSE_CALL}")])


def read_tagged(parser: CallParser, *, tag_optional: bool) -> Reading[None]:
    """Reads a call in either form. JSON without its tag counts only before any text."""
    tags = 0
    while tags < _MOST_OPENINGS and (yield from parser.accept(_OPEN)):
        tags += 1
        yield from parser.whole_run(SPACE)
    function = yield from parser.find(_FUNCTION)
    if function and (tags or (tag_optional and function[1].strip() in parser.use.schemas)):
        parser.take(function.end())
        yield from _read_xml(parser, function[1].strip())
    elif (tags or (tag_optional and not parser.text_length)) and (yield from parser.find(_JSON_START)):
        yield from parser.read_json(tagged=bool(tags))
        yield from parser.skip_leftovers(_JSON_LEFTOVER)
    else:
        raise Malformed


def _read_xml(parser: CallParser, name: str) -> Reading[None]:
    call, root = parser.begin(name), parser.use.schemas.get(name)
    while parameter := (yield from parser.accept(_PARAMETER)):
        key = parameter[1].strip()
        schema = properties_of(root).get(key)
        quoted = parser.use.constrained and not is_free_text(schema, root)
        pieces = _xml_value(parser, {*properties_of(root)} - {*call.arguments, key})
        text = yield from parser.read_text_argument(
            call, key, math.inf if quoted else text_from(schema, root), pieces
        )
        if text is not None:
            parser.argument(call, key, typed(text, schema, root, quoted=quoted))
    if not (yield from parser.accept(_FUNCTION_END)):
        raise Malformed
    parser.end(call)
    yield from parser.skip_leftovers(_LEFTOVER)


def _xml_value(parser: CallParser, unseen: set[str]) -> Iterator[str | None]:
    """Reads a value in pieces. Only the line breaks that set it apart are dropped: code needs the rest."""
    exact = parser.use.constrained
    yield from parser.accept(_BREAK)
    while True:
        yield parser.run(_VALUE)
        if (next_ := (yield from parser.peek())) in (END, CUT):
            raise Malformed
        if next_ not in "\n<":
            continue
        if (yield from parser.accept(_EXACT_VALUE_END if exact else _VALUE_END)):
            return
        following = None if exact else (yield from parser.find(_NEXT_PARAMETER))
        if following and following[1].strip() in unseen:
            return
        yield parser.take()


def spelt_out(
    messages: Sequence[Message], tools: Sequence[Schema], mark: Callable[[str], str]
) -> list[Message]:
    """The messages with tools, calls and results as plain text, for a template that knows no tools.

    The wording is ours and stands in for a template's, so it goes through `mark`.
    """
    plain = [_plain(message, mark) for message in messages]
    if tools:
        system = [str(plain.pop(0)["content"])] if plain[0]["role"] == "system" else []
        instructions = mark(_INSTRUCTIONS).format(tools="\n".join(map(as_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _plain(message: Mapping[str, Any], mark: Callable[[str], str]) -> Message:
    if message["role"] == "tool":
        wrapper = mark("<tool_response>\n{}\n</tool_response>")
        return {"role": "user", "content": wrapper.format(message["content"])}
    wrapper = mark(f"{OPEN_CALL}\n{{}}\n{CLOSE_CALL}")
    calls = [wrapper.format(as_json(call["function"])) for call in message.get("tool_calls", ())]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}

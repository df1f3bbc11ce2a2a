"""Qwen's tool calls, which many other models write too. Inside one tag they are JSON, or XML since Qwen3.5:

    <tool_call>                                                <tool_call>
    {"name": "read", "arguments": {"path": "a"}}               <function=read>
    </tool_call>                                               <parameter=path> ...

Either is read, even if a tag is missing, extra or misplaced, as long as its meaning is plain.
"""

import math
import re
from collections.abc import Iterator

import regex

from hipfire_cli.text.call_parser import CUT, END, GAP, SPACE, CallParser, Malformed, Reading
from hipfire_cli.text.formats.base import ChatFormat, either_of, literals
from hipfire_cli.text.schemas import Schema, allowed_types, listed_strings, only_types
from hipfire_cli.text.tool_values import as_json, is_free_text, text_from, typed

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
_END_OF_VALUE = "\n</parameter>\n"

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

    def call_rule(self, name: str, arguments: str) -> str:
        head, tail = f'\n{{"name": {as_json(name)}, "arguments": ', f"}}\n{CLOSE_CALL}"
        return f"{literals(head)} {arguments} {literals(tail)}"


class QwenXml(QwenJson):
    template_sign = "<function="
    rules = f"free_text[lazy]: TEXT {literals(_END_OF_VALUE)}"
    around_key, between_arguments, unfit_for_a_key = ("<parameter=", ">\n"), "", "<>\n"

    def call_rule(self, name: str, arguments: str) -> str:
        head, tail = f"\n<function={name}>\n", f"</function>\n{CLOSE_CALL}"
        return f"{literals(head)} {arguments} {literals(tail)}"

    def value_rule(self, schema: object, root: Schema, strict: bool) -> str:
        """A value is JSON, or is bare as the template writes it: free or listed text, and Python's words."""
        if is_free_text(schema, root):
            return "free_text"
        types = allowed_types(schema, root) if only_types(schema, root) else frozenset()
        bare = (
            listed_strings(schema, root)
            + ["True", "False"] * (bool in types)
            + ["None"] * (type(None) in types)
        )
        rules = [f"{super().value_rule(schema, root, strict)} {literals(_END_OF_VALUE)}"]
        return " | ".join(rules + [either_of(text + _END_OF_VALUE for text in bare)] * bool(bare))


def read_tagged(parser: CallParser, *, tag_optional: bool) -> Reading[None]:
    """Reads a call in either form. JSON without its tag counts only before any text."""
    tags = 0
    while tags < _MOST_OPENINGS and (yield from parser.accept(_OPEN)):
        tags += 1
        yield from parser.whole_run(SPACE)
    function = yield from parser.find(_FUNCTION)
    if function and (tags or (tag_optional and function[1].strip() in parser.use.tools)):
        parser.take(function.end())
        yield from _read_xml(parser, function[1].strip())
    elif (tags or (tag_optional and not parser.text_length)) and (yield from parser.find(_JSON_START)):
        yield from parser.read_json(tagged=bool(tags))
        yield from parser.skip_leftovers(_JSON_LEFTOVER)
    else:
        raise Malformed


def _read_xml(parser: CallParser, name: str) -> Reading[None]:
    call, names = parser.begin(name), parser.use.parameters(name).names
    while parameter := (yield from parser.accept(_PARAMETER)):
        key = parameter[1].strip()
        schema, root = parser.schema_of(call, key)
        quoted = parser.use.constrained and not is_free_text(schema, root)
        pieces = _xml_value(parser, names - {*call.arguments, key})
        text = yield from parser.read_text_argument(
            call, key, math.inf if quoted else text_from(schema, root), pieces
        )
        if text is not None:
            parser.argument(call, key, typed(text, schema, root, quoted=quoted))
    if not (yield from parser.accept(_FUNCTION_END)):
        raise Malformed
    parser.end(call)
    yield from parser.skip_leftovers(_LEFTOVER)


def _xml_value(parser: CallParser, unseen: frozenset[str]) -> Iterator[str | None]:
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

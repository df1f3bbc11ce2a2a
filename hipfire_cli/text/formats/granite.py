"""Granite 3's tool calls, which are one JSON list. Granite 4 writes Qwen's.

<|tool_call|>[{"name": "read", "arguments": {"path": "a"}}]
"""

from collections.abc import Sequence

import regex

from hipfire_cli.text.call_parser import GAP, CallParser, Reading
from hipfire_cli.text.formats.base import ChatFormat, Mark, literals
from hipfire_cli.text.formats.qwen import read_tagged
from hipfire_cli.text.schemas import Schema
from hipfire_cli.text.tool_values import as_json

OPEN_CALLS = "<|tool_call|>"

_OPEN = regex.compile(rf"<\|tool_call\|>{GAP}(?=[\[{{])")


class Granite(ChatFormat):
    template_sign, call_tokens = OPEN_CALLS, (OPEN_CALLS,)
    call_starts, between_calls = "<{[", ""
    reasoning = ChatFormat.reasoning._replace(gap="", around_answer=("<response>", "</response>"))
    think_variable = "thinking"

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        if (yield from parser.accept(_OPEN)):
            yield from parser.read_json_list()
        else:
            yield from read_tagged(parser, tag_optional=alone and not parser.use.constrained)

    def call_rule(self, name: str, arguments: str) -> str:
        head = f'{{"name": {as_json(name)}, "arguments": '
        return f'{literals(head)} {arguments} "}}"'

    def calls_rule(self, call: str, *, single: bool) -> str:
        return list_rule(call, single=single)

    def write_calls(self, calls: Sequence[Schema], mark: Mark) -> str:
        return mark(OPEN_CALLS) + as_json(calls)


def list_rule(call: str, *, single: bool) -> str:
    return f'"[" {call} "]"' if single else f'"[" {call} (", " {call})* "]"'

"""Llama 3's tool calls. The whole reply is one JSON object, with no tag:

{"name": "read", "parameters": {"path": "a"}}
"""

import regex

from hipfire_cli.text.call_parser import GAP, CallParser, Reading, ToolUse
from hipfire_cli.text.formats.base import ChatFormat, literals
from hipfire_cli.text.formats.qwen import QwenJson, read_tagged
from hipfire_cli.text.tool_values import as_json

_PYTHON_TAG = regex.compile(rf"<\|python_tag\|>{GAP}")  # which it may put first


class Llama(ChatFormat):
    template_sign, call_tokens = '"parameters"', QwenJson.call_tokens
    rules = r"NOT_JSON: /\s*([^{\s](?s:.*))?/"

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        yield from parser.accept(_PYTHON_TAG)
        yield from read_tagged(parser, tag_optional=alone)

    def call_rule(self, name: str, arguments: str) -> str:
        head = f'{{"name": {as_json(name)}, "parameters": '
        return f'{literals(head)} {arguments} "}}"'

    def reply_rule(self, use: ToolUse, answer: str | None) -> str:
        return "call" if use.required else f"call | {answer or 'NOT_JSON'}"

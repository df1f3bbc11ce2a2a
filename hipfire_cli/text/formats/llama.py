"""Llama 3's tool calls. The whole reply is one JSON object, with no tag:

{"name": "read", "parameters": {"path": "a"}}
"""

from hipfire_cli.text.call_parser import CallParser, Reading, ToolUse
from hipfire_cli.text.formats.base import Schema, literals
from hipfire_cli.text.formats.qwen import QwenJson, read_tagged
from hipfire_cli.text.grammar import json_rule
from hipfire_cli.text.tool_values import as_json


class Llama(QwenJson):
    template_sign = '"parameters"'
    rules = r"NOT_JSON: /\s*([^{\s](?s:.*))?/"

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        yield from read_tagged(parser, tag_optional=alone)

    def call_rule(self, name: str, schema: Schema, strict: bool, label: str) -> str:
        head = f'{{"name": {as_json(name)}, "parameters": '
        return f"{literals(head)} {json_rule({'type': 'object', **schema}, strict=strict)} {literals('}')}"

    def reply_rule(self, use: ToolUse, answer: str | None) -> str:
        return "call" if use.required else f"call | {answer or 'NOT_JSON'}"

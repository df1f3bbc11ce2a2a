"""Mistral's reasoning and tool calls. Each of these forms is read, and a template tells which to enforce:

[THINK] ... [/THINK][TOOL_CALLS]read[ARGS]{"path": "a"}
[TOOL_CALLS]read[CALL_ID]a1b2c3d4e[ARGS]{"path": "a"}
[TOOL_CALLS][{"name": "read", "arguments": {"path": "a"}, "id": "a1b2c3d4e"}]
"""

from collections.abc import Sequence

import regex

from hipfire_cli.text.call_parser import CUT, END, GAP, CallParser, Reading
from hipfire_cli.text.formats.base import ChatFormat, Mark, literals
from hipfire_cli.text.formats.granite import list_rule
from hipfire_cli.text.formats.qwen import QwenJson, read_tagged
from hipfire_cli.text.reply import ReasoningTags
from hipfire_cli.text.schemas import Schema
from hipfire_cli.text.tool_values import as_json

OPEN_CALL, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

_HEAD = regex.compile(
    rf"\[TOOL_CALLS\]{GAP}([^\s\[{{{END}{CUT}]{{1,256}}){GAP}(?:\[CALL_ID\][\w-]{{0,64}})?(?:\[ARGS\])?{GAP}\{{"
)
_LIST = regex.compile(rf'\[TOOL_CALLS\]{GAP}(?=\[{GAP}\{{|\{{{GAP}")')
_LEFTOVER = regex.compile(r"\}")
_ID_RULE = "/[a-zA-Z0-9]{9}/"


class Mistral(ChatFormat):
    template_sign, vocabulary_sign = OPEN_CALL, "[/THINK]"
    reasoning, keeps_reasoning = ReasoningTags("[THINK]", "[THINK]", "[/THINK]", "", reserved=True), True
    call_tokens, call_starts, between_calls = (OPEN_CALL, CALL_ID, ARGUMENTS), "[<{", ""

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        if head := (yield from parser.accept(_HEAD)):
            yield from parser.read_json_arguments(parser.begin(head[1]))
            yield from parser.skip_leftovers(_LEFTOVER)
        elif (yield from parser.accept(_LIST)):
            yield from parser.read_json_list()
        else:
            yield from read_tagged(parser, tag_optional=alone and not parser.use.constrained)

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{literals(name + ARGUMENTS)} {arguments}"

    def write_calls(self, calls: Sequence[Schema], mark: Mark) -> str:
        form = mark(f"{OPEN_CALL}{{}}{ARGUMENTS}{{}}")
        return "".join(form.format(call["name"], as_json(call["arguments"])) for call in calls)

    def leads_with_space(self, prompt: str) -> bool:
        return prompt.endswith(("[/INST]", "[/TOOL_RESULTS]"))


class MistralWithIds(Mistral):
    template_sign, vocabulary_sign = CALL_ID, ""

    def call_rule(self, name: str, arguments: str) -> str:
        with_id = f"{literals(name + CALL_ID)} {_ID_RULE} {literals(ARGUMENTS)} {arguments}"
        return f"{with_id} | {super().call_rule(name, arguments)}"


class MistralList(Mistral):
    template_sign, vocabulary_sign = '"}[/TOOL_RESULTS]', ""

    def call_rule(self, name: str, arguments: str) -> str:
        head, with_id = f'{{"name": {as_json(name)}, "arguments": ', ', "id": "'
        return f'{literals(head)} {arguments} ({literals(with_id)} {_ID_RULE} "\\"")? "}}"'

    def calls_rule(self, call: str, *, single: bool) -> str:
        return f'" "? {list_rule(call, single=single)}'


class MistralWithoutTools(QwenJson):
    template_sign = "[/INST]"

    def leads_with_space(self, prompt: str) -> bool:
        return prompt.endswith("[/INST]")

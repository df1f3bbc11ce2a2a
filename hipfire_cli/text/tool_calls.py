"""Find the tool calls in an answer as it streams. Qwen writes them as XML or as JSON, inside one tag."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hipfire_cli.text.reply import unfinished_at
from hipfire_cli.text.tool_values import properties, strict_json, typed

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallStream:
    """`push` the answer's text, then `finish`. The outcome never depends on where the text was cut.

    A call is given only once it is whole, so that one which is malformed can still be given as text.
    The white space around calls is dropped. `schemas` has the JSON schema of each tool's parameters.
    """

    def __init__(self, schemas: Mapping[str, object]) -> None:
        self._schemas = schemas
        self._held = ""
        self._searched = 0  # in the held text of an open call, for a closing tag that ends it
        self._after_call = False

    def push(self, text: str) -> list[str | ToolCall]:
        self._held += text
        return self._advance(final=False)

    def finish(self) -> list[str | ToolCall]:
        return self._advance(final=True)

    def _advance(self, final: bool) -> list[str | ToolCall]:
        found: list[str | ToolCall] = []
        while (start := self._held.find(OPEN_CALL)) >= 0:
            found += self._release(len(self._held[:start].rstrip()))
            start = self._held.index(OPEN_CALL) + len(OPEN_CALL)
            if calls := self._take_calls(start, final):
                found += calls
                self._after_call = True
            elif final:
                found += self._release(start)  # A later call may yet be sound.
            else:
                return found
            self._searched = 0
        if final:
            return found + self._release(len(self._held))
        return found + self._release(len(self._held[: unfinished_at(self._held, [OPEN_CALL])].rstrip()))

    def _take_calls(self, start: int, final: bool) -> list[ToolCall]:
        """An argument may itself spell the closing tag, and a reply may end without one."""
        while (end := self._held.find(CLOSE_CALL, max(start, self._searched))) >= 0 or final:
            calls = _parse(self._held[start : end if end >= 0 else None].strip(), self._schemas)
            if calls:
                self._held = self._held[end + len(CLOSE_CALL) :] if end >= 0 else ""
            if calls or end < 0:
                return calls
            self._searched = end + 1
        return []

    def _release(self, length: int) -> list[str]:
        text, self._held = self._held[:length], self._held[length:]
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        return [text] if text else []


def _parse(body: str, schemas: Mapping[str, object]) -> list[ToolCall]:
    """None at all, if any part is malformed."""
    try:
        if function := _FUNCTION.fullmatch(body):
            name = function[1].strip()
            return [ToolCall(name, _xml_arguments(function[2].strip(), schemas.get(name)))]
        parsed = strict_json(body)
        return [_json_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
    except ValueError:
        return []


def _xml_arguments(text: str, schema: object) -> dict[str, Any]:
    declared, values, at = properties(schema), {}, 0
    while at < len(text):
        parameter = _PARAMETER.match(text, at)
        if not parameter or parameter[1].strip() in values:
            raise ValueError("not a list of distinct parameters")
        # Only the line breaks that set a value apart are dropped: code needs the rest of its white space.
        values[parameter[1].strip()] = parameter[2].removeprefix("\n").removesuffix("\n")
        at = parameter.end()
    if any(f"\n<parameter={name}>" in text for name in declared.keys() - values.keys()):
        raise ValueError("a parameter was left open, and swallowed the next")
    return {name: typed(value, declared.get(name), schema) for name, value in values.items()}


def _json_call(call: object) -> ToolCall:
    if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    raise ValueError("not a name with arguments")

"""Tool calls: what a prompt says of tools, and how calls are found in an answer as it streams.

Qwen writes them as XML or as JSON, inside one tag.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hipfire_cli.text.messages import Message
from hipfire_cli.text.reply import unfinished_at

Tool = Mapping[str, Any]

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = (
    "These tools are available:\n{tools}\n\nTo use one, write its name and arguments like this, and its "
    f"result will be sent to you:\n{OPEN_CALL}\n"
    '{{"name": "...", "arguments": {{...}}}}'
    f"\n{CLOSE_CALL}"
)


def call_opening(name: str | None, *, xml: bool) -> str:
    """The start of a reply that has to be a call, of this tool if one is named."""
    if name is None:
        return f"{OPEN_CALL}\n"
    return f"{OPEN_CALL}\n" + (f"<function={name}>\n" if xml else f'{{"name": {_json(name)}, "arguments":')


def spelt_out(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The messages with tools, calls and results as plain text, for a template that knows no tools."""
    plain = [_plain(message) for message in messages]
    if tools:
        system = [str(plain.pop(0)["content"])] if plain[0]["role"] == "system" else []
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _plain(message: Mapping[str, Any]) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [
        f"{OPEN_CALL}\n{_json(call['function'])}\n{CLOSE_CALL}" for call in message.get("tool_calls", ())
    ]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# Templates write earlier calls with Python's spellings, and models follow them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class ToolCallParser:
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
        """Parse and consume the open call. An argument may spell the closing tag, and a reply may lack it."""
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
    """The calls in one tag, or none at all if any part is malformed."""
    try:
        if function := _FUNCTION.fullmatch(body):
            name = function[1].strip()
            return [ToolCall(name, _xml_arguments(function[2].strip(), schemas.get(name)))]
        parsed = _strict_json(body)
        return [_json_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
    except ValueError:
        return []


def _xml_arguments(text: str, schema: object) -> dict[str, Any]:
    declared, values, at = _properties(schema), {}, 0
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
        arguments = _strict_json(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    raise ValueError("not a name with arguments")


def _strict_json(text: str) -> Any:
    """Raises ValueError for whatever could not be written as JSON again. Strings may hold line breaks."""
    try:
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _properties(schema: object) -> Mapping[str, object]:
    found = schema.get("properties") if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def typed(text: str, schema: object, root: object) -> Any:
    """An XML argument's value: its text, unless that reads as another type that `schema` allows.

    A `$ref` starts at `root`.
    """
    try:
        value = _strict_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    allowed = _allowed_types(schema, root)
    if isinstance(value, float) and value.is_integer() and int in allowed and float not in allowed:
        return int(value)
    return value if not isinstance(value, str) and (type(value) in allowed or not allowed) else text


def _allowed_types(schema: object, root: object) -> set[type]:
    """The Python types that a JSON schema allows. Empty if it does not say."""
    allowed: set[type] = set()
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        allowed.update(kind for name in _listed(node, "type") for kind in _TYPES.get(str(name), ()))
        allowed.update(map(type, _listed(node, "enum")), [type(node["const"])] if "const" in node else [])
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(node, key)]
        pending += [_referred(str(path), root) for path in _listed(node, "$ref")]
    return allowed


def _listed(node: Mapping[str, object], key: str) -> list[object]:
    value = node.get(key, [])
    return value if isinstance(value, list) else [value]


def _referred(path: str, node: object) -> object:
    for key in path.split("/")[1:]:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number

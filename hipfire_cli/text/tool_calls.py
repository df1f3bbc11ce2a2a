"""Tool calls: what a prompt says of tools, and how calls are found in an answer as it streams.

Qwen writes them as XML or as JSON, inside one tag.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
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


def spelt_out(
    messages: Sequence[Message], tools: Sequence[Tool], mark: Callable[[str], str]
) -> list[Message]:
    """The messages with tools, calls and results as plain text, for a template that knows no tools.

    The wording is ours and stands in for a template's, so it goes through `mark`.
    """
    plain = [_plain(message, mark) for message in messages]
    if tools:
        system = [str(plain.pop(0)["content"])] if plain[0]["role"] == "system" else []
        instructions = mark(_INSTRUCTIONS).format(tools="\n".join(map(_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _plain(message: Mapping[str, Any], mark: Callable[[str], str]) -> Message:
    if message["role"] == "tool":
        wrapper = mark("<tool_response>\n{}\n</tool_response>")
        return {"role": "user", "content": wrapper.format(message["content"])}
    wrapper = mark(f"{OPEN_CALL}\n{{}}\n{CLOSE_CALL}")
    calls = [wrapper.format(_json(call["function"])) for call in message.get("tool_calls", ())]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_TAG = re.compile(f"{OPEN_CALL}|{CLOSE_CALL}")
# An argument may spell a tag, so a call that is not sound at one tag is read again up to the next. To keep
# that linear, all such readings together may cover this many times the answer's length.
_MOST_READINGS = 64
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
        self._held: list[str] = []
        self._tail = ""  # enough of the latest text to see a tag that is cut across pushes
        self._is_open = False
        self._searched = 0  # in the body of an open call, for a tag that ends it
        self._consumed = self._reread = 0  # characters
        self._after_call = False

    def push(self, text: str) -> list[str | ToolCall]:
        recent = self._tail + text
        self._held.append(text)
        self._tail = recent[1 - len(CLOSE_CALL) :]
        # What is held can be long, so it is looked at only if this text can change its meaning.
        undecided = not _TAG.search(recent) if self._is_open else recent.isspace()
        return [] if undecided else self._advance(final=False)

    def finish(self) -> list[str | ToolCall]:
        return self._advance(final=True)

    def _advance(self, final: bool) -> list[str | ToolCall]:
        found: list[str | ToolCall] = []
        held, at, self._is_open = "".join(self._held), 0, False
        while not self._is_open and (start := held.find(OPEN_CALL, at)) >= 0:
            before = held[at:start].rstrip()
            found += self._as_text(before)
            at, body = at + len(before), start + len(OPEN_CALL)
            if (read := self._read_calls(held, body, final)) is None:
                self._is_open = True
            else:
                calls, end = read
                found += calls or self._as_text(held[at:end])
                at, self._searched, self._after_call = end, 0, bool(calls)
        if not self._is_open:
            rest = held[at:]
            rest = rest if final else rest[: unfinished_at(rest, [OPEN_CALL])].rstrip()
            found += self._as_text(rest)
            at += len(rest)
        self._held, self._consumed = [held[at:]], self._consumed + at
        return found

    def _read_calls(self, held: str, body: int, final: bool) -> tuple[list[ToolCall], int] | None:
        """The calls whose text begins at `body`, and where to go on. None while more text could mend them.

        A reply may lack the closing tag. After a malformed call, a later one may yet be sound.
        """
        for tag in _TAG.finditer(held, body + self._searched):
            if tag[0] == CLOSE_CALL and (calls := _parse(held[body : tag.start()].strip(), self._schemas)):
                return calls, tag.end()
            self._searched = tag.end() - body
            if self._reread + self._searched > _MOST_READINGS * (self._consumed + tag.end()):
                return [], body
            self._reread += self._searched
        if not final:
            return None
        self._reread += len(held) - body
        calls = _parse(held[body:].strip(), self._schemas)
        return calls, len(held) if calls else body

    def _as_text(self, text: str) -> list[str]:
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

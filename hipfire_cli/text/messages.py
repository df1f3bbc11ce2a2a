"""Chat messages in OpenAI's format: checking them, and normalising them for a chat template."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice, takewhile

from hipfire_cli.errors import ContextError, UsageError

Message = Mapping[str, object]

SURROGATE = re.compile("[\ud800-\udfff]")  # half of a pair, which is no text
_TEXT_PARTS = ("text", "input_text", "output_text")
_MOST_MESSAGES = 1 << 16


def checked_messages(messages: object) -> list[Message]:
    """The messages, each with one string as its content. Unknown keys are left for the template."""
    if not isinstance(messages, Iterable) or isinstance(messages, str | bytes | Mapping):
        raise UsageError(f"The messages must be a list, but they are {_kind(messages)}.")
    listed = list(islice(messages, _MOST_MESSAGES + 1))
    if len(listed) > _MOST_MESSAGES:
        raise ContextError(f"There are more than {_MOST_MESSAGES:,} messages, which is the limit.")
    checked = [_checked(message, f"messages[{index}]") for index, message in enumerate(listed)]
    if not checked:
        raise UsageError("There are no messages.")
    return checked


def from_openai(sent: Sequence[Message]) -> list[Message]:
    """The messages under the names that templates know, with the system messages at their start joined."""
    messages: list[Message] = []
    for message in sent:
        reasoning = message.get("reasoning")
        renamed = {"reasoning_content": reasoning} if isinstance(reasoning, str) else {}
        role = "system" if message["role"] == "developer" else message["role"]
        messages.append({**renamed, **message, "role": role})
    system = [str(message["content"]) for message in takewhile(lambda m: m["role"] == "system", messages)]
    if len(system) > 1:
        messages[: len(system)] = [{"role": "system", "content": "\n\n".join(system)}]
    return messages


def _checked(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise UsageError(f"{where} must have a role and a content, but it is {_kind(message)}.")
    fields = {name: value for name, value in message.items() if value is not None}
    role = _text(fields.get("role"), f"{where}.role")
    content = fields.get("content", "" if role in ("assistant", "tool") else None)
    fields["content"] = _content(content, f"{where}.content")
    if "reasoning_content" in fields:
        _text(fields["reasoning_content"], f"{where}.reasoning_content")
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise UsageError(f"{where}.tool_calls must be a list, but it is {_kind(calls)}.")
    if calls:
        fields["tool_calls"] = [_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return fields


def _content(content: object, where: str) -> str:
    if isinstance(content, list | tuple):
        return "".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))
    return _text(content, where)


def _part(part: object, where: str) -> str:
    if not isinstance(part, Mapping):
        return _text(part, where)
    if (kind := part.get("type", "text")) not in _TEXT_PARTS:
        raise UsageError(f"{where} has the type {kind!r:.40}, but only text is supported.")
    return _text(part.get("text"), f"{where}.text")


def _call(call: object, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping)):
        raise UsageError(f"{where} must have a function with a name and arguments.")
    name = _text(function.get("name"), f"{where}.function.name")
    return {**call, "function": {"name": name, "arguments": _arguments(function.get("arguments") or {})}}


def _arguments(arguments: object) -> object:
    """A call's arguments as the mapping that templates want, even if the call was cut short."""
    parsed = arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}


def _text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{where} must be text, but it is {_kind(value)}.")
    return value


def _kind(value: object) -> str:
    return "missing" if value is None else f"of type {type(value).__name__}"

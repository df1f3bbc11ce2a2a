"""Chat messages in OpenAI's format: checking them, and normalising them for a chat template."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

from hipfire_cli.errors import UsageError

Message = Mapping[str, object]

_TEXT_PARTS = ("text", "input_text", "output_text")


def checked_messages(messages: object) -> list[Message]:
    """The messages, each with one string as its content. Unknown keys are left for the template."""
    if not isinstance(messages, Iterable) or isinstance(messages, str | bytes | Mapping):
        raise UsageError(f"The messages must be a list, but they are {_kind(messages)}.")
    checked = [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if not checked:
        raise UsageError("There are no messages.")
    return checked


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
    """Templates want a mapping. A call that was cut short must not make its whole conversation unusable."""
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

"""Chat messages in OpenAI's format: checking them, and normalising them for a chat template."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice, pairwise, takewhile
from typing import Any, cast

from hipfire_cli.errors import ContextError, UsageError

Message = Mapping[str, object]

SURROGATE = re.compile("[\ud800-\udfff]")  # half of a pair, which is no text
TOKEN_MARK = "\udc00"  # In a prompt it stands before each control or added token that is meant as one.
PICTURE_MARK = "\udc04"  # around a picture's number, where it belongs in a text
PICTURE = re.compile(f"{PICTURE_MARK}([0-9]+){PICTURE_MARK}")

# From a picture as it was sent, its place in the request and whether a tool returned it, to its mark.
Attach = Callable[[object, str, bool], str]

_PICTURE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_NO_RESULT = "No result was given."
_MOST_MESSAGES = 1 << 16


def checked_messages(messages: object, attach: Attach | None = None) -> list[Message]:
    """The messages, each with one string as its content. Unknown keys are left for the template.

    Without `attach`, content that has pictures is checked and stays in parts.
    """
    if not isinstance(messages, Iterable) or isinstance(messages, str | bytes | Mapping):
        raise UsageError(f"The messages must be a list, but they are {_kind(messages)}.")
    listed = list(islice(messages, _MOST_MESSAGES + 1))
    if len(listed) > _MOST_MESSAGES:
        raise ContextError(f"There are more than {_MOST_MESSAGES:,} messages, which is the limit.")
    checked = [_checked(message, f"messages[{index}]", attach) for index, message in enumerate(listed)]
    if not checked:
        raise UsageError("There are no messages.")
    return checked


def joined(texts: Iterable[object]) -> str:
    """Texts as one, in which they stay apart."""
    return "\n\n".join(filter(None, map(str, texts)))


def calls_of(message: Message) -> list[Any]:
    return cast(list[Any], message.get("tool_calls", []))


def from_openai(sent: Sequence[Message]) -> list[Message]:
    """The messages as templates expect them: under the names that they know, with the system messages at the
    start joined, and with results in the order of their calls.
    """
    messages: list[Message] = []
    for message in sent:
        reasoning = message.get("reasoning")
        renamed = {"reasoning_content": reasoning} if isinstance(reasoning, str) else {}
        role = "system" if message["role"] == "developer" else message["role"]
        messages.append({**renamed, **message, "role": role})
    system = [str(message["content"]) for message in takewhile(lambda m: m["role"] == "system", messages)]
    if len(system) > 1:
        messages[: len(system)] = [{"role": "system", "content": joined(system)}]
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for start, end in reversed(list(pairwise([*starts, len(messages)]))):
        if calls_of(messages[start]):
            messages[start:end] = _paired(messages[start], messages[start + 1 : end])
    return messages


def _paired(turn: Message, following: list[Message]) -> list[Message]:
    """A turn with calls, a result for each in order, and the rest. Few templates show the ids that pair them.

    A result without a call's id answers the first call that has no other.
    """
    calls = calls_of(turn)
    if len({str(call["id"]) for call in calls if "id" in call}) < len(calls):
        calls = [{**call, "id": f"call_{index}"} for index, call in enumerate(calls)]
    places = {str(call["id"]): index for index, call in enumerate(calls)}
    answered = [
        places.get(str(each.get("tool_call_id"))) if each["role"] == "tool" else None for each in following
    ]
    free = iter(sorted(set(places.values()) - set(answered)))
    results: dict[int, list[Message]] = {}
    others: list[Message] = []
    for message, place in zip(following, answered, strict=True):
        place = next(free, None) if place is None and message["role"] == "tool" else place
        (others if place is None else results.setdefault(place, [])).append(message)
    ordered = [results.get(place, [{"content": _NO_RESULT}]) for place in range(max(results, default=-1) + 1)]
    paired = [
        {
            **given[0],
            "role": "tool",
            "tool_call_id": call["id"],
            "content": joined(each["content"] for each in given),
        }
        for call, given in zip(calls, ordered, strict=False)
    ]
    return [{**turn, "tool_calls": calls}, *paired, *others]


def merged_replies(messages: list[Message]) -> list[Message]:
    """Joins an assistant's text to its next message, if no other comes between."""
    merged: list[Message] = []
    texts: list[Message] = []
    for message, following in pairwise([*messages, {"role": None}]):
        if message["role"] == following["role"] == "assistant" and not calls_of(message):
            texts.append(message)
        elif texts:
            parts, texts = [*texts, message], []
            names = [name for name in ("content", "reasoning_content") if any(name in part for part in parts)]
            merged.append(
                {**message, **{name: joined(part.get(name, "") for part in parts) for name in names}}
            )
        else:
            merged.append(message)
    return merged


def _checked(message: object, where: str, attach: Attach | None) -> Message:
    if not isinstance(message, Mapping):
        raise UsageError(f"{where} must have a role and a content, but it is {_kind(message)}.")
    fields = {name: value for name, value in message.items() if value is not None}
    role = _text(fields.get("role"), f"{where}.role")
    content = fields.get("content", "" if role in ("assistant", "tool") else None)
    marker = (attach or (lambda *_: "")) if role in ("user", "tool") else None
    text = text_of(content, f"{where}.content", of_a_tool=role == "tool", attach=marker)
    fields["content"] = content if has_pictures(content) and not attach else text
    if "reasoning_content" in fields:
        _text(fields["reasoning_content"], f"{where}.reasoning_content")
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise UsageError(f"{where}.tool_calls must be a list, but it is {_kind(calls)}.")
    if calls:
        fields["tool_calls"] = [_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return fields


def has_pictures(content: object) -> bool:
    return isinstance(content, list | tuple) and any(map(_is_picture, content))


def _is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PICTURE_PARTS


def left_out(noun: str) -> str:
    return f"[The tool's {noun} was left out, since only text can be shown here.]"


def text_of(content: object, where: str, *, of_a_tool: bool = False, attach: Attach | None = None) -> str:
    """Parts as one text. What else a tool returned is replaced, as nobody can take it back."""
    if not isinstance(content, list | tuple):
        return _text(content, where)
    parts = [_part(part, f"{where}[{index}]", of_a_tool, attach) for index, part in enumerate(content)]
    runs = groupby(parts, lambda part: part.startswith(PICTURE_MARK))
    return "".join("".join(run) if are_pictures else joined(run) for are_pictures, run in runs)


def _part(part: object, where: str, of_a_tool: bool, attach: Attach | None) -> str:
    if not isinstance(part, Mapping):
        return _text(part, where)
    if (kind := part.get("type", "text")) in _TEXT_PARTS:
        return _text(part.get("text", part.get("refusal")), f"{where}.text")
    if attach and _is_picture(part):
        return attach(_source(part), where, of_a_tool)
    if of_a_tool:
        return left_out(next((word for word in ("image", "audio", "video") if word in str(kind)), "file"))
    if _is_picture(part):
        raise UsageError(f"{where} is a picture, and only a user or a tool can send one.")
    raise UsageError(f"{where} has the type {kind!r:.40}, but only text and pictures are supported.")


def _source(part: Mapping[Any, Any]) -> object:
    """A picture's bytes, path or URL, from its part in any of the APIs."""
    source = next((part[key] for key in ("image_url", "image", "source", "url") if key in part), None)
    if not isinstance(source, Mapping):
        return source
    return f"data:;base64,{source.get('data')}" if source.get("type") == "base64" else source.get("url")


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
    if PICTURE_MARK in value:
        raise UsageError(f"{where} is not valid Unicode.")
    return value


def _kind(value: object) -> str:
    return "missing" if value is None else f"of type {type(value).__name__}"

"""Repairs of a conversation that its chat template would refuse, or would not show whole and in order.

Each has a probe: a short conversation with numbered texts. A template gets the repair only if it then accepts
the probe, or shows all its texts in order. That is found out when a request first needs to know.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from hipfire_cli.errors import HipfireError
from hipfire_cli.text.chat_template import ChatTemplate
from hipfire_cli.text.formats.base import Mark
from hipfire_cli.text.messages import PICTURE, Message, calls_of, joined, merged_replies
from hipfire_cli.text.schemas import Schema
from hipfire_cli.text.tool_values import as_json

_SHORT_ID = 9  # characters, which some templates insist on
_PLACE = "\udc02"  # around a message's number in its call's name, to find the call in the prompt
_NUMBERED = re.compile(r"probe\dx")
_INSTRUCTIONS = (
    "These tools are available:\n{tools}\n\nTo use one, write its name and arguments like this, and its "
    'result will be sent to you:\n<tool_call>\n{{"name": "...", "arguments": {{...}}}}\n</tool_call>'
)


class _Writer(NamedTuple):
    """What a repair needs to write markup. Wording of ours stands in for a template's, so it is marked."""

    template: ChatTemplate
    mark: Mark


def _said(role: str, content: object) -> dict[str, object]:
    return {"role": role, "content": content}


def _later_system_as_user(messages: list[Message], _: _Writer) -> list[Message]:
    return [
        {**message, "role": "user"} if index and message["role"] == "system" else message
        for index, message in enumerate(messages)
    ]


def _first_system_as_user(messages: list[Message], _: _Writer) -> list[Message]:
    return [{**messages[0], "role": "user"}, *messages[1:]] if messages[0]["role"] == "system" else messages


def _result_as_user(message: Message, writer: _Writer) -> Message:
    return _said("user", writer.mark("<tool_response>\n{}\n</tool_response>").format(message["content"]))


def _stray_results_as_user(messages: list[Message], writer: _Writer) -> list[Message]:
    repaired, awaited = [], 0
    for message in messages:
        awaited = awaited - 1 if message["role"] == "tool" else len(calls_of(message))
        repaired.append(_result_as_user(message, writer) if awaited < 0 else message)
    return repaired


def _results_as_user(messages: list[Message], writer: _Writer) -> list[Message]:
    return [_result_as_user(each, writer) if each["role"] == "tool" else each for each in messages]


def _one_call_a_turn(messages: list[Message], _: _Writer) -> list[Message]:
    repaired: list[Message] = []
    waiting: list[Message] = []  # calls, the next one last
    for message in messages:
        if message["role"] != "tool":
            repaired += waiting[::-1]
            calls = calls_of(message)
            waiting = [{**_said("assistant", ""), "tool_calls": [call]} for call in calls[:0:-1]]
            message = {**message, "tool_calls": calls[:1]} if waiting else message
        elif waiting and repaired[-1]["role"] == "tool":
            repaired.append(waiting.pop())
        repaired.append(message)
    return repaired + waiting[::-1]


def _reasoning_as_text(messages: list[Message], writer: _Writer) -> list[Message]:
    form, (token, opening, closing, gap, *_) = writer.template.format, writer.template.format.reasoning
    wrapper = writer.mark(f"{opening}{gap[:1]}{{}}{gap[:1]}{closing}{gap}{{}}")
    return [
        _said("assistant", wrapper.format(message["reasoning_content"], message["content"]))
        | {key: message[key] for key in message.keys() & {"tool_calls"}}
        if message.get("reasoning_content")
        and (form.keeps_reasoning or calls_of(message))
        and token in writer.template.source
        else message
        for message in messages
    ]


def _calls_as_text(messages: list[Message], writer: _Writer) -> list[Message]:
    form = writer.template.call_format

    def written(message: Message) -> Message:
        text, calls = str(message["content"]), [call["function"] for call in calls_of(message)]
        gap = form.between_calls * bool(text and not text.endswith("\n"))
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": text + gap + form.write_calls(calls, writer.mark)}

    return [written(message) if calls_of(message) else message for message in messages]


def _text_in_a_turn_of_its_own(messages: list[Message], _: _Writer) -> list[Message]:
    return [
        part
        for message in messages
        for part in (
            [_said("assistant", message["content"]), {**message, "content": ""}]
            if message["content"] and calls_of(message)
            else [message]
        )
    ]


def _text_put_in_later(messages: list[Message], _: _Writer) -> list[Message]:
    """Hides the text that comes before calls from the template. `_put_in` finds its place in the prompt."""
    repaired = list(messages)
    for index, message in enumerate(messages):
        if message["content"] and (calls := calls_of(message)):
            function = {
                **calls[0]["function"],
                "name": f"{_PLACE}{index}{_PLACE}{calls[0]['function']['name']}",
            }
            tagged = [{**calls[0], "function": function}, *calls[1:]]
            repaired[index] = {
                **message,
                "content": "",
                "tool_calls": tagged,
                _PLACE: (index, message["content"]),
            }
    return repaired


def _put_in(prompt: str, messages: list[Any], opening: str) -> str:
    hidden = dict(message[_PLACE] for message in messages if _PLACE in message)
    pieces = prompt.split(_PLACE) if hidden else [prompt]
    for at in range(1, len(pieces), 2):
        before, found, after = pieces[at - 1].rpartition(opening)
        text, pieces[at] = hidden.pop(int(pieces[at]), ""), ""
        pieces[at - 1] = before + text + found + after if found else after
    return "".join(pieces)


def _a_user_turn_first(messages: list[Message], _: _Writer) -> list[Message]:
    first = int(messages[0]["role"] == "system")
    if any(message["role"] == "user" for message in messages[first : first + 1]):
        return messages
    return [*messages[:first], _said("user", ""), *messages[first:]]


def _a_user_turn(messages: list[Message], writer: _Writer) -> list[Message]:
    return (
        messages if any(each["role"] == "user" for each in messages) else _a_user_turn_first(messages, writer)
    )


def _alternating(messages: list[Message], _: _Writer) -> list[Message]:
    """Makes the user's turns and the replies alternate. Calls and their results count as neither."""

    def joined_runs(kept: list[Message]) -> Iterator[Message]:
        for is_user, run in groupby(kept, lambda message: message["role"] == "user"):
            same = list(run)
            yield from [_said("user", joined(each["content"] for each in same))] if is_user else same

    said = [each for each in messages if each["role"] != "assistant" or each["content"] or calls_of(each)]
    repaired, users_turn = list[Message](), True
    for message in joined_runs(merged_replies(said)):
        is_user = message["role"] == "user"
        if message["role"] == "assistant" and users_turn:
            repaired.append(_said("user", ""))
        elif is_user and not users_turn:
            repaired.append(_said("assistant", " "))  # An empty one is refused too.
        if is_user or message["role"] == "assistant":
            users_turn = not (is_user or calls_of(message))
        repaired.append(message)
    return repaired or messages


def _short_call_ids(messages: list[Message], _: _Writer) -> list[Message]:
    def short(entry: Any, key: str) -> Any:
        if re.fullmatch(f"[a-zA-Z0-9]{{{_SHORT_ID}}}", given := str(entry.get(key))):
            return entry
        return {**entry, key: hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID]}

    return [
        short(message, "tool_call_id")
        if message["role"] == "tool"
        else {**message, "tool_calls": [short(call, "id") for call in calls]}
        if (calls := calls_of(message))
        else message
        for message in messages
    ]


def _text_as_parts(messages: list[Message], _: _Writer) -> list[Message]:
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _with_picture_parts(message: Any, marks: list[str]) -> Any:
    """A user's message with a part for each picture, whose `marks` are added to the list."""
    text = content if isinstance(content := message["content"], str) else content[0]["text"]
    if message["role"] != "user" or not PICTURE.search(text):
        return message
    marks += (found[0] for found in PICTURE.finditer(text))
    pieces = enumerate(PICTURE.split(text))
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": each} for at, each in pieces if each]
    return {**message, "content": parts}


def _probe(*turns: str) -> list[Message]:
    """A conversation of these roles. `call` and `thought` are parts of an assistant's turn, joined by `+`."""
    numbers, messages, ids = (f"probe{number}x" for number in range(10)), list[Message](), list[str]()
    for turn in turns:
        message: dict[str, Any] = {
            "role": turn if turn in ("system", "user", "tool") else "assistant",
            "content": "",
        }
        for part in turn.split("+"):
            if part.endswith("call"):
                ids.append(f"call_{len(messages)}_{len(ids)}_of_a_probe")
                name = next(numbers) if part == "call" else "probe"
                function = {"name": name, "arguments": {"text": name}}
                message.setdefault("tool_calls", []).append(
                    {"id": ids[-1], "type": "function", "function": function}
                )
            else:
                message["reasoning_content" if part == "thought" else "content"] = next(numbers)
        messages.append(message | ({"tool_call_id": ids.pop(0) if ids else "none"} if turn == "tool" else {}))
    return messages


_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}},
    },
}
# In the order in which they are made. A probe may count on the repairs after its own.
_REPAIRS: list[tuple[Callable[[list[Message], _Writer], list[Message]], list[Message]]] = [
    (_later_system_as_user, _probe("user", "text", "user", "system", "text", "system", "user")),
    (_first_system_as_user, _probe("system", "user", "text", "user")),
    (_stray_results_as_user, _probe("user", "tool")),
    (_one_call_a_turn, _probe("user", "any call+any call", "tool", "tool")),
    (_reasoning_as_text, _probe("user", "thought+call", "tool")),
    (_calls_as_text, _probe("user", "call", "tool")),
    (_results_as_user, _probe("user", "any call", "tool")),
    (_text_in_a_turn_of_its_own, _probe("user", "text+call", "tool")),
    (_a_user_turn_first, _probe("call", "tool", "user")),
    (_a_user_turn, _probe("system")),
    (_alternating, _probe("user", "user")),
    (_text_put_in_later, _probe("user", "text+call", "tool")),
    (_short_call_ids, _probe("user", "any call", "tool")),
    (_text_as_parts, _probe("user")),
]


class Repairs:
    """Renders conversations through one template, with the repairs that it needs. Any thread may use it.

    `placeholder` is what the template should write for a picture.
    """

    def __init__(self, template: ChatTemplate, placeholder: str = "") -> None:
        self._template, self._placeholder = template, placeholder
        self._needed: dict[int, bool] = {}

    def render(self, messages: list[Message], tools: Sequence[Schema], mark: Mark, **options: Any) -> str:
        """The prompt. The `options` are those of `ChatTemplate.render`."""
        writer = _Writer(self._template, mark)
        if not self._template.takes_tools:
            messages = _with_tools_as_text(messages, tools, writer)

        def render(sent: list[Message], declared: Sequence[Schema]) -> str:
            return self._render(sent, 0, writer, tools=declared or None, **options)

        return self._template.call_format.render(messages, tools, render, mark)

    def _render(self, messages: list[Message], first: int, writer: _Writer, **options: Any) -> str:
        for index, (repair, _) in list(enumerate(_REPAIRS))[first:]:
            if self._needed.get(index, True) and (repaired := repair(messages, writer)) != messages:
                messages = repaired if self._needs(index) else messages
        sent = [{key: each[key] for key in each if key != _PLACE} for each in messages]
        opening = writer.mark(self._template.call_format.call_tokens[0])
        return _put_in(self._with_pictures(sent, writer, options), messages, opening)

    def _with_pictures(self, messages: Sequence[Message], writer: _Writer, options: dict[str, Any]) -> str:
        """Lets the template place a user's pictures. If it cannot, their marks pass through it as text."""
        marks: list[str] = []
        as_parts = [_with_picture_parts(message, marks) for message in messages]
        if marks:
            with suppress(HipfireError):
                pieces = self._template.render(as_parts, **options).split(writer.mark(self._placeholder))
                if len(pieces) == len(marks) + 1:
                    return "".join(map(str.__add__, pieces, [*marks, ""]))
        return self._template.render(messages, **options)

    def _needs(self, index: int) -> bool:
        if index not in self._needed:
            repair, probe = _REPAIRS[index]
            repaired = repair(probe, _Writer(self._template, str))
            self._needed[index] = (grade := self._grade(probe, index)) < 2 and grade < self._grade(
                repaired, index
            )
        return self._needed[index]

    def _grade(self, probe: list[Message], index: int) -> int:
        """0 if the template refuses the probe, 2 if it shows it whole and in order, and else 1."""
        tools = [_PROBE_TOOL] if self._template.takes_tools else None
        try:
            prompt = self._render(probe, index + 1, _Writer(self._template, str), tools=tools)
        except HipfireError:
            return 0
        texts = sorted(set(_NUMBERED.findall(json.dumps(probe))))
        return 1 + (list(dict.fromkeys(_NUMBERED.findall(prompt))) == texts)


def _with_tools_as_text(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], writer: _Writer
) -> list[Message]:
    plain = _results_as_user(_calls_as_text(messages, writer), writer)
    if not tools:
        return plain
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    instructions = writer.mark(_INSTRUCTIONS).format(tools="\n".join(map(as_json, tools)))
    return [_said("system", joined([*system, instructions])), *plain]

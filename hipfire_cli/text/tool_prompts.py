"""Prompt text for tool calling: the start of a forced call, and a fallback for templates without tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hipfire_cli.text.messages import Message
from hipfire_cli.text.tool_calls import CLOSE_CALL, OPEN_CALL

Tool = Mapping[str, Any]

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

"""A request's tools: how the model may call them, and what a prompt says of them if its template cannot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hipfire_cli.text.messages import Message
from hipfire_cli.text.reply_tags import QWEN_TAGS
from hipfire_cli.text.tool_values import as_json

CallForm = Literal["xml", "json", "bare", "gemma"]  # the first two inside Qwen's tag
Tool = Mapping[str, Any]

OPEN_CALL, CLOSE_CALL = QWEN_TAGS.of_calls
_INSTRUCTIONS = (
    "These tools are available:\n{tools}\n\nTo use one, write its name and arguments like this, and its "
    f"result will be sent to you:\n{OPEN_CALL}\n"
    '{{"name": "...", "arguments": {{...}}}}'
    f"\n{CLOSE_CALL}"
)


@dataclass(frozen=True)
class ToolUse:
    """`schemas` has the JSON schema of each tool's parameters. A `single` reply has one call at most."""

    schemas: Mapping[str, object]
    form: CallForm = "json"
    strict: frozenset[str] = frozenset()
    required: bool = False
    only: str | None = None  # the tool that must be called
    single: bool = False
    constrained: bool = False  # a grammar enforces the calls

    @property
    def callable(self) -> Mapping[str, object]:
        return {self.only: self.schemas[self.only]} if self.only else self.schemas


def spelt_out(
    messages: Sequence[Message], tools: Sequence[Tool], mark: Callable[[str], str]
) -> list[Message]:
    """The messages with tools, calls and results as plain text, for a template that knows no tools.

    The wording is ours and stands in for a template's, so it goes through `mark`.
    """
    plain = [_plain(message, mark) for message in messages]
    if tools:
        system = [str(plain.pop(0)["content"])] if plain[0]["role"] == "system" else []
        instructions = mark(_INSTRUCTIONS).format(tools="\n".join(map(as_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _plain(message: Mapping[str, Any], mark: Callable[[str], str]) -> Message:
    if message["role"] == "tool":
        wrapper = mark("<tool_response>\n{}\n</tool_response>")
        return {"role": "user", "content": wrapper.format(message["content"])}
    wrapper = mark(f"{OPEN_CALL}\n{{}}\n{CLOSE_CALL}")
    calls = [wrapper.format(as_json(call["function"])) for call in message.get("tool_calls", ())]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}

"""From a chat request's messages and thinking switches to the text of its prompt."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from hipfire_cli.engine.options import Options
from hipfire_cli.engine.runtime import Runtime
from hipfire_cli.errors import UsageError
from hipfire_cli.server.errors import invalid, unsupported
from hipfire_cli.server.parameters import Body, field
from hipfire_cli.server.tools import Toolbox
from hipfire_cli.text.messages import Message, checked_messages
from hipfire_cli.text.reply import CLOSE_REASONING, opens_reasoning
from hipfire_cli.text.tool_prompts import call_opening

CHAT_PARAMETERS = frozenset(
    [
        *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
        *("think", "enable_thinking", "thinking", "reasoning", "reasoning_effort"),
    ]
)

_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
# OpenAI has more levels than Flash-Next's template takes.
_NEAREST_EFFORT = {"minimal": "low", "high": "xhigh", "max": "xhigh"}


def with_thinking(body: Body, options: Options) -> Options:
    """Every server spells these two settings differently, and so do the clients that were made for each."""
    template, thinking, reasoning = (
        field(body, name, dict) or {} for name in ("chat_template_kwargs", "thinking", "reasoning")
    )
    if thinking.get("budget_tokens") or reasoning.get("max_tokens"):
        budget = "thinking.budget_tokens" if thinking.get("budget_tokens") else "reasoning.max_tokens"
        raise unsupported(budget, "Use reasoning_effort.")
    effort = (
        field(body, "reasoning_effort", str)
        or field(reasoning, "effort", str, "reasoning")
        or field(template, "reasoning_effort", str, "chat_template_kwargs")
    )
    kind = field(thinking, "type", str, "thinking")
    switches = [
        field(body, "think", bool),
        field(body, "enable_thinking", bool),
        field(template, "enable_thinking", bool, "chat_template_kwargs"),
        field(reasoning, "enabled", bool, "reasoning"),
        kind != "disabled" if kind else None,
        effort != "none" if effort else None,
    ]
    think = next((switch for switch in switches if switch is not None), options.think)
    effort = None if effort == "none" else effort or options.reasoning_effort
    return replace(options, think=think, reasoning_effort=effort)


def prompt_of(runtime: Runtime, body: Body, options: Options, toolbox: Toolbox) -> tuple[str, str]:
    """The prompt, and the opening of the reply with which it ends."""
    messages, variables = _messages(body), body.get("chat_template_kwargs") or {}
    if messages[0]["role"] == "system":
        options = replace(options, system=None)
    text = _rendered(runtime, messages, options, toolbox, variables)
    if not toolbox.required:
        return text, ""
    if opens_reasoning(text):
        text += f"\n{CLOSE_REASONING}\n\n"
    opening = call_opening(toolbox.named, xml=runtime.template.writes_xml_calls)
    return text + opening, opening


def _rendered(
    runtime: Runtime,
    messages: list[Message],
    options: Options,
    toolbox: Toolbox,
    variables: Mapping[str, object],
) -> str:
    """What OpenAI allows and the template refuses is put in the nearest form that it takes."""
    effort = options.reasoning_effort
    nearest = replace(options, reasoning_effort=_NEAREST_EFFORT.get(effort or "", effort))
    one_system = [
        {**message, "role": "user"} if index and message["role"] == "system" else message
        for index, message in enumerate(messages)
    ]
    for attempt in (messages, options), (messages, nearest), (one_system, options):
        with suppress(UsageError):
            return runtime.render(*attempt, toolbox.tools, variables)
    return runtime.render(one_system, nearest, toolbox.tools, variables)


def _messages(body: Body) -> list[Message]:
    """Templates take one system message, so those at the start are joined."""
    try:
        checked = checked_messages(body.get("messages"))
    except UsageError as error:
        raise invalid("messages", f"is not valid: {str(error).rstrip('.')}") from None
    messages: list[Message] = []
    for index, message in enumerate(checked):
        if message["role"] not in _ROLES:
            raise invalid(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
        reasoning = message.get("reasoning")
        renamed = {"reasoning_content": reasoning} if isinstance(reasoning, str) else {}
        messages.append({**renamed, **message, "role": _ROLES[str(message["role"])]})
    system = [str(message["content"]) for message in takewhile(lambda m: m["role"] == "system", messages)]
    if len(system) > 1:
        messages[: len(system)] = [{"role": "system", "content": "\n\n".join(system)}]
    return messages

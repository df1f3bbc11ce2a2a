"""The slash commands."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hipfire_cli.engine import Options
from hipfire_cli.engine.overrides import NAMES, option_name, override
from hipfire_cli.errors import UsageError

if TYPE_CHECKING:
    from hipfire_cli.cli.chat.session import Session

SETTINGS = tuple(name for name in NAMES if name != "raw")

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)  # so that /etc/hosts is a message
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}
_SWITCH_WORDS = {"on": True, "off": False}
_KEYS = {
    "Alt-Enter, Ctrl-J": "Start a new line",
    "Up, Ctrl-R": "Recall or search what you typed",
    "Ctrl-C": "Stop the reply, or clear the line",
    "Ctrl-D": "Leave",
}


class Leave(Exception):
    """The user is done."""


class Command(NamedTuple):
    action: Callable[["Session", str], None]
    arguments: str
    help: str


def is_command(entry: str) -> bool:
    return bool(_COMMAND.fullmatch(entry))


def obey(session: "Session", entry: str) -> None:
    name, *rest = entry.strip().split(maxsplit=1)
    command = COMMANDS.get(_ALIASES.get(name, name))
    if command is None:
        raise UsageError(f"{name} is not a command; see /help. To send it as a message, start with a space.")
    if rest and not command.arguments:
        raise UsageError(f"{name} takes nothing after it.")
    command.action(session, "".join(rest))


def _help(session: "Session", _: str) -> None:
    usages = {f"{name} {command.arguments}": command.help for name, command in COMMANDS.items()}
    session.screen.table(usages | _KEYS)


def _clear(session: "Session", _: str) -> None:
    session.conversation.keep(0)
    session.screen.inform("The conversation starts afresh.")


def _last_question(session: "Session") -> str:
    if not session.conversation.turns:
        raise UsageError("There is no exchange yet.")
    return session.conversation.turns[-1].question


def _retry(session: "Session", _: str) -> None:
    session.answer(_last_question(session), replace_last=True)


def _undo(session: "Session", _: str) -> None:
    question = _last_question(session)
    session.conversation.keep(len(session.conversation.turns) - 1)
    session.screen.inform(f"Took back {question!r:.60} and its reply.")


def _set(session: "Session", text: str) -> None:
    conversation, names = session.conversation, SETTINGS
    options = conversation.options
    if text:
        spelling, *value = text.split(maxsplit=1)
        name = option_name(spelling.lstrip("-").replace("-", "_"))
        if name not in SETTINGS:
            raise UsageError(f"A conversation cannot use {name}.")
        options, names = replace(options, **{name: getattr(Options(), name)}), (name,)
        if value:
            options = override(options, {name: _value(name, value[0])})
    filled = conversation.configure(options)
    session.screen.table({name: _spelt(getattr(filled, name)) for name in names})


def _value(name: str, text: str) -> object:
    """JSON, or else bare text."""
    if name == "system" or (name == "stop" and not text.startswith(('"', "["))):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text if name == "spec" else _SWITCH_WORDS.get(text, text)


def _spelt(value: object) -> str:
    return "default" if value is None else json.dumps(value, ensure_ascii=False)


def _save(session: "Session", name: str) -> None:
    if not name:
        raise UsageError("/save needs a file name, as in /save chat.md")
    sections = [("System", session.conversation.options.system)]
    for turn in session.conversation.turns:
        sections += [("User", turn.question), ("Reasoning", turn.reasoning), ("Assistant", turn.answer)]
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(f"## {title}\n\n{text}\n" for title, text in sections if text))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Save under another name.") from None
    session.screen.inform(f"Saved to {path}")


def _exit(session: "Session", _: str) -> None:
    raise Leave


COMMANDS = {
    "/clear": Command(_clear, "", "Start a new conversation"),
    "/retry": Command(_retry, "", "Answer the last message again"),
    "/undo": Command(_undo, "", "Take back the last exchange"),
    "/set": Command(_set, "[NAME [VALUE]]", "Show, reset or change settings, as in /set think off"),
    "/save": Command(_save, "FILE", "Write the conversation as Markdown"),
    "/help": Command(_help, "", "Show this"),
    "/exit": Command(_exit, "", "Leave"),
}

"""The chat's read-eval-print loop, and its slash commands."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sized
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from hipfire_cli.cli.chat.screen import Screen, Stopped
from hipfire_cli.cli.chat.transcript import from_markdown, save
from hipfire_cli.cli.flags import REPLY
from hipfire_cli.cli.prompt_input import STDIN, open_input, read_picture, read_text
from hipfire_cli.cli.terminal import print_json
from hipfire_cli.engine import Options, Result
from hipfire_cli.engine.conversation import Conversation, Turn
from hipfire_cli.errors import ContextError, ModelError, UsageError
from hipfire_cli.request.chat_request import as_whole
from hipfire_cli.request.options import CONSTRAINTS, flag_name, override
from hipfire_cli.text.prompt_file import decode_lines

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)  # so that /etc/hosts is a message
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}
_SWITCH_WORDS = {"on": True, "off": False}
_KEYS = {
    "Alt-Enter, Ctrl-J": "Start a new line",
    "Up, Ctrl-R": "Recall or search what you typed",
    "Ctrl-C": "Stop the reply, or clear the line",
    "Ctrl-D": "Leave",
}


@dataclass
class Session:
    """One chat: each entry is a slash command to run or a message to answer."""

    conversation: Conversation
    screen: Screen
    as_json: bool
    attached: list[str] = field(default_factory=list)  # for the next message
    pictures: list[bytes] = field(default_factory=list)  # likewise

    def attach_picture(self, picture: bytes) -> None:
        """Adds it to the next message, if the model can read it."""
        trial = Turn("?", pictures=(*self.pictures, picture))
        self.conversation.engine.check([trial.message], self.conversation.options)
        self.pictures.append(picture)

    def resume(self, system: str | None, turns: list[Turn]) -> None:
        """Goes on from a saved conversation. A system message that is set already stays."""
        conversation = self.conversation
        if conversation.options.system is None:
            conversation.configure(replace(conversation.options, system=system))
        conversation.turns, conversation.forgotten = turns, 0
        self.screen.inform(f"Resumed {len(turns)} exchange{'s' * (len(turns) != 1)}.")

    def run(self, history_folder: Path | None) -> int:
        """Chat until the input ends. The exit status is a script's first failure, and 0 for a person."""
        if not self.screen.interactive:
            lines = decode_lines(open_input(STDIN), self.screen.warn)
            return self._handle(line.rstrip("\n") if isinstance(line, str) else line for line in lines)
        from hipfire_cli.cli.chat.editor import typed_entries

        self.screen.inform("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        idle = self.conversation.engine.catch_up
        with closing(typed_entries(history_folder, self.screen, _completions, idle)) as entries:
            self._handle(entries)
        return 0

    def _handle(self, entries: Iterable[str | UsageError]) -> int:
        status = 0
        for entry in entries:
            try:
                if isinstance(entry, UsageError):
                    raise entry
                if _COMMAND.fullmatch(entry):
                    _run_command(self, entry)
                elif entry.strip():
                    self._send(entry)
            except _Exit:
                break
            except (UsageError, ModelError) as error:
                kept = isinstance(error, ContextError) and self.screen.interactive
                self.screen.line(f"error: {error}{' The up arrow brings it back.' * kept}", "red")
                if self.as_json:
                    print_json({"error": {"code": error.code, "message": str(error)}})
                status = status or error.exit_code
            except KeyboardInterrupt:
                if not self.screen.interactive:
                    raise
        if self.pictures:
            self.screen.warn(f"No message followed the last {_counted(self.pictures)}.")
        return status

    def _send(self, entry: str) -> None:
        turn = Turn("\n\n".join([entry, *self.attached]), pictures=tuple(self.pictures))
        self.attached, self.pictures = [], []
        try:
            self.answer(turn)
        finally:
            if turn.pictures and not any(kept is turn for kept in self.conversation.turns):
                self.screen.warn(f"The message's {_counted(turn.pictures)} went with it. Use /image again.")

    def answer(self, turn: Turn, *, replace_last: bool = False) -> None:
        conversation, screen = self.conversation, self.screen
        forgotten = conversation.forgotten
        try:
            with screen.replying(), closing(conversation.reply(turn, replace_last=replace_last)) as pieces:
                for piece in pieces:
                    if not self.as_json:
                        (screen.answer if piece.kind == "answer" else screen.reasoning)(piece.text)
                    screen.check_stop()
        except Stopped:
            screen.inform("Stopped." if turn.answer or turn.reasoning else "Stopped, and nothing was added.")
        if self.as_json:
            stopped = {"text": turn.answer, "reasoning": turn.reasoning, "finish_reason": "interrupted"}
            print_json(asdict(turn.result) if turn.result else stopped)
        if conversation.forgotten > forgotten:
            screen.warn(
                f"The context is full, so the model no longer sees the first {conversation.forgotten} of "
                f"{len(conversation.turns)} exchanges. /save still writes them all."
            )
        if turn.result:
            self._report(turn.result)

    def _report(self, result: Result) -> None:
        count, context = len(result.token_ids), self.conversation.engine.context
        if result.finish_reason == "length" and count == result.settings["max_tokens"]:
            self.screen.warn(f"The reply was cut short at {count} tokens. /set max_tokens raises the limit.")
        elif result.finish_reason == "length":
            self.screen.warn(f"The reply was cut short by the context of {context} tokens. -c raises it.")
        elif not (result.text or result.reasoning):
            self.screen.warn("The answer is empty. /retry asks again.")
        self.screen.inform(
            f"{count} tokens at {result.timings.decode_tok_s:.1f} tok/s | "
            f"prompt {result.prompt_tokens}, {result.cached_tokens} cached | "
            f"context {(result.prompt_tokens + count) / context:.0%} full"
        )


class _Exit(Exception):
    """The user is done."""


class _SlashCommand(NamedTuple):
    action: Callable[[Session, str], None]
    arguments: str
    help: str


def _counted(pictures: Sized) -> str:
    return "picture" if len(pictures) == 1 else f"{len(pictures)} pictures"


def _completions(typed: str) -> list[str]:
    return [f"/set {name}" for name in REPLY] if typed.startswith("/set ") else list(_COMMANDS)


def _run_command(session: Session, entry: str) -> None:
    name, *rest = entry.strip().split(maxsplit=1)
    command = _COMMANDS.get(_ALIASES.get(name, name))
    if command is None:
        raise UsageError(f"{name} is not a command; see /help. To send it as a message, start with a space.")
    if rest and not command.arguments:
        raise UsageError(f"{name} takes nothing after it.")
    command.action(session, "".join(rest))


def _help(session: Session, _: str) -> None:
    usages = {f"{name} {command.arguments}": command.help for name, command in _COMMANDS.items()}
    session.screen.table(usages | _KEYS)


def _clear(session: Session, _: str) -> None:
    session.conversation.keep(0)
    session.attached.clear()
    session.pictures.clear()
    session.screen.inform("The conversation starts afresh.")


def _last_turn(session: Session) -> Turn:
    if not session.conversation.turns:
        raise UsageError("There is no exchange yet.")
    return session.conversation.turns[-1]


def _retry(session: Session, _: str) -> None:
    last = _last_turn(session)
    session.answer(Turn(last.question, pictures=last.pictures), replace_last=True)


def _undo(session: Session, _: str) -> None:
    last = _last_turn(session)
    session.conversation.keep(len(session.conversation.turns) - 1)
    shown = f", its {_counted(last.pictures)}" if last.pictures else ""
    session.screen.inform(f"Took back {last.question!r:.60}{shown} and its reply.")


def _set(session: Session, text: str) -> None:
    conversation, names = session.conversation, REPLY
    options = conversation.options
    if text:
        spelling, *value = text.split(maxsplit=1)
        name = flag_name(spelling.lstrip("-").replace("-", "_"))
        if name not in REPLY:
            raise UsageError(f"A conversation cannot use {name}.")
        options, names = replace(options, **{name: getattr(Options(), name)}), (name,)
        if value:
            options = override(options, {name: _value(name, value[0])})
    filled = conversation.configure(options)
    session.screen.table({name: _spelt(getattr(filled, name)) for name in names})


def _value(name: str, text: str) -> object:
    """What `/set` was given: JSON, or else bare text."""
    if name in ("system", *CONSTRAINTS) or (name == "stop" and not text.startswith(('"', "["))):
        return text
    try:
        return as_whole(json.loads(text))
    except (ValueError, RecursionError):
        return text if name == "spec" else _SWITCH_WORDS.get(text, text)


def _spelt(value: object) -> str:
    return "default" if value is None else json.dumps(value, ensure_ascii=False)


def _save(session: Session, name: str) -> None:
    if not name:
        raise UsageError("/save needs a file name, as in /save chat.md")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    if os.path.lexists(path):
        raise UsageError(f"{path}: File exists. Save under another name.")
    try:
        save(path, session.conversation.options.system, session.conversation.turns)
    except FileExistsError as error:
        raise UsageError(f"{error.filename}: File exists. Save under another name.") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Save under another name.") from None
    has_pictures = any(turn.pictures for turn in session.conversation.turns)
    session.screen.inform(f"Saved to {path}" + ", with its pictures in a folder beside it" * has_pictures)
    if session.pictures:
        session.screen.warn(f"That leaves out the {_counted(session.pictures)} for your next message.")


def _path(name: str, usage: str) -> Path:
    if not name:
        raise UsageError(f"That needs a file name, as in {usage}")
    unquoted = name[1:-1] if name[0] == name[-1] in "'\"" and not os.path.lexists(name) else name
    return Path(os.path.expanduser(unquoted)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown user


def _file_text(session: Session, path: Path) -> str:
    try:
        return read_text(path, warn=session.screen.warn)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from None


def _load(session: Session, name: str) -> None:
    if session.conversation.turns:
        raise UsageError("/load would lose this conversation. /save it if you like, and /clear first.")
    path = _path(name, "/load chat.md")
    session.resume(*from_markdown(_file_text(session, path), path))


def _read(session: Session, name: str) -> None:
    if not (text := _file_text(session, _path(name, "/read notes.txt")).rstrip("\n")).strip():
        raise UsageError(f"{name} is empty.")
    session.attached.append(text)
    session.screen.inform(f"{name} ({len(text):,} characters) will follow your next message.")


def _image(session: Session, name: str) -> None:
    session.attach_picture(read_picture(_path(name, "/image photo.jpg"), warn=session.screen.warn))
    session.screen.inform(f"{name} will go with your next message.")


def _exit(session: Session, _: str) -> None:
    raise _Exit


_COMMANDS = {
    "/clear": _SlashCommand(_clear, "", "Start a new conversation"),
    "/retry": _SlashCommand(_retry, "", "Answer the last message again"),
    "/undo": _SlashCommand(_undo, "", "Take back the last exchange"),
    "/set": _SlashCommand(_set, "[NAME [VALUE]]", "Show, reset or change settings, as in /set think off"),
    "/save": _SlashCommand(_save, "FILE", "Write the conversation as Markdown"),
    "/load": _SlashCommand(_load, "FILE", "Resume a conversation that /save wrote"),
    "/read": _SlashCommand(_read, "FILE", "Add a file's text to your next message"),
    "/image": _SlashCommand(_image, "FILE", "Add a picture to your next message"),
    "/help": _SlashCommand(_help, "", "Show this"),
    "/exit": _SlashCommand(_exit, "", "Leave"),
}

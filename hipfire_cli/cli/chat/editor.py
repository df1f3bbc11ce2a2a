"""The chat's line editor: key bindings, tab completion, pasted text, and recall of earlier input."""

import json
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.eventloop import InputHookContext
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from hipfire_cli.cli.chat.screen import Screen
from hipfire_cli.errors import DeviceError
from hipfire_cli.system.console import type_ahead_kept
from hipfire_cli.system.files import make_private_file

_HISTORY_VERSION = 1
_RECALLED = 1000


class InputHistory(History):
    """What was typed in earlier chats: a JSON Lines file that only its owner can read.

    Entries are only appended, in one write each, so several chats can share the file.
    """

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._path = folder / "chat-history.jsonl"
        self._warn: Callable[[str], None] | None = warn

    def load_history_strings(self) -> Iterator[str]:
        """Reads the history, newest first. A line that is damaged, or of another version, is passed over."""
        with suppress(OSError), self._path.open("rb") as file:
            for line in reversed(deque(file, _RECALLED)):
                with suppress(ValueError, RecursionError):
                    match json.loads(line):
                        case {"version": version, "text": str(text)} if version == _HISTORY_VERSION:
                            yield text

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            make_private_file(self._path.resolve())
            with self._path.open("ab") as file:
                # The break comes first, so that an entry cut short by a full disk spoils no other.
                file.write(b"\n" + json.dumps({"version": _HISTORY_VERSION, "text": string}).encode())
        except OSError as error:
            if self._warn:
                self._warn(f"What you type is not being saved: {self._path}: {error.strerror}.")
            self._warn = None


def typed_entries(
    history_folder: Path | None,
    screen: Screen,
    completions: Callable[[str], list[str]],
    idle: Callable[[], bool],
) -> Generator[str, None, None]:
    """Each entry that the user types, until Ctrl-D. `completions` gives Tab's offers for the text so far.

    Between keys, `idle` is called for as long as it has more to do.
    """
    warnings: list[str] = []  # They wait until the editor has let go of the screen.
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    editor: PromptSession[str] = PromptSession(
        [("bold ansicyan" if screen.coloured else "", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(),
        history=InputHistory(history_folder, warnings.append) if history_folder else InMemoryHistory(),
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        completer=WordCompleter(lambda: completions(editor.default_buffer.text), sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
        output=output,
    )
    with type_ahead_kept():
        while True:
            output.write("\n")
            output.flush()
            try:
                entry = editor.prompt(inputhook=partial(_until_a_key, idle))
            except EOFError:
                return
            except KeyboardInterrupt:
                if not editor.default_buffer.text:
                    screen.inform("Ctrl-D leaves.")
                continue
            while warnings:
                screen.warn(warnings.pop())
            output.enable_bracketed_paste()  # so that text pasted during the reply is still one entry
            output.flush()
            try:
                yield entry
            finally:
                output.disable_bracketed_paste()
                output.flush()


def _until_a_key(idle: Callable[[], bool], waiting: InputHookContext) -> None:
    with suppress(DeviceError):  # The editor cannot be left from here. The next reply meets the failure.
        while not waiting.input_is_ready() and idle():
            pass


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def _break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys

"""Reading entries from a person: line editing, history and pasted text."""

import sys
import termios
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from hipfire_cli.cli.chat.commands import COMMANDS, SETTINGS
from hipfire_cli.cli.chat.history import PrivateHistory
from hipfire_cli.cli.chat.screen import Screen

_INPUT_MODES, _LOCAL_MODES = 0, 3


def typed_entries(history_folder: Path | None, screen: Screen) -> Generator[str, None, None]:
    """Ends at Ctrl-D."""
    warnings: list[str] = []  # They wait until the editor has let go of the screen.
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    editor: PromptSession[str] = PromptSession(
        [("bold ansicyan" if screen.coloured else "", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(),
        history=PrivateHistory(history_folder, warnings.append) if history_folder else InMemoryHistory(),
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        completer=WordCompleter(lambda: _completions(editor.default_buffer.text), sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
        output=output,
    )
    with _keys_held():
        while True:
            output.write("\n")
            output.flush()
            try:
                entry = editor.prompt()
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


def _completions(typed: str) -> list[str]:
    return [f"/set {name}" for name in SETTINGS] if typed.startswith("/set ") else list(COMMANDS)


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


@contextmanager
def _keys_held() -> Iterator[None]:
    """Keys pressed during a reply wait for the editor as they are, and are not echoed into the reply."""
    before, held = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    held[_INPUT_MODES] &= ~termios.ICRNL
    held[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    held[_LOCAL_MODES] |= termios.NOFLSH  # Ctrl-C would drop them, and rows that are on their way out.
    termios.tcsetattr(sys.stdin, termios.TCSANOW, held)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

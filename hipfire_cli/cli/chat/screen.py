"""What a chat shows, and how Ctrl-C stops a reply."""

import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.table import Column, Table

from hipfire_cli.cli.chat.live_markdown import LiveMarkdown
from hipfire_cli.cli.terminal import Terminal, console
from hipfire_cli.system.console import is_typed, neutralise


class Stopped(Exception):
    """Ctrl-C was pressed during a reply."""


class Screen(Terminal):
    """A chat's terminal. Where stdout can be redrawn, replies are Markdown; elsewhere they are as `run`'s."""

    def __init__(self, *, quiet: bool, markdown: bool) -> None:
        super().__init__(quiet=quiet)
        self._out = console(sys.stdout)
        self._markdown = markdown and self._out.is_terminal and not self._out.is_dumb_terminal
        self._live: LiveMarkdown | None = None
        self._stop_asked = False
        visible = sys.stdout.isatty() or sys.stderr.isatty()
        self.interactive = visible and is_typed()
        self.coloured = bool(self._out.color_system or self._console.color_system)

    def reasoning(self, text: str) -> None:
        if not self._markdown:
            super().reasoning(text)
        elif not self.quiet:
            self._stream(text, aside=True)

    def answer(self, text: str) -> None:
        if self._markdown:
            self._stream(text, aside=False)
        else:
            super().answer(text)

    def _stream(self, text: str, *, aside: bool) -> None:
        if self._live and self._live.aside != aside:
            self.end_line()
            self._out.line()
        self._live = self._live or LiveMarkdown(self._out, aside=aside)
        self._live.write(text)

    def end_line(self) -> None:
        live, self._live = self._live, None
        if live:
            live.finish()
        super().end_line()

    def line(self, message: str, style: str | None = None) -> None:
        self.end_line()
        self._console.print(neutralise(message), style=style, soft_wrap=not self._console.is_terminal)

    def table(self, rows: Mapping[str, str]) -> None:
        table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for name, text in rows.items():
            table.add_row(name, neutralise(text))
        self._console.print(table)

    def progress(self, label: str, done: int, total: int) -> None:
        self.check_stop()
        super().progress(label, done, total)

    def check_stop(self) -> None:
        if self._stop_asked:
            raise Stopped

    @contextmanager
    def replying(self) -> Iterator[None]:
        """Defer Ctrl-C until `check_stop`, where no pass or redraw is half done. A second does not wait."""

        def on_interrupt(*_: object) -> None:
            self.check_stop()
            self._stop_asked = True

        before = signal.signal(
            signal.SIGINT, on_interrupt if self.interactive else signal.getsignal(signal.SIGINT)
        )
        try:
            yield
        finally:
            self.end_progress()
            self.end_line()
            signal.signal(signal.SIGINT, before)
            self._stop_asked = False

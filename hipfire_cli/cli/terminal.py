"""Output to the terminal: answers, JSON, warnings and progress. Stdout holds the result, stderr the rest."""

import json
import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn, Self, TextIO

from hipfire_cli.system.console import neutralise

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

# JSON allows these inside a string, but many readers of lines would split there.
_UNICODE_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def console(stream: TextIO) -> "Console":
    """A Rich console, with colour only on a terminal. Text is never markup, nor wrapped for a file."""
    from rich.console import Console

    class QuietConsole(Console):
        def on_broken_pipe(self) -> NoReturn:
            """Leaves a closed pipe to `main`, which ends quietly. Rich would exit with status 1."""
            raise BrokenPipeError

    terminal = stream.isatty()
    return QuietConsole(
        file=stream,
        force_terminal=terminal,
        color_system="auto" if terminal and not os.environ.get("NO_COLOR") else None,
        width=None if terminal else 160,
        markup=False,
        highlight=False,
        emoji=False,
    )


def print_section(title: str, rows: list[tuple[str, str]]) -> None:
    """Prints labelled rows as plain text, which survives being pasted into a report."""
    if rows:
        width = max(len(label) for label, _ in rows)
        lines = [title, *(f"  {label:{width}}  {text}" for label, text in rows)]
        print(neutralise("\n".join(lines)), flush=True)


def print_json(content: object) -> None:
    """Prints a line of JSON. A terminal gets ASCII, so that model text cannot be control codes there."""
    print(json.dumps(content, ensure_ascii=sys.stdout.isatty()).translate(_UNICODE_LINE_BREAKS), flush=True)


def report_error(message: str) -> None:
    console(sys.stderr).print(neutralise(f"error: {message}"), style="red", soft_wrap=True)


class Terminal:
    """A command's messages, progress bar and streamed reply. `quiet` leaves only warnings and the answer."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self._bar: Progress | None = None
        self._open_line: TextIO | None = None

    @cached_property
    def _console(self) -> "Console":
        return console(sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.end_progress()
        self.end_line()

    def warn(self, message: str) -> None:
        self.line(f"note: {message}", "yellow")

    def inform(self, message: str) -> None:
        if not self.quiet:
            self.line(message, "dim")

    def line(self, message: str, style: str | None = None) -> None:
        if self._open_line is sys.stderr or (self._open_line and sys.stdout.isatty() and sys.stderr.isatty()):
            self.end_line()
        self._say(message, style, end="\n")

    def reasoning(self, text: str) -> None:
        if not self.quiet:
            self._say(text, "dim", end="")
            self._open_line = None if text.endswith("\n") else sys.stderr

    def _say(self, text: str, style: str | None, end: str) -> None:
        if sys.stderr.isatty():
            self._console.print(neutralise(text), style=style, end=end, soft_wrap=True)
        else:  # A pipeline's calls need not wait for Rich to be imported.
            sys.stderr.write(neutralise(text) + end)
            sys.stderr.flush()

    def answer(self, text: str) -> None:
        if self._open_line is sys.stderr:
            self.end_line()
        sys.stdout.write(neutralise(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
        self._open_line = None if text.endswith("\n") else sys.stdout

    def end_line(self) -> None:
        stream, self._open_line = self._open_line, None
        if stream:
            print(file=stream, flush=True)

    def progress(self, label: str, done: int, total: int) -> None:
        """Shows one bar at a time, which vanishes when its task is done."""
        if self.quiet or not sys.stderr.isatty():
            return
        if self._bar and (done >= total or self._bar.tasks[0].description != neutralise(label)):
            self.end_progress()
        if done < total:
            self._bar = self._bar or self._start_bar(neutralise(label))
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def end_progress(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _start_bar(self, label: str) -> "Progress":
        from rich import progress

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,  # Drawing competes with the work being timed.
        )
        bar.add_task(label)
        bar.start()
        return bar

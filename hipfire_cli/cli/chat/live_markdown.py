"""Markdown drawn as it streams. What is settled is printed once, and only the rest is ever redrawn."""

import itertools
import time
from collections.abc import Callable

from rich.console import Console

from hipfire_cli.cli.chat.markdown import render
from hipfire_cli.cli.chat.settling import Join, split_settled
from hipfire_cli.text.terminal import neutralise

_FRAME_S = 0.05
_DRAWING_SHARE = 0.02  # Decoding waits while a frame is drawn, so slower frames come less often.


class LiveMarkdown:
    """An `aside` is dimmed, behind a bar that sets it apart without colour too."""

    def __init__(
        self, console: Console, *, aside: bool = False, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.aside = aside
        self._console, self._clock = console, clock
        self._source = ""
        self._join: Join = "directly"
        self._shown: list[str] = []
        self._next_frame = 0.0

    def write(self, text: str) -> None:
        self._source += neutralise(text)
        if (began := self._clock()) >= self._next_frame:
            self._draw(final=False)
            self._next_frame = began + max(_FRAME_S, (self._clock() - began) / _DRAWING_SHARE)

    def finish(self) -> None:
        self._draw(final=True)

    def _draw(self, *, final: bool) -> None:
        settled = []
        while split := split_settled(self._source):
            settled += self._rows(split.settled)
            self._source, self._join = split.rest, split.join
        rest = self._rows(self._source)
        if not final:  # The cursor cannot go back to a row that has scrolled away.
            rest = rest[-max(self._console.height - 2, 1) :]
        self._replace_shown([*settled, *rest])
        self._shown = rest

    def _rows(self, source: str) -> list[str]:
        rows = render(self._console, source, aside=self.aside, spaced=self._join == "after a gap")
        return rows[1:] if self._join == "inside a fence" else rows

    def _replace_shown(self, rows: list[str]) -> None:
        pairs = zip(self._shown, rows, strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        # Row by row: some terminals copy the screen to the scrollback when all of it is erased at once.
        erase = "\x1b[A\x1b[2K" * (len(self._shown) - same)
        self._console.file.write(erase + "".join(f"{row}\n" for row in rows[same:]))
        self._console.file.flush()

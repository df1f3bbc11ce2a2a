"""Callbacks through which slow work reports notes and progress, and sizes as the user reads them."""

from collections.abc import Callable
from dataclasses import dataclass

_MOST_NOTES = 64


@dataclass(frozen=True)
class Reporter:
    """`note` takes a line for the user; `progress` takes a task's label, how much is done and its total."""

    note: Callable[[str], None] = lambda message: None
    progress: Callable[[str, int, int], None] = lambda label, done, total: None


SILENT = Reporter()


def format_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 1):.0f} MB"


def once(note: Callable[[str], None]) -> Callable[[str], None]:
    """Passes on each message the first time only, and stops after a few, since input can cause them."""
    said: set[str] = set()

    def note_once(message: str) -> None:
        if message not in said and len(said) < _MOST_NOTES:
            said.add(message)
            note(message)

    return note_once

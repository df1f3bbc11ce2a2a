"""What was typed in earlier chats: a file that only its owner can read, with a line of JSON an entry."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import History

_VERSION = 1
_RECALLED = 1000


class PrivateHistory(History):
    """Entries are only appended, in one write each, so several chats can share the file."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._path = folder / "chat-history.jsonl"
        self._warn: Callable[[str], None] | None = warn

    def load_history_strings(self) -> Iterator[str]:
        """Newest first. A line that is damaged, or of another version, is passed over."""
        with suppress(OSError), self._path.open("rb") as file:
            for line in reversed(deque(file, _RECALLED)):
                with suppress(ValueError, RecursionError):
                    match json.loads(line):
                        case {"version": version, "text": str(text)} if version == _VERSION:
                            yield text

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                # The break comes first, so that an entry cut short by a full disk spoils no other.
                file.write(b"\n" + json.dumps({"version": _VERSION, "text": string}).encode())
        except OSError as error:
            if self._warn:
                self._warn(f"What you type is not being saved: {self._path}: {error.strerror}.")
            self._warn = None

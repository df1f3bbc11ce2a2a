"""The conversations that later prompts may go on from: on the device, in host memory, and on disk."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hipfire_cli.runtime.prefix_files import PrefixFiles
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.snapshot import Outline, Snapshot, Tokens, resume_limit, room_for_a_copy

_MOST_ENTRIES = 256  # Every prompt is compared with each.
# Until the engine closes, a conversation is written again only once this share of it is new. So the bytes
# written grow in step with its length, and not with the square.
_WORTH_WRITING = 0.05
_WORTH_READING = 0.05  # A file is read whole, so a prompt must share this much of it.


@dataclass(eq=False)
class _Entry:
    holder: Sequence | Snapshot
    outline: Outline
    unsaved: float = 1.0  # the share of it that the disk may lack

    @property
    def length(self) -> int:
        """The most tokens that it can save a prompt."""
        return self.outline.reach(self.outline.position)

    def snapshot(self) -> Snapshot:
        holder = self.holder
        return holder.snapshot(self.length).thinned() if isinstance(holder, Sequence) else holder


class Match(NamedTuple):
    """A prompt can go on from `source` at `reach`, and shares its tokens as far as `limit`."""

    reach: int
    limit: int
    source: Sequence | Snapshot | Path
    continues: bool


class PrefixCache:
    """An idle sequence holds its conversation until it is needed for another. That one then spills to host
    memory, where the least recently used go first. Only what prefill read is offered, spilled or saved.

    A prompt never meets a conversation of another scope, since a count of reused tokens would give that away.
    """

    def __init__(self, most_bytes: int, files: PrefixFiles | None = None) -> None:
        self.most_bytes, self._files = most_bytes, files
        self._entries: list[_Entry] = []  # least recently used first

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def host_bytes(self) -> int:
        return sum(entry.holder.nbytes for entry in self._entries if isinstance(entry.holder, Snapshot))

    def holds(self, sequence: Sequence) -> bool:
        return any(entry.holder is sequence for entry in self._entries)

    def keep(self, sequence: Sequence) -> None:
        """Takes an idle sequence's conversation, in place of the copies that it continues."""
        if sequence.position:
            outline = sequence.outline
            self._entries = [
                entry
                for entry in self._entries
                if isinstance(entry.holder, Sequence)
                or not entry.outline.is_continued_by(outline.tokens, outline.scope)
            ]
            self._entries.append(_Entry(sequence, outline))

    def update(self, sequence: Sequence) -> None:
        """A sequence that it holds has read more of its tokens. That alone is written only at the close."""
        for entry in self._entries:
            if entry.holder is sequence:
                entry.outline, entry.unsaved = sequence.outline, max(entry.unsaved, _WORTH_WRITING)

    def forget(self, holder: object) -> None:
        self._entries = [entry for entry in self._entries if entry.holder is not holder]

    def clear(self) -> None:
        """Forgets what is in memory."""
        self._entries = []

    def spill(self, sequence: Sequence) -> None:
        """The sequence is about to be overwritten."""
        for entry in [entry for entry in self._entries if entry.holder is sequence]:
            room = min(self.most_bytes, room_for_a_copy())
            if entry.length and sequence.device_bytes(entry.length) <= room:
                snapshot = entry.snapshot()
                entry.holder, entry.outline = snapshot, snapshot.outline
            else:
                self._drop(entry)
        spilled = [(each, each.holder.nbytes) for each in self._entries if isinstance(each.holder, Snapshot)]
        total = 0
        for count, (entry, nbytes) in enumerate(reversed(spilled), 1):
            if (total := total + nbytes) > self.most_bytes or count > _MOST_ENTRIES:
                self._drop(entry)

    def best(self, prompt: Tokens, scope: str = "", running: Iterable[Sequence] = ()) -> Match | None:
        """What saves the most of `prompt`. Of equals, what it continues, and then the nearest at hand."""
        tokens = np.array(prompt, np.int32)
        sources: list[tuple[Sequence | Snapshot | Path, Outline]] = [
            *(self._files.outlines().items() if self._files else ()),
            *((sequence, sequence.outline) for sequence in running),
            *((entry.holder, entry.outline) for entry in self._entries),
        ]
        matches = [
            Match(outline.reach(limit), limit, source, outline.is_continued_by(tokens, scope))
            for source, outline in sources
            if outline.scope == scope
            and (limit := resume_limit(outline.tokens, tokens))
            and not (isinstance(source, Path) and outline.reach(limit) < _WORTH_READING * outline.position)
        ]
        return max(
            reversed(matches),
            key=lambda match: (match.reach, match.limit, not isinstance(match.source, Path), match.continues),
            default=None,
        )

    def fetch(self, match: Match) -> Snapshot | None:
        """A match's snapshot, or None if its file is no good, which is then not matched again."""
        if isinstance(match.source, Path):
            assert self._files
            return self._files.load(match.source, match.limit)
        if match.continues:
            self._entries.sort(key=lambda entry: entry.holder is match.source)
        if isinstance(match.source, Sequence):
            return match.source.snapshot(match.reach)
        return match.source.until(match.limit)

    def save_next(self) -> None:
        """Starts to write a conversation that the disk lacks, unless it is busy with one."""
        for entry in self._entries:
            if not self._files or self._files.busy:
                return
            self._save(entry, _WORTH_WRITING)

    def close(self) -> None:
        """Writes all that the disk lacks."""
        try:
            for entry in self._entries:
                self._save(entry, 0)
        finally:
            self.clear()
            if self._files:
                self._files.close()

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._save(entry, _WORTH_WRITING)

    def _save(self, entry: _Entry, least: float) -> None:
        if not self._files or entry.unsaved <= least or not entry.length:
            return
        self._files.wait()
        prompt = np.append(entry.outline.tokens, 0)
        stored = [old for old in self._files.outlines().values() if old.scope == entry.outline.scope]
        saved = max((old.reach(resume_limit(old.tokens, prompt)) for old in stored), default=0)
        entry.unsaved = 1 - saved / entry.length
        if entry.unsaved > least:
            entry.unsaved = 0
            with suppress(MemoryError):
                self._files.save(entry.snapshot())

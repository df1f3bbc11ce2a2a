"""The sequences on the device: which one a request gets, with how much room, and what it starts from."""

from collections.abc import Callable
from typing import NamedTuple

from hipfire_cli.backends.abi import DECODE_ROWS, round_up
from hipfire_cli.errors import DeviceError
from hipfire_cli.families.pictures import NO_PICTURES
from hipfire_cli.ops.state import ALIGNMENT
from hipfire_cli.runtime.prefix_cache import PrefixCache
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.snapshot import Snapshot, Tokens

_SLACK = 2048  # positions that a new range has beyond its tokens, or half as many again if that is more


class _Size(NamedTuple):
    """The positions of a new range, and the least for which one that exists will do."""

    wanted: int
    least: int


class SequencePool:
    """Lends up to `size` sequences, within a `budget` that is enough for one with the whole context.

    Each has a contiguous range of positions. A range grows by moving: its holder takes a snapshot, releases
    the sequence, and asks again. A pool of one has the whole context from the start.
    """

    def __init__(
        self,
        new_sequence: Callable[[int], Sequence],
        context: int,
        size: int = 1,
        spare_bytes: int = 0,
    ) -> None:
        self._new_sequence, self.context, self.size = new_sequence, context, size
        self.prefixes = PrefixCache(0)
        self.latest = new_sequence(context)  # Whatever would stop a lone request shows now.
        self.budget = self.latest.device_bytes(context) + spare_bytes
        self._idle = [self.latest]  # least recently used first
        self._busy: dict[Sequence, bool] = {}  # with whether other prompts may reuse it
        self._exhausted = False  # the device gave less than the budget
        self._aside = 0

    @property
    def used_bytes(self) -> int:
        return sum(sequence.device_bytes(sequence.capacity) for sequence in (*self._idle, *self._busy))

    def acquire(
        self, tokens: Tokens, most: int, *, reuse: bool, scope: str = "", suspended: Snapshot | None = None
    ) -> Sequence | None:
        """A sequence with room for `tokens` and some more, up to `most`. None while there is no room.

        It holds `suspended`; or with `reuse`, the best start for those tokens in `scope`; or nothing.
        """
        size = self._size(len(tokens), most)
        if not self._has_room(size.wanted):
            return None
        target, start = None, suspended
        running = [sequence for sequence, reusable in self._busy.items() if reusable]
        while reuse and not (start or target) and (match := self.prefixes.best(tokens, scope, running)):
            if isinstance(match.source, Sequence) and match.source in self._idle and match.continues:
                target = match.source
            else:
                start = self.prefixes.fetch(match)

        if target and not self._suits(target, size):
            start = target.snapshot(min(len(tokens) - 1, target.reusable))
        self.prefixes.forget(target)
        try:
            sequence = self._sized(target or self._vacant(), size)
        except DeviceError:
            if not self._busy:
                raise
            self._exhausted = True
            return None
        if start:
            sequence.restore(start)
        elif not target:
            sequence.rewind(0)
        sequence.show(NO_PICTURES)
        self._idle.remove(sequence)
        self._busy[sequence], self.latest, sequence.scope = reuse, sequence, scope
        return sequence

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        """Takes a sequence back. With `keep`, its conversation joins the prefix cache."""
        del self._busy[sequence]
        self._idle.append(sequence)
        self._exhausted = False
        if keep:
            self.prefixes.keep(sequence)

    def set_aside(self, nbytes: int) -> bool:
        """Leaves that much of the first budget to something else, unless running sequences still need it."""
        budget = self.budget + self._aside - nbytes
        if sum(sequence.device_bytes(sequence.capacity) for sequence in self._busy) > budget:
            return False
        self.budget, self._aside = budget, nbytes
        while self.used_bytes > budget:
            self._discard(self._idle[0])
        return True

    def _size(self, tokens: int, most: int) -> _Size:
        if self.size == 1:
            return _Size(self.context, self.context)
        slack = max(min(_SLACK, self.context // (2 * self.size)), tokens // 2, DECODE_ROWS)
        wanted = min(round_up(min(tokens + slack, most), ALIGNMENT), self.context)
        return _Size(wanted, min(tokens + max(slack // 16, DECODE_ROWS), most))

    def _has_room(self, capacity: int) -> bool:
        if not self._busy:
            return True
        taken = sum(sequence.device_bytes(sequence.capacity) for sequence in self._busy)
        fits = taken + self.latest.device_bytes(capacity) <= self.budget
        return fits and len(self._busy) < self.size and not self._exhausted

    def _suits(self, sequence: Sequence, size: _Size) -> bool:
        """A range that is somewhat too large is kept if memory allows, to save moving it."""
        roomy = self.size * sequence.device_bytes(sequence.capacity) <= self.budget
        return size.least <= sequence.capacity <= (2 * max(size.wanted, _SLACK) if roomy else size.wanted)

    def _vacant(self) -> Sequence | None:
        """An idle sequence, or None to make one. Cached conversations stay on the device while they can."""
        if empty := [sequence for sequence in self._idle if not self.prefixes.holds(sequence)]:
            return empty[-1]
        if len(self._idle) + len(self._busy) < self.size:
            return None
        self.prefixes.spill(self._idle[0])
        return self._idle[0]

    def _sized(self, sequence: Sequence | None, size: _Size) -> Sequence:
        """A sequence of that size. Idle ones give up their memory for it, as far as is needed."""
        if sequence and self._suits(sequence, size):
            return sequence
        capacity = size.wanted
        held = sequence.device_bytes(sequence.capacity) if sequence else 0
        others = sorted((other for other in self._idle if other is not sequence), key=self.prefixes.holds)
        while True:
            while others and self.used_bytes - held + self.latest.device_bytes(capacity) > self.budget:
                self._discard(others.pop(0))
            try:
                if not sequence:
                    self._idle.append(self._new_sequence(capacity))
                    return self._idle[-1]
                sequence.reallocate(capacity)
                return sequence
            except DeviceError:
                if not others:
                    raise
                self._discard(others.pop(0))

    def _discard(self, sequence: Sequence) -> None:
        self.prefixes.spill(sequence)
        self._idle.remove(sequence)
        sequence.reallocate(0)

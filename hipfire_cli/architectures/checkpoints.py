"""The places in a model's sequence that it can go back to, and copies of its state there in host memory."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.host import available_memory
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import DeviceError
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace

MOST_CHECKPOINTS = 8
_MEMORY_SHARE = 0.25  # of what the host has left, the most that one more checkpoint may take


@dataclass
class _Slot:
    save: Callable[[], None]
    restore: Callable[[], None]
    position: int = 0  # 0 while it holds nothing whole


class Checkpoints:
    """A checkpoint at position p stands for `tokens[: p + 1]`, as the head's row p - 1 took in token p.

    The caches are not copied, so a checkpoint must be forgotten before anything below it is overwritten.
    With no `state` to copy, every position is a checkpoint. No step that is interrupted leaves a false one.
    """

    def __init__(self, backend: Backend, state: Sequence[Buffer]) -> None:
        self.tokens: list[int] = []
        self._backend, self._state = backend, state
        self._slots: list[_Slot] = []

    def shared(self, ids: Sequence[int]) -> int:
        """How many tokens `ids` start with in common with the sequence."""
        pairs = enumerate(zip(self.tokens, ids, strict=False))
        return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(self.tokens), len(ids)))

    def restore(self, ids: Sequence[int]) -> int:
        """Goes back to the furthest checkpoint that `ids` agree with, and returns its position."""
        position = max(self.shared(ids) - 1, 0)
        if self._state:
            usable = {slot.position: slot for slot in self._slots if 0 < slot.position <= position}
            position = max(usable, default=0)
            if usable:
                usable[position].restore()
        self.forget_after(position)
        return position

    def forget_after(self, position: int) -> None:
        for slot in self._slots:
            if slot.position > position:
                slot.position = 0
        del self.tokens[position + 1 :]

    def save(self, tokens: list[int], spared: Container[int]) -> None:
        """The model has read all but the last of `tokens`. Those at `spared` positions make way last."""
        position = len(tokens) - 1
        self.forget_after(position - 1)
        self.tokens = tokens
        if self._state and (slot := self._vacant_slot() or self._least_missed(position, spared)):
            slot.position = 0
            slot.save()
            slot.position = position

    def _vacant_slot(self) -> _Slot | None:
        if len(self._slots) < MOST_CHECKPOINTS and all(slot.position for slot in self._slots):
            self._add_slot()
        return next((slot for slot in self._slots if not slot.position), None)

    def _add_slot(self) -> None:
        """Short of memory, we make do with the slots that there are."""
        nbytes = sum(buffer.nbytes for buffer in self._state)
        if nbytes > _MEMORY_SHARE * available_memory():
            return
        with suppress(DeviceError):
            rest = self._backend.allocate_shared((nbytes,), np.uint8)[0]
            save, restore = (Plan(Workspace(self._backend), prefill=True) for _ in range(2))
            for buffer in self._state:
                part, rest = rest[: buffer.nbytes], rest[buffer.nbytes :]
                copy(save, buffer, part)
                copy(restore, part, buffer)
            self._slots.append(_Slot(save.compile(), restore.compile()))

    def _least_missed(self, end: int, spared: Container[int]) -> _Slot | None:
        """Gaps are weighed by their distance from the end, so checkpoints thin out with age."""
        slots = {slot.position: slot for slot in self._slots}
        worth = {
            position: (position in spared, (position - before) / (end - before))
            for before, position in pairwise([0, *sorted(slots)])
        }
        return slots[min(worth, key=worth.__getitem__)] if slots else None

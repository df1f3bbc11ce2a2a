"""A sequence: one conversation's tokens, how far a network has read them, and its memory on the device."""

import math
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, TAP_SLOTS, round_up
from hipfire_cli.backends.base import Backend, Program
from hipfire_cli.backends.host import available_memory
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import DeviceError
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.state import ALIGNMENT, StateLayout

MOST_CHECKPOINTS = 8
_MEMORY_SHARE = 0.25  # of what the host has left, the most that one more checkpoint may take


@dataclass
class Checkpoint:
    """A copy of the state in host memory. The cache is not copied, so a rewind past it spoils it."""

    save: Program
    restore: Program
    position: int = 0  # 0 while it holds nothing whole
    earliest: float = 0


def common_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


class Sequence:
    """The network has read `tokens[:position]`. A pass tries more rows, and `commit` keeps the first few.

    A drafter keeps its own state here, so that it travels with the conversation: a sequence of its own among
    the `followers`, which go back and are checkpointed with this one, or anything that it can make again from
    the tokens in `derived`, which a rewind clears.

    An interrupt at any point leaves a sequence that `rewind` or `resume` makes sound.
    """

    def __init__(
        self, backend: Backend, layout: StateLayout, capacity: int, *, reads_taps: bool = False
    ) -> None:
        self.tokens: list[int] = []
        self.position = 0
        self.followers: dict[object, Sequence] = {}
        self.derived: dict[object, Any] = {}
        self.checkpoints: list[Checkpoint] = []

        self.layout, self.capacity, self.reads_taps = layout, capacity, reads_taps
        self.cache_positions = round_up(capacity, ALIGNMENT)
        self.state = backend.allocate((layout.state_bytes,), np.uint8)
        self.cache = backend.allocate((layout.position_bytes * self.cache_positions,), np.uint8)
        self.taps: Buffer | None = None  # of the positions from `tapped_from` on; the runner provides it
        self.tapped_from = 0

        self._backend = backend
        self._tried: list[int] = []
        # How far back the state on the device can go by itself. It is infinite while that state is changing.
        self._earliest: float = 0

    @property
    def rewinds_freely(self) -> bool:
        """It has only a cache, so it needs no checkpoints."""
        return not self.layout.state_bytes

    @property
    def replay(self) -> int:
        """The committed rows that the stored recurrent state has yet to take in."""
        if self._earliest > self.position:
            raise ValueError("this sequence was interrupted in mid-pass, and must be rewound")
        return self.position - int(self._earliest) if self.layout.recurrent else 0

    def begin_pass(self, rows: int) -> None:
        end, self._tried = self.position + rows, []
        self.tapped_from = max(self.tapped_from, end - TAP_SLOTS)
        if self.layout.recurrent:
            self._earliest = math.inf
        elif not self.rewinds_freely:
            self._earliest = max(self._earliest, end - DECODE_ROWS)

    def end_pass(self, ids: list[int], *, prefill: bool) -> None:
        """A prefill stores the recurrent state from after its rows, and decode that from before them."""
        self._tried = ids
        if prefill:
            self.commit(len(ids))
        if self.layout.recurrent:
            self._earliest = self.position

    def commit(self, rows: int) -> None:
        if not 0 <= rows <= len(self._tried):
            raise ValueError(f"cannot commit {rows} of {len(self._tried)} rows")
        kept, self._tried = self._tried[:rows], self._tried[rows:]
        if self.tokens[self.position : self.position + rows] != kept:
            self.tokens[self.position :] = kept
        self.position += rows

    def rewind(self, position: int) -> int:
        """Forgets the tokens after the one at `position`, and goes back there or to the nearest place before
        it: within the latest pass, to a checkpoint, or to the start. Returns that place.
        """
        reached, self._tried = min(position, self.position), []
        for checkpoint in self.checkpoints:
            if checkpoint.position > reached:
                checkpoint.position = 0
        if reached < self._earliest:
            nearest = max(self.checkpoints, key=lambda checkpoint: checkpoint.position, default=None)
            self._earliest, reached = math.inf, nearest.position if nearest else 0
            self.position = reached
            if nearest and reached:
                nearest.restore()
            self._earliest = nearest.earliest if nearest and reached else 0
        self.position, self.tapped_from = reached, min(self.tapped_from, reached)
        self.derived.clear()
        for follower in self.followers.values():
            follower.rewind(reached)
        del self.tokens[position + 1 :]
        return reached

    def resume(self, prompt: list[int]) -> int:
        """Makes `prompt` the tokens, keeping what was read of their start. Returns the position.

        The token at that position is unchanged too, since a drafter's row before it may have taken it in. And
        at least the last two are left to be read, so that a drafter gets the first one's hidden state.
        """
        self.rewind(max(common_prefix(self.tokens, prompt[:-1]) - 1, 0))
        for follower in self.followers.values():
            while follower.reads_taps and follower.position < self.tapped_from:  # it could never catch up
                self.rewind(follower.position)
        self.tokens = list(prompt)
        return self.position

    def checkpoint(self, favoured: Container[int] = ()) -> None:
        """Makes this position one to rewind to. Checkpoints at `favoured` positions are evicted last."""
        for follower in self.followers.values():
            follower.checkpoint(favoured)
        if self.rewinds_freely or self.position in (0, *(kept.position for kept in self.checkpoints)):
            return
        if checkpoint := self._vacant_checkpoint() or self._least_useful_checkpoint(favoured):
            checkpoint.position, checkpoint.earliest = 0, self._earliest
            checkpoint.save()
            checkpoint.position = self.position

    def _vacant_checkpoint(self) -> Checkpoint | None:
        """Short of memory, we make do with those that there are."""
        if vacant := next((checkpoint for checkpoint in self.checkpoints if not checkpoint.position), None):
            return vacant
        if (
            len(self.checkpoints) == MOST_CHECKPOINTS
            or self.state.nbytes > _MEMORY_SHARE * available_memory()
        ):
            return None
        with suppress(DeviceError):
            stored = self._backend.allocate_shared(self.state.shape, np.uint8)[0]
            save, restore = (Plan(Workspace(self._backend)) for _ in range(2))
            copy(save, self.state, stored)
            copy(restore, stored, self.state)
            self.checkpoints.append(Checkpoint(save.compile(graph=False), restore.compile(graph=False)))
            return self.checkpoints[-1]
        return None

    def _least_useful_checkpoint(self, favoured: Container[int]) -> Checkpoint | None:
        """Gaps are weighed by their distance from the end, so checkpoints thin out with age."""
        by_position = {checkpoint.position: checkpoint for checkpoint in self.checkpoints}
        worth = {
            position: (position in favoured, (position - before) / (self.position - before))
            for before, position in pairwise([0, *sorted(by_position)])
        }
        return by_position[min(worth, key=worth.__getitem__)] if worth else None

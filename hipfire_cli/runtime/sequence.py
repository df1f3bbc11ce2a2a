"""A sequence: one conversation's tokens, how far a network has read them, and its memory on each device."""

import math
import weakref
from collections import abc, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, TAP_SLOTS, round_up
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import DeviceError
from hipfire_cli.families.pictures import NO_PICTURES, Pictures
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.state import ALIGNMENT, StateLayout
from hipfire_cli.runtime.snapshot import Bytes, Checkpoint, Outline, Snapshot, resume_limit, room_for_a_copy

MOST_CHECKPOINTS = 8
_SPARE_BLOCKS = 4  # Pinning memory takes far longer than filling it, so a request's worth is kept.
_NO_CACHE = Buffer(0, (0,), np.dtype(np.uint8), None)


class SequenceMemory:
    """What a sequence holds on one device."""

    def __init__(self, backend: Backend, layout: StateLayout, capacity: int) -> None:
        self.backend, self.layout = backend, layout
        self.state = backend.allocate((layout.state_bytes,), np.uint8)
        self.allocate_cache(capacity)

    def allocate_cache(self, capacity: int) -> None:
        """Replaces the cache, freeing the old one first."""
        self.cache = _NO_CACHE
        if capacity:
            self.cache = self.backend.allocate((self.layout.cache_bytes(capacity),), np.uint8)

    def copy(self, source: Buffer, target: Buffer) -> None:
        plan = Plan(Workspace(self.backend))
        copy(plan, source, target)
        self.backend.compile(plan.steps, graph=False)()
        self.backend.wait()


class Sequence:
    """A conversation, of which the network has read `tokens[:position]`. `commit` keeps a pass's first rows.

    The first `prefilled` positions were read by prefill alone, so they have the bits of a cold run of any
    prompt that starts with them. Decode rounds differently, and what it read is never reused.

    A drafter keeps its own state here, so that it travels with the conversation: a sequence of its own among
    the `followers`, which go back and are copied with this one, or anything that it can make again from the
    tokens in `derived`, which a rewind clears.

    An interrupt at any point leaves a sequence that `rewind` or `resume` makes sound.
    """

    def __init__(
        self,
        devices: abc.Iterable[tuple[Backend, StateLayout]],
        layout: StateLayout,
        capacity: int,
        *,
        context: int | None = None,
        reads_taps: bool = False,
    ) -> None:
        """`layout` joins those of the `devices`. `context` is the most that its capacity may become."""
        self.tokens: list[int] = []
        self.scope = ""  # whose conversation it is
        self.position = self.prefilled = 0
        self.pictures = NO_PICTURES  # those among its tokens
        self.followers: dict[object, Sequence] = {}
        self.derived: dict[object, Any] = {}
        self.checkpoints: list[Checkpoint] = []  # ascending
        # Where its messages or a document end. Checkpoints there are kept first.
        self.boundaries: set[int] = set()

        self.layout, self.capacity, self.reads_taps = layout, capacity, reads_taps
        self.memories = [SequenceMemory(*device, capacity) for device in devices]
        self.taps: Buffer | None = None  # of the positions from `tapped_from` on; the runner provides it
        self.tapped_from = 0

        self._last, self._context = self.memories[-1], context or capacity  # the taps are on the last
        self._tried: list[int] = []
        self._spare_blocks: deque[tuple[Buffer | None, Bytes]] = deque(maxlen=_SPARE_BLOCKS)
        # How far back the state on the device can go by itself. It is infinite while that state is changing.
        self._earliest: float = 0

    @property
    def cache_positions(self) -> int:
        return round_up(self.capacity, ALIGNMENT)

    @property
    def rewinds_freely(self) -> bool:
        """Whether it has only a cache, and so needs no checkpoints."""
        return not self.layout.state_bytes

    @property
    def needs_checkpoints(self) -> bool:
        return not all(each.rewinds_freely for each in (self, *self.followers.values()))

    @property
    def reusable(self) -> int:
        """How far another prompt may go on from it. A follower that reads taps cannot catch up alone."""
        tapping = (follower for follower in self.followers.values() if follower.reads_taps)
        return min(each.prefilled for each in (self, *tapping))

    @property
    def replay(self) -> int:
        """The committed rows that the stored recurrent state has yet to take in."""
        if self._earliest > self.position:
            raise ValueError("this sequence was interrupted in mid-pass, and must be rewound")
        return self.position - int(self._earliest) if self.layout.recurrent else 0

    def show(self, pictures: Pictures) -> None:
        """Says which pictures its tokens have, to it and its followers."""
        for each in self, *self.followers.values():
            each.pictures = pictures

    def begin_pass(self, rows: int) -> None:
        end, self._tried = self.position + rows, []
        self.tapped_from = max(self.tapped_from, end - TAP_SLOTS)
        if self.layout.recurrent:
            self._earliest = math.inf
        elif not self.rewinds_freely:
            self._earliest = max(self._earliest, end - DECODE_ROWS)

    def end_pass(self, ids: list[int], *, prefill: bool, more: bool = False) -> None:
        """A prefill stores the recurrent state from after its rows, and decode that from before them.

        With `more`, some devices have gone on to later rows already.
        """
        self._tried = ids
        if prefill:
            unbroken = self.prefilled == self.position
            self.commit(len(ids))
            if unbroken:
                self.prefilled = self.position
        elif self.layout.recurrent:  # The state at this position is now one that decode stored.
            self.prefilled = min(self.prefilled, max(self.position - 1, 0))
        if self.layout.recurrent and not more:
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
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.position <= reached]
        if reached < self._earliest:
            reached = self._load_last_checkpoint()
        self.prefilled = min(self.prefilled, reached)
        self.position, self.tapped_from = reached, min(self.tapped_from, reached)
        self.derived.clear()
        for follower in self.followers.values():
            follower.rewind(reached)
        del self.tokens[position + 1 :]
        return reached

    def resume(self, prompt: list[int]) -> int:
        """Makes `prompt` the tokens, keeping what prefill read of their start. Returns the position."""
        tokens = list(prompt)
        self.rewind(min(resume_limit(self.tokens, tokens), self.reusable))
        while self.position > self.reusable:  # A follower had to go further back.
            self.rewind(self.reusable)
        for follower in self.followers.values():
            follower.rewind(follower.prefilled)
        self.tokens = tokens
        return self.position

    def checkpoint(self) -> None:
        """Makes this position one to rewind to. Short of memory, it makes do with those that there are."""
        for follower in self.followers.values():
            follower.boundaries = self.boundaries
            follower.checkpoint()
        if self.rewinds_freely or self.position in (0, *(kept.position for kept in self.checkpoints)):
            return
        block = self._pinned_block() if len(self.checkpoints) < MOST_CHECKPOINTS else None
        if not block and self.checkpoints:
            self.checkpoints.remove(self._least_useful_checkpoint())
            block = self._pinned_block()
        if block:
            if block[0]:
                self._last.copy(self._last.state, block[0])
            else:
                self._read_state(block[1])
            checkpoint = Checkpoint(self.position, int(self._earliest), block[1], block[0])
            weakref.finalize(checkpoint, self._spare_blocks.append, block)
            self.checkpoints.append(checkpoint)

    def _pinned_block(self) -> tuple[Buffer | None, Bytes] | None:
        """Host memory for a copy. Several devices cannot all reach one pinned block, so theirs is plain."""
        if self._spare_blocks:
            return self._spare_blocks.pop()
        if (nbytes := self.layout.state_bytes) <= room_for_a_copy():
            if len(self.memories) > 1:
                return None, np.empty(nbytes, np.uint8)
            with suppress(DeviceError):
                return self._last.backend.allocate_shared((nbytes,), np.uint8)
        return None

    def _least_useful_checkpoint(self) -> Checkpoint:
        """Gaps are weighed by their distance from the end, so checkpoints thin out with age."""
        by_position = {checkpoint.position: checkpoint for checkpoint in self.checkpoints}
        worth = {
            position: (position in self.boundaries, (position - before) / (self.position - before))
            for before, position in pairwise([0, *by_position])
        }
        return by_position[min(worth, key=worth.__getitem__)]

    def _load_last_checkpoint(self) -> int:
        last = self.checkpoints[-1] if self.checkpoints else None
        position = last.position if last else 0
        self._earliest, self.position, self.prefilled = math.inf, position, min(self.prefilled, position)
        if last and last.pinned:
            self._last.copy(last.pinned, self._last.state)
        elif last:
            for memory, part in self._state_parts(last.state):
                memory.backend.write(part, memory.state)
        self._earliest = last.earliest if last else 0
        return self.position

    def _state_parts(self, copied: Bytes) -> Iterator[tuple[SequenceMemory, Bytes]]:
        for memory in self.memories:
            yield memory, copied[: memory.state.nbytes]
            copied = copied[memory.state.nbytes :]

    def _read_state(self, target: Bytes) -> Bytes:
        for memory, part in self._state_parts(target):
            memory.backend.read(memory.state, part)
        return target

    @property
    def outline(self) -> Outline:
        """The outline of the part that is reusable."""
        return self._outline(self.reusable)

    def _outline(self, end: int) -> Outline:
        stops = {checkpoint.position for checkpoint in self.checkpoints}
        if self._earliest <= self.position:
            stops.add(self.position)
        return Outline(
            np.array(self.tokens, np.int32),
            end,
            None if self.rewinds_freely else tuple(sorted(stop for stop in stops if stop <= end)),
            frozenset(self.boundaries),
            self.scope,
        )

    def snapshot(self, limit: int | None = None) -> Snapshot:
        """A copy that `restore` goes on from bit for bit, as of the nearest place up to `limit`."""
        outline, download = self._outline(self.position), self._last.backend.download
        position = outline.reach(self.position if limit is None else limit)
        checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.position <= position]
        if not self.rewinds_freely and position not in (0, *(kept.position for kept in checkpoints)):
            state = self._read_state(np.empty(self.layout.state_bytes, np.uint8))
            checkpoints.append(Checkpoint(position, int(self._earliest), state))
        cache = np.empty(self.layout.cache_bytes(position), np.uint8)
        for backend, on_device, on_host in self._cache_parts(position, cache):
            backend.read(on_device, on_host)
        return Snapshot(
            outline.tokens,
            position,
            min(self.prefilled, position),
            None if self.rewinds_freely else tuple(checkpoints),
            cache,
            outline.boundaries,
            download(self.taps).reshape(-1).view(np.uint8) if self.taps else np.empty(0, np.uint8),
            min(self.tapped_from, position),
            tuple(follower.snapshot(position) for follower in self.followers.values()),
            self.scope,
        )

    def restore(self, snapshot: Snapshot) -> None:
        """The snapshot is of a sequence of the same networks, and is left as it is."""
        with self._emptied():
            if snapshot.position > self.capacity:
                raise ValueError(f"{snapshot.position} tokens do not fit a capacity of {self.capacity}")
            for backend, on_device, on_host in self._cache_parts(snapshot.position, snapshot.cache):
                backend.write(on_host, on_device)
            self.tokens, self.boundaries = snapshot.tokens.tolist(), set(snapshot.boundaries)
            self.checkpoints = list(snapshot.checkpoints or ())
            self._load_last_checkpoint()
            self.position = self.tapped_from = snapshot.position
            self.prefilled = snapshot.prefilled
            if self.taps and self.taps.nbytes == len(snapshot.taps):
                self._last.backend.write(snapshot.taps, self.taps)
                self.tapped_from = snapshot.tapped_from
            for follower, own in zip(self.followers.values(), snapshot.followers, strict=False):
                follower.restore(own)

    def _cache_parts(self, positions: int, copied: Bytes) -> Iterator[tuple[Backend, Buffer, Bytes]]:
        there = self.layout.cache_parts(positions, len(copied))
        for memory in self.memories:
            for here in memory.layout.cache_parts(positions, memory.cache.nbytes):
                yield memory.backend, memory.cache[here], copied[next(there)]

    def device_bytes(self, capacity: int) -> int:
        """What it would take with that capacity, followers included."""
        own = self.layout.state_bytes + self.layout.cache_bytes(min(capacity, self._context))
        followers = sum(follower.device_bytes(capacity) for follower in self.followers.values())
        return own + (self.taps.nbytes if self.taps else 0) + followers

    def reallocate(self, capacity: int) -> None:
        """Empties it. Each old cache is freed first, and after a failure its capacity is 0."""
        with self._emptied():
            self.capacity, own = 0, min(capacity, self._context)
            for memory in self.memories:
                memory.allocate_cache(0)
            for follower in self.followers.values():
                follower.reallocate(capacity)
            for memory in self.memories:
                memory.allocate_cache(own)
            self.capacity = own

    @contextmanager
    def _emptied(self) -> Iterator[None]:
        """Starts from nothing, and goes back to that if the block does not finish."""
        self.rewind(0)
        try:
            yield
        except BaseException:
            self.rewind(0)
            raise

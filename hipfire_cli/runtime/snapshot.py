"""Copies in host memory of what a sequence holds on the device."""

from collections import abc
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.memory import Buffer
from hipfire_cli.system.machine import available_memory

Bytes = NDArray[np.uint8]
Tokens = abc.Sequence[int] | NDArray[np.int32]

_MEMORY_SHARE = 0.25


def room_for_a_copy() -> float:
    """The most bytes that one more checkpoint or snapshot may take of what the host has left."""
    return _MEMORY_SHARE * available_memory()


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differ[0]) if len(differ) else length


def resume_limit(tokens: Tokens, prompt: Tokens) -> int:
    """The furthest that `prompt` may go on from a sequence of `tokens`.

    The token at that position is unchanged too, since a drafter's row before it may have taken it in. And at
    least the last two are left to be read, so that a drafter gets the first one's hidden state.
    """
    return max(common_prefix(tokens, prompt[:-1]) - 1, 0)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A sequence's state at a position, from which it can go back to `earliest` by itself.

    It never changes, so sequences and snapshots share it. `state` is the bytes of `pinned`, if that is set.
    """

    position: int
    earliest: int
    state: Bytes
    pinned: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Outline:
    """Enough of a conversation to tell how much of a prompt it would save.

    It can go on from each of its `stops`, or if that is None, from anywhere up to `position`.
    Its `tokens` may go further: those have yet to be read by prefill.
    """

    tokens: NDArray[np.int32]
    position: int
    stops: tuple[int, ...] | None
    boundaries: frozenset[int]
    scope: str = ""

    def reach(self, limit: int) -> int:
        if self.stops is None:
            return min(limit, self.position)
        return max((stop for stop in self.stops if stop <= limit), default=0)

    def is_continued_by(self, tokens: Tokens, scope: str) -> bool:
        """Whether they hold all its messages, so that its last reply is the most that they would lose."""
        end = max(self.boundaries, default=self.position)
        return scope == self.scope and common_prefix(self.tokens, tokens) > end


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A whole sequence. `cache` has the layout of a cache on the device that is just large enough.

    `checkpoints` ascend, and if the network has a state, the last is that at `position`. Only a suspended
    request's goes past `prefilled`, into what decode read.
    """

    tokens: NDArray[np.int32]
    position: int
    prefilled: int
    checkpoints: tuple[Checkpoint, ...] | None
    cache: Bytes
    boundaries: frozenset[int] = frozenset()
    taps: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))
    tapped_from: int = 0
    followers: tuple["Snapshot", ...] = ()
    scope: str = ""

    @property
    def outline(self) -> Outline:
        stops = None if self.checkpoints is None else tuple(each.position for each in self.checkpoints)
        return Outline(self.tokens, self.position, stops, self.boundaries, self.scope)

    @property
    def nbytes(self) -> int:
        states = sum(each.state.nbytes for each in self.checkpoints or ())
        followers = sum(each.nbytes for each in self.followers)
        return self.tokens.nbytes + self.cache.nbytes + self.taps.nbytes + states + followers

    def until(self, limit: int) -> "Snapshot":
        """The snapshot as it was at the nearest place up to `limit`. It keeps all its tokens."""
        position = self.outline.reach(limit)
        return replace(
            self,
            position=position,
            prefilled=min(self.prefilled, position),
            checkpoints=self.checkpoints and tuple(c for c in self.checkpoints if c.position <= position),
            tapped_from=min(self.tapped_from, position),
            followers=tuple(follower.until(position) for follower in self.followers),
        )

    def thinned(self) -> "Snapshot":
        """A copy with only the checkpoints that a next turn is likely to use: each can be hundreds of MB."""
        kept = {*self.boundaries, self.position}
        return replace(
            self, checkpoints=self.checkpoints and tuple(c for c in self.checkpoints if c.position in kept)
        )

"""Where layers keep what they remember of a sequence. A layer knows offsets; each sequence has the memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hipfire_cli.backends.abi import DECODE_ROWS, PLAIN_THREADS, Arguments, divide_up, pack, round_up
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Shape
from hipfire_cli.ops.plan import Plan

# In bytes. A cache's capacity is a multiple of it too, so that offsets times the capacity are aligned.
ALIGNMENT = 128


class Ring(NamedTuple):
    """A ring buffer of rows, indexed by position, so that a rejected row is simply overwritten."""

    offset: int
    slots: int
    width: int

    def continued(self, plan: Plan, rows: Buffer, first_column: int = 0) -> Arguments:
        """The ring, and after it this pass's `rows` from `first_column` on."""
        source = {"half_rows" if rows.dtype == np.float16 else "rows": rows.flat()[first_column:]}
        return pack("Ring", table=plan.table(), stride=rows.shape[1], **source, **self._asdict())


def save_to_ring(plan: Plan, ring: Arguments) -> Launch:
    """Saves the last rows, after the kernels that look back have run."""
    grid = divide_up(ring.width, PLAIN_THREADS), min(plan.rows, ring.slots)
    return Launch("movement", "save_to_ring", grid, PLAIN_THREADS, ring)


@dataclass
class StateLayout:
    """What a network needs for each sequence: a state that later tokens overwrite, and a cache that grows."""

    eight_bit_cache: tuple[bool, bool] = False, False  # for attention's keys, and for its values
    state_bytes: int = 0
    position_bytes: int = 0  # of the cache
    recurrent: bool = False  # the state sums up all earlier tokens, so it cannot go back by position
    strips: list[int] = field(default_factory=list)  # the cache's arrays in order, as bytes for a position

    @classmethod
    def joined(cls, parts: Sequence["StateLayout"]) -> "StateLayout":
        """The layout of several devices' layers, in order."""
        return cls(
            parts[-1].eight_bit_cache,
            sum(part.state_bytes for part in parts),
            sum(part.position_bytes for part in parts),
            any(part.recurrent for part in parts),
            [strip for part in parts for strip in part.strips],
        )

    def in_state(self, shape: Shape, dtype: DTypeLike) -> int:
        offset = self.state_bytes
        self.state_bytes += round_up(math.prod(shape) * np.dtype(dtype).itemsize, ALIGNMENT)
        return offset

    def in_cache(self, position_bytes: int, count: int = 1) -> int:
        """`count` arrays by position, which start at the returned offset times the cache's capacity."""
        offset = self.position_bytes
        self.strips += [position_bytes] * count
        self.position_bytes += position_bytes * count
        return offset

    def cache_bytes(self, capacity: int) -> int:
        return self.position_bytes * round_up(capacity, ALIGNMENT)

    def cache_parts(self, positions: int, cache_bytes: int) -> Iterator[slice]:
        """Where the first `positions` lie in a cache of that size."""
        offset = 0
        for strip in self.strips if positions else ():
            yield slice(offset, offset + strip * round_up(positions, ALIGNMENT))
            offset += strip * (cache_bytes // self.position_bytes)

    def ring(self, look_back: int, width: int) -> Ring:
        """A ring buffer, long enough to go back DECODE_ROWS positions and still look back from there."""
        slots = 1 << (look_back + DECODE_ROWS - 1).bit_length()
        return Ring(self.in_state((slots, width), np.float32), slots, width)

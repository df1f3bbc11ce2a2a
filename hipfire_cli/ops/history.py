"""Rings that let a pass look back at earlier rows. They are indexed by position, so rollback is free."""

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, PLAIN_THREADS, Arguments, divide_up, pack
from hipfire_cli.backends.base import Backend, Launch
from hipfire_cli.backends.memory import Buffer


def allocate_ring(backend: Backend, look_back: int, width: int) -> Buffer:
    """Long enough that a decode pass overwrites nothing that it, or a pass after a rollback, reads."""
    return backend.allocate((1 << (look_back + DECODE_ROWS - 1).bit_length(), width), np.float32)


def history(cursor: Buffer, ring: Buffer, rows: Buffer, first_column: int = 0) -> Arguments:
    """The ring, continued by this pass's `rows` from `first_column` on."""
    slots, width = ring.shape
    return pack(
        "History", cursor=cursor, rows=rows.flat()[first_column:], ring=ring, stride=rows.shape[1],
        width=width, slots=slots, row_count=len(rows),
    )  # fmt: skip


def remember(history: Arguments) -> Launch:
    """Saves the last rows, after the kernels that look back have run."""
    grid = divide_up(history.width, PLAIN_THREADS), min(history.row_count, history.slots)
    return Launch("movement", "remember", grid, PLAIN_THREADS, history)

"""Make a CPU kernel's stray read or write a crash: every buffer and matrix lies against a forbidden page."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.runtime.feed import TableReader

GUARD_BYTES = 1 << 26
CHUNK_ROWS = 16  # so that a short prompt fills the scratch buffers to their ends
FREE_BYTES = 1 << 29

_libc = ctypes.CDLL(None)


def fenced(shape, dtype, *, at_end):
    """A zeroed array that ends where a forbidden region starts, or starts where one ends."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    usable = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, usable + 2 * GUARD_BYTES, mmap.MAP_PRIVATE, prot=0), np.uint8)
    first = pages.ctypes.data + GUARD_BYTES
    if _libc.mprotect(ctypes.c_void_p(first), ctypes.c_size_t(usable), mmap.PROT_READ | mmap.PROT_WRITE):
        raise MemoryError(f"{nbytes} bytes")
    inside = (ctypes.c_char * nbytes).from_address(first + (usable - nbytes) * at_end)
    inside.pages = pages
    return np.frombuffer(inside, dtype).reshape(shape)


@contextmanager
def guarded(*, at_end):
    """A row outside a table on disk would be read from a neighbouring tensor, so that is checked too."""
    read = TableReader.read

    def allocate_shared(self, shape, dtype):
        array = fenced(shape, dtype, at_end=at_end)
        return Buffer(array.ctypes.data, array.shape, array.dtype, array), array

    def read_inside(self, rows):
        assert all(0 <= row < self._table.rows for row in np.ravel(rows)), "a row outside the table"
        read(self, rows)

    with (
        patch.object(TableReader, "read", read_inside),
        patch.multiple(
            CpuBackend,
            allocate_shared=allocate_shared,
            upload_matrix=lambda self, matrix: matrix.placed(self.upload(matrix.rows.reshape(-1))),
            free_bytes=lambda self: FREE_BYTES,
            chunk_rows=CHUNK_ROWS,
        ),
    ):
        yield

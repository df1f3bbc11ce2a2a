"""A lookup table that stays on disk: the token embedding, or the n-gram table."""

import os
import time
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.tensor import Tensor

DISK_READ_SECONDS = 40e-6  # a read from the file cache is far quicker


class Table:
    """Rows are read, not mapped, so that a table of 50 GB never counts as the process's memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.type = tensor.type
        self.rows, self.width = tensor.shape
        self.row_bytes = tensor.type.row_bytes(self.width)
        self._tensor = tensor
        self._file = os.open(tensor.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def read(self, rows: Sequence[int], target: NDArray[np.uint8]) -> None:
        """Fill `target`, which is contiguous, with these rows in their stored type."""
        file, size = self._file, self.row_bytes
        offsets = [self._tensor.offset + row * size for row in rows]
        pieces: list[bytes] = []
        started = time.perf_counter()
        for offset in offsets:
            pieces.append(os.pread(file, size, offset))
            now = time.perf_counter()
            if now - started > DISK_READ_SECONDS:
                break
            started = now
        cold = offsets[len(pieces) :]
        if hasattr(os, "posix_fadvise"):
            # Announcing the rest lets the disk fetch them in parallel. Cached rows are spared the cost.
            for offset in cold:
                os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)
        data = b"".join(pieces + [os.pread(file, size, offset) for offset in cold])
        if len(data) != target.size:
            raise ModelError(f"{self._tensor.path} was cut short while it was in use")
        target.data.cast("B")[:] = data

"""A lookup table that stays on disk: the token embedding, or the n-gram table."""

import os
import weakref

from hipfire_cli.weights.tensor import Tensor


class Table:
    """Rows are read, not mapped, so that a table of 50 GB never counts as the process's memory."""

    def __init__(self, tensor: Tensor, scale: float = 1) -> None:
        self.type, self.scale = tensor.type, scale
        self.rows, self.width = tensor.shape
        self.row_bytes = tensor.type.row_bytes(self.width)
        self.path, self.offset = tensor.path, tensor.offset
        self.descriptor = os.open(tensor.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

"""Fetches rows of a table from disk, in one native call."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from hipfire_cli.backends.abi import pack
from hipfire_cli.backends.artifacts import artifact
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import ModelError
from hipfire_cli.weights.tensor import Table


@cache
def _read_rows() -> Callable[..., int]:
    return ctypes.CDLL(str(artifact("cpu", "portable.so"))).read_rows


class RowReader:
    """Fills `target`, which is host memory, with rows in their stored type."""

    def __init__(self, table: Table, target: Buffer) -> None:
        self._rows = np.zeros(target.nbytes // table.row_bytes, np.uint64)
        self._table = table
        arguments = pack(
            "RowRead", rows=self._rows.ctypes.data, target=target, start=table.offset, file=table.descriptor,
            row_bytes=table.row_bytes, count=len(self._rows),
        )  # fmt: skip
        self._call, self._arguments = _read_rows(), ctypes.byref(arguments)

    def read(self, rows: ArrayLike) -> None:
        self._rows[:] = rows
        if not self._call(self._arguments):
            raise ModelError(f"{self._table.path} was cut short or became unreadable while it was in use")

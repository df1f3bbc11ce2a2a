"""A back end that only counts. Loading a model onto it checks the file and tells what memory it needs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hipfire_cli.backends.base import Backend, Program, Step
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Shape


class DryRun(Backend):
    def __init__(self, real: Backend) -> None:
        self.kind, self.name, self.target = real.kind, real.name, real.target
        self.id, self.discrete, self.chunk_rows = real.id, real.discrete, real.chunk_rows
        self.is_gpu = real.is_gpu
        self.weight_bytes = 0
        self.working_bytes = 0
        self.pinned_bytes = 0  # of the host's memory, for a discrete card

    def free_bytes(self) -> int:
        return 0

    def allocate(self, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        self.working_bytes += math.prod(shape) * np.dtype(dtype).itemsize
        return Buffer(0, shape, np.dtype(dtype), None)

    def allocate_shared(self, shape: Shape, dtype: DTypeLike) -> tuple[Buffer, NDArray[Any]]:
        array = np.zeros(shape, dtype)
        if not self.discrete:
            return self.allocate(shape, dtype), array
        self.pinned_bytes += array.nbytes
        return Buffer(0, shape, array.dtype, None), array

    def upload(self, array: NDArray[Any]) -> Buffer:
        self.weight_bytes += array.nbytes
        return Buffer(0, array.shape, array.dtype, None)

    def upload_matrix(self, matrix: HostMatrix) -> Matrix:
        self.weight_bytes += matrix.tiled_bytes
        return matrix.placed(Buffer(0, (matrix.rows.size,), matrix.rows.dtype, None))

    def pin_matrix(self, matrix: HostMatrix) -> Matrix:
        self.pinned_bytes += matrix.tiled_bytes
        return matrix.placed(Buffer(0, (matrix.tiled_bytes,), matrix.rows.dtype, None))

    def read(self, source: Buffer, target: NDArray[np.uint8]) -> None:
        raise TypeError("a dry run computes nothing")

    def write(self, source: NDArray[np.uint8], target: Buffer) -> None:
        raise TypeError("a dry run holds nothing")

    def compile(self, steps: Sequence[Step], *, graph: bool) -> Program:
        return lambda tokens=1: None

    def close(self) -> None:
        pass

"""Views of device memory. Each holds its `owner`, and the memory is freed with the last view."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import GROUP, TILE, Arguments, pack, round_up
from hipfire_cli.weights.tensor import Tensor, TensorType

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Buffer:
    """A C-ordered array."""

    address: int
    shape: Shape
    dtype: np.dtype[Any]
    owner: object = field(repr=False)

    @property
    def packed(self) -> int:
        return self.address

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Buffer":
        start, stop, _ = rows.indices(len(self))
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(
            self.address + start * row_bytes, (stop - start, *self.shape[1:]), self.dtype, self.owner
        )

    def overlaps(self, other: "Buffer") -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes

    def reshape(self, *shape: int) -> "Buffer":
        return Buffer(self.address, shape, self.dtype, self.owner)

    def flat(self) -> "Buffer":
        return self.reshape(math.prod(self.shape))

    def view(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> "Buffer":
        return Buffer(self.address + offset, shape, dtype, self.owner)


@dataclass(frozen=True)
class Matrix:
    """Weights in the back end's own order, one [outputs, inputs] matrix for each expert."""

    data: Buffer
    type: TensorType
    outputs: int
    inputs: int
    expert_bytes: int
    experts: int = 1

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.inputs)

    @property
    def nbytes(self) -> int:
        """The bytes of one expert."""
        return self.outputs * self.row_bytes

    @cached_property
    def packed(self) -> Arguments:
        sizes = {"outputs": self.outputs, "inputs": self.inputs, "row_bytes": self.row_bytes}
        return pack("Matrix", data=self.data, format=self.type.id, expert_bytes=self.expert_bytes, **sizes)

    def halves(self) -> tuple["Matrix", "Matrix"]:
        """The first and second half of the outputs; each must be whole tiles."""
        first = replace(self, outputs=self.outputs // 2)
        return first, replace(first, data=self.data[first.nbytes :])


@dataclass(frozen=True)
class HostMatrix:
    """A tensor as the kernels need it: whole groups in a row, and whole tiles in each of several experts."""

    type: TensorType
    outputs: int
    inputs: int
    rows: NDArray[np.uint8]  # [experts, outputs or more, bytes]
    source: tuple[Path, int] | None  # the file and offset that hold `rows`, unless it was padded

    @classmethod
    def of(cls, tensor: Tensor) -> "HostMatrix":
        *leading, outputs, width = (1, *tensor.shape)
        rows = tensor.data.reshape(math.prod(leading), outputs, -1)
        inputs = round_up(width, GROUP)
        extra_rows = -outputs % TILE if len(rows) > 1 else 0
        extra_bytes = tensor.type.row_bytes(inputs) - rows.shape[2]
        if extra_rows or extra_bytes:
            return cls(
                tensor.type, outputs, inputs, np.pad(rows, ((0, 0), (0, extra_rows), (0, extra_bytes))), None
            )
        return cls(tensor.type, outputs, inputs, rows, (tensor.path, tensor.offset))

    @property
    def tiled_bytes(self) -> int:
        return round_up(self.rows.size, TILE * self.rows.shape[-1])

    def placed(self, data: Buffer) -> Matrix:
        return Matrix(data, self.type, self.outputs, self.inputs, self.rows[0].size, len(self.rows))

"""A GGUF file's tensors: their quantisation types, a view of one's bytes, and tables read row by row."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError
from hipfire_cli.system.files import handle_of, open_for_random_reads


@dataclass(frozen=True)
class TensorType:
    """A storage format. A row is a whole number of blocks, each `block_weights` weights in `block_bytes`."""

    id: int
    name: str
    block_weights: int
    block_bytes: int

    def row_bytes(self, width: int) -> int:
        return width // self.block_weights * self.block_bytes


F32 = TensorType(0, "F32", 1, 4)
F16 = TensorType(1, "F16", 1, 2)
Q4_0 = TensorType(2, "Q4_0", 32, 18)
Q5_0 = TensorType(6, "Q5_0", 32, 22)
Q8_0 = TensorType(8, "Q8_0", 32, 34)
Q4_K = TensorType(12, "Q4_K", 256, 144)
Q6_K = TensorType(14, "Q6_K", 256, 210)
BF16 = TensorType(30, "BF16", 1, 2)

# The gaps are ids that ggml has retired.
TYPES: dict[int, TensorType] = {
    type_.id: type_
    for type_ in (
        F32,
        F16,
        Q4_0,
        TensorType(3, "Q4_1", 32, 20),
        Q5_0,
        TensorType(7, "Q5_1", 32, 24),
        Q8_0,
        TensorType(9, "Q8_1", 32, 36),
        TensorType(10, "Q2_K", 256, 84),
        TensorType(11, "Q3_K", 256, 110),
        Q4_K,
        TensorType(13, "Q5_K", 256, 176),
        Q6_K,
        TensorType(15, "Q8_K", 256, 292),
        TensorType(16, "IQ2_XXS", 256, 66),
        TensorType(17, "IQ2_XS", 256, 74),
        TensorType(18, "IQ3_XXS", 256, 98),
        TensorType(19, "IQ1_S", 256, 50),
        TensorType(20, "IQ4_NL", 32, 18),
        TensorType(21, "IQ3_S", 256, 110),
        TensorType(22, "IQ2_S", 256, 82),
        TensorType(23, "IQ4_XS", 256, 136),
        TensorType(24, "I8", 1, 1),
        TensorType(25, "I16", 1, 2),
        TensorType(26, "I32", 1, 4),
        TensorType(27, "I64", 1, 8),
        TensorType(28, "F64", 1, 8),
        TensorType(29, "IQ1_M", 256, 56),
        BF16,
        TensorType(34, "TQ1_0", 256, 54),
        TensorType(35, "TQ2_0", 256, 66),
        TensorType(39, "MXFP4", 32, 17),
        TensorType(40, "NVFP4", 64, 36),
        TensorType(41, "Q1_0", 128, 18),
        TensorType(42, "Q2_0", 64, 18),
        TensorType(43, "F8_E4M3", 1, 1),
    )
}


Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("quants", "i1", Q8_0.block_weights)])

_HARMLESS_BYTE = 0x3C  # repeated, it is a modest positive number in every float type
_LONGEST_PLACEHOLDER_ROW = 1 << 24


@dataclass(frozen=True, eq=False)
class Tensor:
    """A memory-mapped tensor.

    `shape` is in NumPy order, [out, in]; `data` is read-only, [*shape[:-1], bytes in a row].
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]
    path: Path
    offset: int
    data: NDArray[np.uint8] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return self.data.size

    def floats(self) -> NDArray[np.float32]:
        """A float32 copy of the whole tensor, so meant for small ones."""
        raw = self.data.reshape(-1)
        values: NDArray[np.float32]
        if self.type == F32:
            values = raw.view("<f4").copy()
        elif self.type == F16:
            values = raw.view("<f2").astype(np.float32)
        elif self.type == BF16:
            values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        elif self.type == Q8_0:
            blocks = raw.view(Q8_0_BLOCK)
            values = blocks["scale"].astype(np.float32)[:, None] * blocks["quants"]
        else:
            raise ModelError(
                f"{self.path}: tensor {self.name} is {self.type.name}; it must be F32, F16, BF16 or Q8_0"
            )
        return values.reshape(self.shape)


def placeholder(type_: TensorType, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Stands for the `data` of a tensor that is only planned with. It takes one row's memory at most."""
    row_bytes = type_.row_bytes(shape[-1])
    row = np.full(row_bytes if row_bytes <= _LONGEST_PLACEHOLDER_ROW else 1, _HARMLESS_BYTE, np.uint8)
    return np.broadcast_to(row, (*shape[:-1], row_bytes))


class Table:
    """A lookup table that stays on disk: the token embedding, or the n-gram table.

    Rows are read, not mapped, so that a table of 50 GB never counts as the process's memory.
    """

    def __init__(self, tensor: Tensor, scale: float = 1) -> None:
        self.type, self.scale = tensor.type, scale
        self.rows, self.width = tensor.shape
        self.row_bytes = tensor.type.row_bytes(self.width)
        self.path, self.offset = tensor.path, tensor.offset
        self.handle = handle_of(file := open_for_random_reads(tensor.path))
        weakref.finalize(self, file.close)

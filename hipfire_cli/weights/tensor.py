"""One tensor of a GGUF file: where it lies, and a view of its bytes."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.types import BF16, F16, F32, Q8_0, TensorType

Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("quants", "i1", Q8_0.block_weights)])


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is in NumPy order, [out, in]; `data` is read-only, [*shape[:-1], bytes in a row]."""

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

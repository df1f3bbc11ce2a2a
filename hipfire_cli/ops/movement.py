"""Ops that move or re-encode data."""

import numpy as np

from hipfire_cli.backends.abi import GROUP, PLAIN_THREADS, TILE, divide_up, pack, round_up
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.plan import Plan
from hipfire_cli.weights.tensor import Q4_0, TensorType

CELL_BYTES = 16


def copy(plan: Plan, source: Buffer, target: Buffer) -> None:
    """Of whole cells."""
    cells = source.nbytes // CELL_BYTES
    launch = Launch("movement", "copy", (divide_up(cells, PLAIN_THREADS),), PLAIN_THREADS)
    plan.add("copy", pack("Copy", source=source, target=target, cells=cells), launch)


def expand(plan: Plan, source: Buffer, type_: TensorType, target: Buffer, scale: float = 1) -> None:
    """Dequantise table rows [rows, parts, bytes], times `scale`, and join the parts.

    A target of [rows, copies, width] gets that many copies. Up to 28 bytes past the source may be read.
    """
    rows, parts, part_bytes = source.shape
    width = part_bytes // type_.block_bytes * type_.block_weights
    copies = target.shape[1] if len(target.shape) == 3 else 1
    arguments = pack(
        "Expand", source=source, format=type_.id, part_bytes=part_bytes, part_width=width, parts=parts,
        copies=copies, stride=copies * target.shape[-1], rows=rows, scale=scale,
        **{"halves" if target.dtype == np.float16 else "floats": target},
    )  # fmt: skip
    grid = divide_up(parts * divide_up(width, 8), PLAIN_THREADS), rows
    plan.add("expand", arguments, Launch("movement", "expand", grid, PLAIN_THREADS))


def low_bit_copy(plan: Plan, source: Matrix) -> Matrix:
    """A new Q4_0 matrix, filled when the plan runs."""
    nbytes = round_up(source.outputs, TILE) * Q4_0.row_bytes(source.inputs)
    data = plan.workspace.backend.allocate((nbytes,), np.uint8)
    grid = divide_up(source.outputs, TILE), divide_up(TILE * source.inputs // GROUP, PLAIN_THREADS)
    launch = Launch("movement", "requantize", grid, PLAIN_THREADS)
    plan.add("requantize", pack("Requantize", source=source, target=data), launch)
    return Matrix(data, Q4_0, source.outputs, source.inputs, nbytes)

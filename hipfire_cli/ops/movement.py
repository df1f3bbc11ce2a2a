"""Ops that move or re-encode data."""

import numpy as np

from hipfire_cli.backends.abi import GROUP, PLAIN_THREADS, TILE, WAVE, divide_up, pack, round_up
from hipfire_cli.backends.base import Backend, Launch, PerToken
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.plan import Plan
from hipfire_cli.weights.tensor import F32, Q4_0, TensorType

CELL_BYTES = 16


def copy(plan: Plan, source: Buffer, target: Buffer, *, by_row: bool = False) -> None:
    """Copies whole cells. `by_row` lets a prefill leave out the rows that it has no tokens for."""
    block_bytes = PLAIN_THREADS * CELL_BYTES
    blocks = plan.blocks(source.nbytes, block_bytes) if by_row else divide_up(source.nbytes, block_bytes)
    arguments = pack("Copy", source=source, target=target, cells=divide_up(source.nbytes, CELL_BYTES))
    plan.add("copy", arguments, Launch("movement", "copy", (blocks,), PLAIN_THREADS))


def tap(plan: Plan, residual: Buffer, index: int, chunk: Buffer | None = None) -> None:
    """Keep the last rows of each sequence as its tap number `index`, and every row in `chunk`."""
    rows, streams, width = residual.shape
    arguments = pack(
        "Tap", table=plan.table(), residual=residual, chunk=chunk, index=index, width=streams * width
    )
    grid = divide_up(streams * width, 4 * PLAIN_THREADS), plan.blocks(rows)
    plan.add("tap", arguments, Launch("movement", "tap", grid, PLAIN_THREADS))


def expand(plan: Plan, source: Buffer, type_: TensorType, target: Buffer, scale: float = 1) -> None:
    """Dequantise table rows [rows, parts, bytes], times `scale`, and join the parts.

    A target of [rows, copies, width] gets that many copies. Up to 28 bytes past the source may be read.
    """
    rows, parts, part_bytes = source.shape
    width = part_bytes // type_.block_bytes * type_.block_weights
    copies = target.shape[1] if len(target.shape) == 3 else 1
    arguments = pack(
        "Expand", source=source, format=type_.id, part_bytes=part_bytes, part_width=width, parts=parts,
        copies=copies, stride=copies * target.shape[-1], rows=plan.count(rows), scale=scale,
        **{"halves" if target.dtype == np.float16 else "floats": target},
    )  # fmt: skip
    grid = divide_up(parts * divide_up(width, 8), PLAIN_THREADS), plan.blocks(rows)
    plan.add("expand", arguments, Launch("movement", "expand", grid, PLAIN_THREADS))


def as_halves(plan: Plan, floats: Buffer, scale: float = 1, y: Buffer | None = None) -> Buffer:
    """Rows of floats times `scale`, as a matrix's input."""
    rows, width = len(floats), floats.shape[-1]
    y = y or plan.activations(rows, width)
    expand(plan, floats.view(0, (rows, 1, F32.row_bytes(width)), np.dtype(np.uint8)), F32, y, scale)
    return y


def low_bit_matrix(backend: Backend, outputs: int, inputs: int) -> Matrix:
    """Room for `requantize_rows` to fill."""
    nbytes = round_up(outputs, TILE) * Q4_0.row_bytes(inputs)
    return Matrix(backend.allocate((nbytes,), np.uint8, zeroed=True), Q4_0, outputs, inputs, nbytes)


def requantize_rows(
    plan: Plan, source: Matrix, target: Matrix, tokens: Buffer, changes: Buffer, count: Buffer
) -> None:
    """For the first `count` pairs of an entry and a row: round that row of `source` into that entry of
    `target`, and note it in `tokens`. The plan is run with that count.
    """
    arguments = pack(
        "Requantize", source=source, target=target.data, tokens=tokens, changes=changes, count=count
    )
    grid = PerToken(1, 1), divide_up(source.inputs // GROUP, WAVE)
    plan.add("requantize", arguments, Launch("movement", "requantize", grid, WAVE))

"""The ops of a vision tower, and the one that puts its rows into a prompt.

A tower's plan is a prefill of exactly its picture's tokens, and each token has a square of patches.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hipfire_cli.backends.abi import GROUP, PLAIN_THREADS, Arguments, divide_up, pack, round_up
from hipfire_cli.backends.base import GridAxis, Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.encoder import Biased
from hipfire_cli.ops.plan import Plan

MAX_HEAD = CONSTANTS["MAX_PATCH_HEAD"]
# The halves of scratch that a patch's head takes.
QUERY_HALVES, KEY_HALVES = 3 * GROUP, 2 * CONSTANTS["PADDED_PATCH_HEAD"]


class PatchGrid(NamedTuple):
    """A picture's patches. As rows they go in squares of `merge` by `merge`, one for each token."""

    height: int
    width: int
    merge: int

    @property
    def patches(self) -> int:
        return self.height * self.width

    @property
    def packed(self) -> Arguments:
        return pack("PatchGrid", **self._asdict())


class Heads(NamedTuple):
    """A tower's attention. `norms` are the queries' and the keys'; with them the values are normed too."""

    number: int
    size: int
    scale: float  # of the scores
    eps: float
    norms: Sequence[Buffer] = ()
    turns_halves: bool = False  # RoPE turns the first half by x and the second by y


def _by_row(plan: Plan, op: str, arguments: Arguments, rows: GridAxis) -> None:
    plan.add(op, arguments, Launch("vision", op, (rows,), PLAIN_THREADS))


def patches(
    plan: Plan, pixels: Buffer, grid: PatchGrid, scale: Sequence[float], shift: Sequence[float]
) -> Buffer:
    """Cuts [height, width, 3] bytes into rows of [3, side, side], as byte * scale + shift by channel."""
    side = len(pixels) // grid.height
    y = plan.scratch(grid.patches, (3 * side * side,))
    arguments = pack("Patches", pixels=pixels, y=y, grid=grid, side=side, scale=[*scale], shift=[*shift])
    _by_row(plan, "patches", arguments, grid.patches)
    return y


def add_places(plan: Plan, x: Buffer, table: Buffer, grid: PatchGrid, *, by_axis: bool) -> None:
    """Adds each patch's place. The `table` is a square to stretch, or has rows for x and then for y."""
    _, side, width = table.shape
    arguments = pack("Places", x=x, table=table, grid=grid, side=side, by_axis=by_axis, width=width)
    _by_row(plan, "places", arguments, grid.patches)


def sum_rows(plan: Plan, x: Buffer, count: int, gain: float, standard: Sequence[Buffer] = ()) -> Buffer:
    """`gain` times the sum of each `count` rows. Any `standard` is an offset to take off, and a scale."""
    rows, width = len(x) // count, x.shape[1]
    y, (offset, scale) = plan.scratch(rows, (width,)), standard or (None, None)
    arguments = pack(
        "SumRows", x=x, offset=offset, scale=scale, y=y, count=count, width=width, rows=rows, gain=gain
    )
    _by_row(plan, "sum_rows", arguments, rows)
    return y


def attend_patches(
    plan: Plan, heads: Heads, projected: Sequence[Biased], grid: PatchGrid, angles: Buffer | None
) -> Buffer:
    """Attention among all patches. Their queries, keys and values are `projected` apart, or side by side.

    `angles` are RoPE's, as [coordinate, a quarter of a head, cosine and sine].
    """
    rows, width, first = grid.patches, heads.number * heads.size, projected[0].values
    assert first
    if len(projected) == 1:
        projected = [
            Biased(*(each and each.flat()[at * width :] for each in projected[0])) for at in range(3)
        ]
    y, whole = plan.activations(rows, width), round_up(rows, CONSTANTS["PATCH_CHUNK"])
    queries, keys = (
        plan.scratch(whole, (heads.number, size), np.float16) for size in (QUERY_HALVES, KEY_HALVES)
    )
    values, biases = map(list, zip(*projected, strict=True))
    arguments = pack(
        "PatchAttention", projected=values, bias=biases, norm=[*heads.norms], angles=angles, queries=queries,
        keys=keys, y=y, grid=grid, stride=first.shape[1], y_stride=y.shape[1], heads=heads.number,
        size=heads.size, turns_halves=heads.turns_halves, scale=heads.scale, eps=heads.eps,
    )  # fmt: skip
    launch = Launch("vision_attention", "split_heads", (whole // GROUP, heads.number, 3), PLAIN_THREADS)
    plan.add("split_heads", arguments, launch)
    kernel = f"attend_patches_{64 if heads.size <= 64 else MAX_HEAD}"
    blocks = divide_up(rows, CONSTANTS["PATCH_QUERIES"]), heads.number
    plan.add("attend_patches", arguments, launch._replace(kernel=kernel, grid=blocks))
    return y


def place_pictures(plan: Plan, sources: Buffer | None, embedded: Buffer) -> None:
    """Replaces each row, in all its streams, for which `sources` has the address of a picture's."""
    if sources:
        rows, width = len(embedded), embedded.shape[-1]
        copies = math.prod(embedded.shape[1:-1])
        arguments = pack(
            "PictureRows", sources=sources, target=embedded, copies=copies, width=width, rows=plan.count(rows)
        )
        _by_row(plan, "picture_rows", arguments, plan.blocks(rows))

"""The norm and the activation of encoders, both of pictures and of texts. They run only in prefills."""

import math
from typing import NamedTuple

import numpy as np

from hipfire_cli.backends.abi import PLAIN_THREADS, Arguments, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan

TANH_GELU, EXACT_GELU = CONSTANTS["TANH_GELU"], CONSTANTS["EXACT_GELU"]

Limits = tuple[float, float]
NO_LIMITS = -math.inf, math.inf


class Norm(NamedTuple):
    """A LayerNorm, or unless it is `centred`, an RMS norm."""

    eps: float
    weight: Buffer | None = None
    bias: Buffer | None = None
    centred: bool = False


class Biased(NamedTuple):
    """Rows of floats, with a bias that the op which reads them still has to add."""

    values: Buffer | None
    bias: Buffer | None = None


def _by_row(plan: Plan, op: str, arguments: Arguments, rows: int) -> None:
    plan.add(op, arguments, Launch("encoder", op, (plan.blocks(rows),), PLAIN_THREADS))


def layer_norm(
    plan: Plan,
    x: Buffer,
    norm: Norm,
    addition: Biased | None = None,
    *,
    in_place: bool = False,
    merge: int = 1,
    y: Buffer | None = None,
) -> Buffer:
    """Adds into `x`, and returns its norm: `in_place`, or as a matrix's input with `merge` rows in each.

    A `y` that is given gets that input in either case.
    """
    (rows, width), (values, bias) = x.shape, addition or (None, None)
    y = y or (None if in_place else plan.activations(rows // merge, merge * width))
    arguments = pack(
        "LayerNorm", x=x, addition=values, addition_bias=bias, y=y, width=width, rows=plan.count(rows),
        stride=y.shape[1] if y and merge == 1 else width, in_place=in_place, **norm._asdict(),
    )  # fmt: skip
    _by_row(plan, "layer_norm", arguments, rows)
    return y or x


def activate(
    plan: Plan, x: Biased, function: int = 0, *, limits: Limits = NO_LIMITS, factors: Buffer | None = None,
    scale: float = 1, in_place: bool = False,
) -> Buffer:  # fmt: skip
    """function(x within `limits`) * factors * scale: `in_place`, or as a matrix's input. x may be one."""
    assert x.values
    rows, width = x.values.shape
    y = None if in_place else plan.activations(rows, width)
    arguments = pack(
        "Activate", bias=x.bias, factors=factors, y=y, stride=y.shape[1] if y else width, width=width,
        rows=plan.count(rows), function=function, low=limits[0], high=limits[1], scale=scale,
        **{"half_x" if x.values.dtype == np.float16 else "x": x.values},
    )  # fmt: skip
    _by_row(plan, "activate", arguments, rows)
    return y or x.values

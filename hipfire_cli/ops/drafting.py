"""The ops that only drafters have."""

from collections.abc import Sequence

from hipfire_cli.backends.abi import PLAIN_THREADS, divide_up, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan


def join_taps(
    plan: Plan,
    taps: Sequence[int],
    shape: tuple[int, int],
    eps: float,
    norm: Buffer | None = None,
    *,
    together: bool = False,
    y: Buffer | None = None,
) -> Buffer:
    """These taps of each span's `source`, side by side. Each is [streams, width], and is averaged to one.

    With `norm` they are normed, singly or `together`. Without, they are divided by HEADROOM.
    """
    (streams, width), count = shape, len(taps)
    y = y or plan.activations(plan.rows, count * width)
    arguments = pack(
        "JoinTaps", table=plan.table(), norm=norm, y=y, taps=list(taps), count=count,
        normed_together=count if together else 1, streams=streams, width=width, eps=eps,
    )  # fmt: skip
    grid = plan.blocks(plan.rows), count
    plan.add("join_taps", arguments, Launch("drafting", "join_taps", grid, PLAIN_THREADS))
    return y


def head_input(
    plan: Plan,
    embedding: Buffer,
    streams: int,
    norms: tuple[Buffer, Buffer],
    eps: float,
    *,
    hidden: Buffer | None = None,
    residual: Buffer | None = None,
    residual_normed: bool = False,
) -> Buffer:
    """For each row and stream: the normed embedding, then that stream of the normed hidden state.

    The hidden states are HEADROOM times `hidden`, or else each span's `source`. They are normed over all
    their streams at once, and also start the `residual`.
    """
    rows, width = embedding.shape
    y = plan.activations(rows, streams * 2 * width)
    arguments = pack(
        "HeadInput", table=plan.table(), embedding=embedding, hidden=hidden, embedding_norm=norms[0],
        hidden_norm=norms[1], y=y, residual=residual, residual_normed=residual_normed, width=width,
        streams=streams, eps=eps,
    )  # fmt: skip
    grid = plan.blocks(rows), streams
    plan.add("head_input", arguments, Launch("drafting", "head_input", grid, PLAIN_THREADS))
    return y.reshape(rows * streams, 2 * width)


def convolve_input(plan: Plan, base: Buffer, dynamic: Buffer, x: Buffer) -> Buffer:
    """The first side of a convolution along a block's rows, on activations.

    `base` is [sides, taps, width], and each row of `dynamic` adds [sides, taps, groups of channels] to it.
    """
    y = plan.activations(len(x), base.shape[2])
    _convolve(plan, base, dynamic, 0, x=x, y=y)
    return y


def convolve_into(plan: Plan, base: Buffer, dynamic: Buffer, addition: Buffer, residual: Buffer) -> None:
    """The second side, on floats, added into the residual."""
    _convolve(plan, base, dynamic, 1, addition=addition, residual=residual)


def _convolve(plan: Plan, base: Buffer, dynamic: Buffer, side: int, **operands: Buffer) -> None:
    (sides, taps, width), (rows, stride) = base.shape, dynamic.shape
    arguments = pack(
        "BlockConvolution", base=base[side:], dynamic=dynamic.flat()[side * stride // sides :], stride=stride,
        taps=taps, group=sides * taps * width // stride, width=width, rows=rows, **operands,
    )  # fmt: skip
    grid = divide_up(width, PLAIN_THREADS), rows
    plan.add("block_convolution", arguments, Launch("drafting", "block_convolution", grid, PLAIN_THREADS))

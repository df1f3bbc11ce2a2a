"""The residual streams, as the ops that add to them and the mixer that reads them see them."""

from hipfire_cli.backends.abi import TILE, Arguments, pack
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan


def streams_of(plan: Plan, residual: Buffer, inject: Buffer | None = None) -> Arguments:
    rows, streams, width = residual.shape
    return pack(
        "Residual", values=residual, inject=inject, streams=streams, width=width, rows=rows,
        weighted=plan.activations("weighted residual", rows, streams * width),
        squares=plan.scratch("residual squares", rows, (streams, width // TILE)),
    )  # fmt: skip


def weigh_in_last_op(plan: Plan, residual: Buffer, norm: Buffer) -> bool:
    """If the last op adds to this residual, have it prepare the mixer's input too, which saves a launch."""
    into = getattr(plan.steps[-1].arguments, "into", None) if plan.steps else None
    if into is None or (into.values, into.rows) != (residual.address, len(residual)):
        return False
    into.next_norm = norm.address
    return True

"""Routed experts and the shared one, from routing to the residual."""

from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import CONSTANTS, PLAIN_THREADS, TILE, WAVE, divide_up, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.linear import (
    EXPERT_PREFILL_ROWS,
    MAX_SLICES,
    PREFILL_OUTPUTS,
    PREFILL_THREADS,
    SWIGLU_THREADS,
)
from hipfire_cli.ops.plan import Plan


@dataclass(frozen=True)
class FeedForward:
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def nbytes(self) -> int:
        return self.gate.nbytes + self.up.nbytes + self.down.nbytes


@dataclass(frozen=True)
class Experts:
    routed: FeedForward
    shared: FeedForward
    used: int


def experts_into(
    plan: Plan, experts: Experts, x: Buffer, logits: Buffer, residual: Buffer, inject: Buffer | None
) -> None:
    """`logits` has the router's output for each expert, then the shared expert's gate."""
    (rows, streams, width), count, slots = residual.shape, logits.shape[1] - 1, experts.used + 1
    both = experts.routed, experts.shared
    hidden_width = max(part.down.inputs for part in both)
    prefill_scratch = {}
    if plan.prefill:
        prefill_scratch = {
            "members": plan.scratch("members", rows, (count + 1,), np.int32),
            "counts": plan.workspace.get("counts", (count + 1,), np.int32),
            "results": plan.scratch("expert results", rows, (slots, width)),
        }
        row_blocks = min(divide_up(rows, EXPERT_PREFILL_ROWS), CONSTANTS["EXPERT_ROW_BLOCKS"])
        shapes = {
            "route_prefill": ((rows,), WAVE),
            "group_prefill": ((count + 1,), WAVE),
            "up_prefill": (
                (row_blocks, divide_up(hidden_width, PREFILL_OUTPUTS), count + 1),
                PREFILL_THREADS,
            ),
            "down_prefill": ((row_blocks, divide_up(width, PREFILL_OUTPUTS), count + 1), PREFILL_THREADS),
            "sum_prefill": ((divide_up(width, PLAIN_THREADS), rows), PLAIN_THREADS),
        }
    else:
        shapes = {
            "up_decode": ((hidden_width // TILE, rows * slots), SWIGLU_THREADS),
            "down_decode": ((width // TILE,), MAX_SLICES * WAVE),
        }
    arguments = pack(
        "Experts", gate=[part.gate for part in both], up=[part.up for part in both],
        down=[part.down for part in both], x=x, logits=logits, inject=inject, residual=residual,
        choices=plan.scratch("choices", rows, (slots,), np.int32),
        shares=plan.scratch("shares", rows, (slots,)),
        hidden=plan.scratch("expert hidden", rows, (slots, hidden_width), np.float16),
        experts=count, used=experts.used, hidden_stride=hidden_width, streams=streams, rows=rows,
        **prefill_scratch,
    )  # fmt: skip
    plan.add(
        "experts",
        arguments,
        *(Launch("experts", f"experts_{name}", *shape) for name, shape in shapes.items()),
    )

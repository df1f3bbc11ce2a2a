"""Routed experts and the shared one, from routing to the residual."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import CONSTANTS, PLAIN_THREADS, TILE, WAVE, divide_up, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Matrix, Shape
from hipfire_cli.ops.linear import (
    DECODE_THREADS,
    PREFILL_OUTPUTS,
    PREFILL_ROWS,
    PREFILL_THREADS,
    SWIGLU_THREADS,
    built_for,
    output_blocks,
    segments,
)
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import streams_of

ROUTER_PARTS = CONSTANTS["ROUTER_PARTS"]
# With this many choices for each expert, few go unused, and one bulk copy beats reading them over the bus.
BULK_CHOICES = 2


@dataclass(frozen=True)
class FeedForward:
    gate: Matrix
    up: Matrix
    down: Matrix

    def streamed(self, plan: Plan) -> "FeedForward":
        """Copies to the device whatever of it lives in host memory."""
        matrices = self.gate, self.up, self.down
        # A merged gate and up share one transfer.
        transfers = {id(matrix.transfer): matrix.transfer for matrix in matrices if matrix.transfer}
        for transfer in transfers.values():
            copy(plan, *transfer)
        return FeedForward(*(matrix.landed() for matrix in matrices))


@dataclass(frozen=True)
class Experts:
    router: list[Matrix]  # a logit for each expert, then the shared expert's gate
    routed: FeedForward
    shared: FeedForward
    used: int

    @property
    def hidden_width(self) -> int:
        return max(self.routed.down.inputs, self.shared.down.inputs)


def experts_into(plan: Plan, experts: Experts, x: Buffer, residual: Buffer, inject: Buffer | None) -> None:
    (rows, _, width), count, slots = residual.shape, experts.routed.down.experts, experts.used + 1
    in_bulk = plan.prefill and rows * experts.used >= BULK_CHOICES * count
    both = experts.routed.streamed(plan) if in_bulk else experts.routed, experts.shared
    if plan.prefill:
        launches = _prefill_launches(experts, rows)
        scratch = {
            "members": plan.scratch("members", rows, (count + 1,), np.int32),
            "counts": plan.workspace.get("counts", (count + 1,), np.int32),
            "results": plan.scratch("expert results", rows, (slots, width), np.float16),
        }
    else:
        launches = _decode_launches(experts, rows)
        scratch = {"takers": plan.scratch("takers", rows, (slots,), np.uint64)}
    arguments = pack(
        "Experts", router=segments(experts.router), gate=[part.gate for part in both],
        up=[part.up for part in both], down=[part.down for part in both], x=x,
        into=streams_of(plan, residual, inject),
        logits=plan.scratch("router logits", rows, (ROUTER_PARTS, count + 1)),
        choices=plan.scratch("choices", rows, (slots,), np.int32),
        shares=plan.scratch("shares", rows, (slots,)),
        hidden=plan.activations("expert hidden", rows, slots * experts.hidden_width),
        experts=count, used=experts.used, hidden_stride=experts.hidden_width, rows=rows,
        **scratch,
    )  # fmt: skip
    plan.add("experts", arguments, *launches)


def _decode_launches(experts: Experts, rows: int) -> list[Launch]:
    shapes = {
        "router": ((output_blocks(experts.router, TILE), ROUTER_PARTS), DECODE_THREADS),
        "route": ((1,), rows * WAVE),
        "up": ((experts.hidden_width // TILE, rows * (experts.used + 1)), SWIGLU_THREADS),
        "down": ((experts.routed.down.outputs // TILE,), DECODE_THREADS),
    }
    return _launches(experts, "experts", "decode", shapes)


def _prefill_launches(experts: Experts, rows: int) -> list[Launch]:
    width, lists, row_blocks = (
        experts.routed.down.outputs,
        experts.routed.down.experts + 1,
        divide_up(rows, PREFILL_ROWS),
    )
    by_expert = min(row_blocks, CONSTANTS["EXPERT_ROW_BLOCKS"]), lists
    shapes = {
        "router": (
            (row_blocks, output_blocks(experts.router, PREFILL_OUTPUTS), ROUTER_PARTS),
            PREFILL_THREADS,
        ),
        "route": ((rows,), WAVE),
        "group": ((lists,), PLAIN_THREADS),
        "up": ((divide_up(experts.hidden_width, PREFILL_OUTPUTS), *by_expert), PREFILL_THREADS),
        "down": ((divide_up(width, PREFILL_OUTPUTS), *by_expert), PREFILL_THREADS),
        "sum": ((divide_up(width, PLAIN_THREADS), rows), PLAIN_THREADS),
    }
    return _launches(experts, "experts_prefill", "prefill", shapes)


def _launches(
    experts: Experts, family: str, phase: str, shapes: Mapping[str, tuple[Shape, int]]
) -> list[Launch]:
    routed, shared = experts.routed, experts.shared
    reads = {
        "router": experts.router,
        "up": [routed.gate, routed.up, shared.gate, shared.up],
        "down": [routed.down, shared.down],
    }
    return [
        Launch(built_for(family, *reads.get(name, ())), f"experts_{name}_{phase}", *shape)
        for name, shape in shapes.items()
    ]

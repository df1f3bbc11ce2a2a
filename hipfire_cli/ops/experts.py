"""Routed experts and the shared one, from routing to the residual."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, DECODE_THREADS, PLAIN_THREADS, TILE, WAVE, divide_up, pack
from hipfire_cli.backends.base import GridAxis, Launch, PerToken
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.expert_cache import ExpertCache
from hipfire_cli.ops.linear import (
    PREFILL_OUTPUTS,
    PREFILL_ROWS,
    PREFILL_THREADS,
    SWIGLU_THREADS,
    module_for,
    output_blocks,
    segments,
)
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual

ROUTER_PARTS = CONSTANTS["ROUTER_PARTS"]


@dataclass(frozen=True)
class FeedForward:
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Experts:
    router: list[Matrix]  # a logit for each expert, then any shared expert's gate
    routed: FeedForward
    shared: FeedForward | None
    used: int
    cache: ExpertCache | None = None  # if the routed ones are in host memory
    scales: Buffer | None = None  # of each routed one's share
    gelu: bool = False  # as for `swiglu`

    @property
    def parts(self) -> list[FeedForward]:
        return [self.routed, self.shared] if self.shared else [self.routed]

    @property
    def hidden_width(self) -> int:
        return max(part.down.inputs for part in self.parts)


def experts_into(
    plan: Plan,
    experts: Experts,
    x: Buffer,
    residual: Residual,
    inject: Buffer | None,
    router_x: Buffer | None = None,
) -> None:
    (rows, _, width), count, slots = residual.values.shape, experts.routed.down.experts, experts.used + 1
    both, choices = experts.parts, plan.scratch(rows, (slots,), np.int32)
    if plan.prefill:
        launches = _prefill_launches(plan, experts, rows)
        scratch = {
            "members": plan.scratch(rows, (count + 1,), np.int32),
            "counts": plan.buffer((count + 1,), np.int32),
            "results": plan.scratch(rows, (slots, width), np.float16),
        }
    else:
        launches = _decode_launches(plan, experts, rows)
        scratch = {"slot_maps": plan.scratch(rows, (slots, DECODE_ROWS), np.uint8)}
    shifts = None
    if experts.cache:
        caching, shifts = experts.cache.launches(plan, choices, scratch.get("counts"))
        up = next(at for at, launch in enumerate(launches) if launch.kernel.startswith("experts_up"))
        launches[up:up] = caching
    arguments = pack(
        "Experts", router=segments(experts.router), gate=[part.gate for part in both],
        up=[part.up for part in both], down=[part.down for part in both], x=x, shifts=shifts,
        into=residual.arguments(plan, inject),
        router_x=router_x or x, scales=experts.scales, gelu=experts.gelu,
        logits=plan.scratch(rows, (ROUTER_PARTS, count + 1)),
        choices=choices,
        shares=plan.scratch(rows, (slots,)),
        hidden=plan.activations(rows, slots * experts.hidden_width),
        experts=count, used=experts.used, hidden_stride=experts.hidden_width, rows=plan.count(rows),
        **scratch,
    )  # fmt: skip
    plan.add("experts", arguments, *launches)


def _decode_launches(plan: Plan, experts: Experts, rows: int) -> list[Launch]:
    shapes: dict[str, tuple[tuple[GridAxis, ...], int]] = {
        "router": ((output_blocks(experts.router, TILE), ROUTER_PARTS), DECODE_THREADS),
        "route": ((1,), rows * WAVE),
        "up": ((experts.hidden_width // TILE, rows * (experts.used + 1)), SWIGLU_THREADS),
        "down": ((experts.routed.down.outputs // TILE,), DECODE_THREADS),
    }
    return _launches(plan, experts, "experts", shapes)


def _prefill_launches(plan: Plan, experts: Experts, rows: int) -> list[Launch]:
    width, lists = experts.routed.down.outputs, experts.routed.down.experts + 1
    by_expert = PerToken(1, PREFILL_ROWS, CONSTANTS["EXPERT_ROW_BLOCKS"]), lists
    shapes: dict[str, tuple[tuple[GridAxis, ...], int]] = {
        "router": (
            (plan.blocks(rows, PREFILL_ROWS), output_blocks(experts.router, PREFILL_OUTPUTS), ROUTER_PARTS),
            PREFILL_THREADS,
        ),
        "route": ((plan.blocks(rows),), WAVE),
        "group": ((lists,), PLAIN_THREADS),
        "up": ((divide_up(experts.hidden_width, PREFILL_OUTPUTS), *by_expert), PREFILL_THREADS),
        "down": ((divide_up(width, PREFILL_OUTPUTS), *by_expert), PREFILL_THREADS),
        "sum": ((divide_up(width, PLAIN_THREADS), plan.blocks(rows)), PLAIN_THREADS),
    }
    return _launches(plan, experts, "experts_prefill", shapes)


def _launches(
    plan: Plan, experts: Experts, source: str, shapes: Mapping[str, tuple[tuple[GridAxis, ...], int]]
) -> list[Launch]:
    phase = "prefill" if plan.prefill else "decode"
    reads = {
        "router": experts.router,
        "up": [w for part in experts.parts for w in (part.gate, part.up)],
        "down": [part.down for part in experts.parts],
    }
    return [
        Launch(module_for(plan, source, *reads.get(name, ())), f"experts_{name}_{phase}", *shape)
        for name, shape in shapes.items()
    ]

"""Routed experts and the shared one, from routing to the residual."""

from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import (
    DECODE_ROWS,
    DECODE_THREADS,
    GATED_HEADROOM,
    PLAIN_THREADS,
    TILE,
    WAVE,
    divide_up,
    pack,
    round_up,
)
from hipfire_cli.backends.base import GridAxis, Interlude, Launch, PerToken
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.disk_tier import DiskLayer
from hipfire_cli.ops.expert_cache import CachedLayer
from hipfire_cli.ops.linear import (
    PREFILL_OUTPUTS,
    PREFILL_ROWS,
    PREFILL_THREADS,
    SWIGLU_THREADS,
    by_height,
    module_for,
    output_blocks,
    segments,
)
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual

ROUTER_PARTS = CONSTANTS["ROUTER_PARTS"]
LARGEST_BUFFER = 1 << 32  # The prefill kernels' offsets have 32 bits.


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
    cache: CachedLayer | DiskLayer | None = None  # if the routed ones are in host memory or on disk
    scales: Buffer | None = None  # of each routed one's share
    gelu: bool = False  # as for `swiglu`
    divided_by: float = 1  # their sum, for headroom

    @property
    def parts(self) -> list[FeedForward]:
        return [self.routed, self.shared] if self.shared else [self.routed]

    @property
    def raising(self) -> list[Matrix]:
        return [matrix for part in self.parts for matrix in (part.gate, part.up)]

    @property
    def lowering(self) -> list[Matrix]:
        return [part.down for part in self.parts]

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
    both, logits = experts.parts, (round_up(rows, DECODE_ROWS), ROUTER_PARTS, count + 1)
    choices, shares = plan.scratch(rows, (slots,), np.int32), plan.scratch(rows, (slots,))
    widths = tuple(part.gate.outputs for part in both)
    hidden, scratch = plan.slot_activations(rows, slots, widths), {}
    if not plan.prefill:
        scratch = {"slot_maps": plan.scratch(rows, (slots, DECODE_ROWS), np.uint8)}
    elif plan.gpu_prefill:
        scratch = {
            "members": plan.scratch(rows, (count + 1,), np.int32),
            "counts": plan.buffer((count + 1,), np.int32),
            "blocks": plan.buffer((3 + 2 * (divide_up(rows * slots, PREFILL_ROWS) + count),), np.int32),
            "results": plan.scratch(rows, (slots, width), np.float16),
        }
        if max(hidden.nbytes, scratch["results"].nbytes) > LARGEST_BUFFER:
            raise ModelError(f"{experts.used} experts of this size for each token are too large for a GPU")
    routing, up, down = (_prefill_launches if plan.prefill else _decode_launches)(plan, experts, rows)
    launches: list[Launch | Interlude] = [*up, *down]
    shifts = None
    if experts.cache:
        launches, shifts = experts.cache.around(plan, up, down, choices, scratch.get("counts"))
    if plan.gpu_prefill:
        launches.append(residual.join(plan, scratch["results"], inject, shares, experts.used + len(both) - 1))
    scratch["logits"] = plan.buffer(logits) if plan.prefill else plan.zeros(logits)
    arguments = pack(
        "Experts", router=segments(experts.router), gate=[part.gate for part in both],
        up=[part.up for part in both], down=[part.down for part in both], x=x, shifts=shifts,
        into=residual.arguments(plan, inject), router_x=router_x or x, scales=experts.scales,
        gelu=experts.gelu, scale=GATED_HEADROOM / experts.divided_by,
        choices=choices, shares=shares, hidden=hidden, experts=count,
        used=experts.used, hidden_stride=experts.hidden_width, rows=plan.count(rows),
        router_tiles=output_blocks(experts.router, TILE), **scratch,
    )  # fmt: skip
    plan.add("experts", arguments, *routing, *launches)


# Those that route, those that read the gate and up, and those that read the down.
_Phases = tuple[list[Launch], list[Launch], list[Launch]]


def _decode_launches(plan: Plan, experts: Experts, rows: int) -> _Phases:
    def launch(name: str, weights: list[Matrix], grid: tuple[int, ...], threads: int) -> list[Launch]:
        return [Launch(module_for(plan, "experts", *weights), f"experts_{name}_decode", grid, threads)]

    return (
        launch(
            "router",
            experts.router,
            (output_blocks(experts.router, TILE) * ROUTER_PARTS + 1,),
            DECODE_THREADS,
        ),
        launch(
            "up", experts.raising, (experts.hidden_width // TILE, rows * (experts.used + 1)), SWIGLU_THREADS
        ),
        launch("down", experts.lowering, (experts.routed.down.outputs // TILE,), DECODE_THREADS),
    )


def _prefill_launches(plan: Plan, experts: Experts, rows: int) -> _Phases:
    count, module = experts.routed.down.experts, module_for(plan, "routing_prefill", *experts.router)
    router_grid = (
        plan.blocks(rows, PREFILL_ROWS),
        output_blocks(experts.router, PREFILL_OUTPUTS),
        ROUTER_PARTS,
    )
    tall_from = PREFILL_ROWS * count // experts.used  # where the mean expert outgrows one usual block

    def product(name: str, weights: list[Matrix], outputs: int) -> list[Launch]:
        def grid(height: int) -> tuple[GridAxis, ...]:
            """The blocks to launch. Each list of pairs may end in one that is nearly empty."""
            return divide_up(outputs, PREFILL_OUTPUTS), PerToken(
                experts.used + 1, height, more=count * height
            )

        return by_height(plan, "experts_prefill", f"experts_{name}_prefill", weights, tall_from, grid)

    routing = [
        Launch(module, "experts_router_prefill", router_grid, PREFILL_THREADS),
        Launch(module, "experts_route_prefill", (plan.blocks(rows),), WAVE),
        Launch(module, "experts_group_prefill", (count + 1,), PLAIN_THREADS),
        *by_height(
            plan, "experts_prefill", "experts_cut_prefill", [], tall_from, lambda _: (1,), PLAIN_THREADS
        ),
    ]
    return (
        routing,
        product("up", experts.raising, experts.hidden_width),
        product("down", experts.lowering, experts.routed.down.outputs),
    )

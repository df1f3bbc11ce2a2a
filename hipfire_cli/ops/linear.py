"""Matrix products, and the norm that feeds them."""

from collections.abc import Sequence

from hipfire_cli.backends.abi import (
    DECODE_ROWS,
    DECODE_THREADS,
    NARROW_ROWS,
    PLAIN_THREADS,
    Q4KM_FORMATS,
    SLIM_FORMATS,
    TILE,
    WAVE,
    Arguments,
    divide_up,
    pack,
)
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual, append_norm, fold_norm

PREFILL_THREADS = CONSTANTS["PREFILL_THREADS"]
PREFILL_OUTPUTS = CONSTANTS["PREFILL_OUTPUTS"]
SWIGLU_THREADS = CONSTANTS["EXPERT_SLICES"] * WAVE
PREFILL_ROWS = CONSTANTS["PREFILL_ROWS"]
LINEAR_THREADS = CONSTANTS["LINEAR_SLICES"] * WAVE
LONG_THREADS, LONG_WIDTH = CONSTANTS["LONG_SLICES"] * WAVE, 4096


def segments(weights: Sequence[Matrix]) -> Arguments:
    return pack("Segments", part=list(weights), count=len(weights), outputs=sum(w.outputs for w in weights))


def built_rows(plan: Plan) -> int:
    """Of the build of the decode kernels that this plan uses."""
    return NARROW_ROWS if plan.rows <= NARROW_ROWS else DECODE_ROWS


def _block_outputs(plan: Plan) -> int:
    """Of this file's decode kernels, whose wide builds take two tiles at a time."""
    return TILE * built_rows(plan) // NARROW_ROWS


def module_for(plan: Plan, source: str, *weights: Matrix) -> str:
    """The smallest build of a kernel source that takes this plan's rows and can read these weights."""
    wide = not plan.prefill and built_rows(plan) > NARROW_ROWS
    module, types = source + "_wide" * wide, {w.type.id for w in weights}
    if types <= SLIM_FORMATS.keys():
        return f"{module}_slim"
    return f"{module}_q4km" if source == "linear" and types <= Q4KM_FORMATS.keys() else module


def output_blocks(weights: Sequence[Matrix], outputs_per_block: int) -> int:
    return sum(divide_up(w.outputs, outputs_per_block) for w in weights)


def linear(plan: Plan, weights: Sequence[Matrix], x: Buffer, y: Buffer | None = None) -> Buffer:
    """The products of matrices that share the input `x`, side by side, as floats."""
    rows, parts = len(x), segments(weights)
    if y is None:
        y = plan.scratch(rows, (parts.outputs,))
    launch = (_prefill_launch if plan.prefill else _decode_launch)(plan, weights, rows)
    plan.add(
        "linear",
        pack("Linear", weights=parts, x=x, norm=fold_norm(plan, x), y=y, rows=plan.count(rows)),
        launch,
    )
    return y


def linear_into(
    plan: Plan, weight: Matrix, x: Buffer, residual: Residual, inject: Buffer | None = None
) -> None:
    """residual[row, stream] += inject[row, stream] * (weight · x[row])."""
    rows, width = len(x), weight.outputs
    if plan.prefill:
        add = Launch(
            module_for(plan, "linear_prefill", weight),
            "linear_add_prefill",
            (divide_up(width, PLAIN_THREADS), plan.blocks(rows)),
            PLAIN_THREADS,
        )
        launches = [_prefill_launch(plan, [weight], rows), add]
    else:
        module, grid = module_for(plan, "linear", weight), (width // _block_outputs(plan),)
        if width > LONG_WIDTH and residual.values.shape[1] == 1:
            launches = [Launch(module, "linear_add_long_decode", grid, LONG_THREADS)]
        else:
            launches = [Launch(module, "linear_add_decode", grid, DECODE_THREADS)]
    y, into = plan.scratch(rows, (width,)), residual.arguments(plan, inject)
    plan.add(
        "linear",
        pack("Linear", weights=segments([weight]), x=x, y=y, into=into, rows=plan.count(rows)),
        *launches,
    )


def _decode_launch(plan: Plan, weights: Sequence[Matrix], rows: int) -> Launch:
    grid = output_blocks(weights, _block_outputs(plan)), divide_up(rows, built_rows(plan))
    long = weights[0].inputs >= max(LONG_WIDTH, sum(w.outputs for w in weights))
    kernel, threads = ("linear_long_decode", LONG_THREADS) if long else ("linear_decode", LINEAR_THREADS)
    return Launch(module_for(plan, "linear", *weights), kernel, grid, threads)


def _prefill_launch(plan: Plan, weights: Sequence[Matrix], rows: int) -> Launch:
    grid = plan.blocks(rows, PREFILL_ROWS), output_blocks(weights, PREFILL_OUTPUTS)
    return Launch(module_for(plan, "linear_prefill", *weights), "linear_prefill", grid, PREFILL_THREADS)


def rescore(
    plan: Plan,
    weight: Matrix,
    x: Buffer,
    entries: Buffer,
    tokens: Buffer,
    ids: Buffer,
    logits: Buffer,
    run: int = 1,
) -> None:
    """For each row, ids = tokens[entries], and only those outputs of weight · x.

    With `run`, an entry stands for that many tokens in a row.
    """
    count = entries.shape[-1] * run
    arguments = pack(
        "Rescore",
        weights=weight,
        x=x,
        entries=entries,
        tokens=tokens,
        ids=ids,
        logits=logits,
        count=count,
        run=run,
        rows=len(x),
    )
    plan.add(
        "rescore",
        arguments,
        Launch(module_for(plan, "linear", weight), "rescore", (count, len(x)), LINEAR_THREADS),
    )


def swiglu(plan: Plan, gate: Matrix, up: Matrix, x: Buffer, *, gelu: bool = False) -> Buffer:
    """silu(gate · x) * (up · x), or else with GELU and divided by HEADROOM."""
    rows = len(x)
    y = plan.activations(rows, gate.outputs)
    if plan.prefill:
        grid = plan.blocks(rows, PREFILL_ROWS), divide_up(gate.outputs, PREFILL_OUTPUTS)
        launch = Launch(module_for(plan, "linear_prefill", gate, up), "swiglu_prefill", grid, PREFILL_THREADS)
    else:
        launch = Launch(
            module_for(plan, "linear", gate, up),
            "swiglu_decode",
            (divide_up(gate.outputs, _block_outputs(plan)),),
            SWIGLU_THREADS,
        )
    plan.add(
        "swiglu",
        pack(
            "Swiglu",
            gate=gate,
            up=up,
            x=x,
            norm=fold_norm(plan, x),
            y=y,
            stride=y.shape[1],
            gelu=gelu,
            rows=plan.count(rows),
        ),
        launch,
    )
    return y


def norm(plan: Plan, x: Buffer, weight: Buffer, eps: float, *, in_place: bool = False) -> Buffer:
    """rms(x) * weight. `in_place` also leaves it in `x`."""
    rows, width = len(x), len(weight)
    y = plan.activations(rows, width)
    floats = x if in_place else None
    arguments = pack(
        "Norm", x=x, weight=weight, y=y, floats=floats, width=width, rows=plan.count(rows), eps=eps
    )
    if not append_norm(plan, arguments):
        plan.add("norm", arguments, Launch("norm", "norm", (plan.blocks(rows),), PLAIN_THREADS))
    return y

"""Matrix products, and the norm that feeds them."""

from collections.abc import Callable, Sequence

import numpy as np

from hipfire_cli.backends.abi import (
    DECODE_ROWS,
    DECODE_THREADS,
    HEADROOM,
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
from hipfire_cli.backends.base import UNLIMITED, GridAxis, Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual, append_norm, fold_norm

PREFILL_THREADS = CONSTANTS["PREFILL_THREADS"]
PREFILL_OUTPUTS = CONSTANTS["PREFILL_OUTPUTS"]
SWIGLU_THREADS = CONSTANTS["EXPERT_SLICES"] * WAVE
PREFILL_ROWS, TALL_ROWS = CONSTANTS["PREFILL_ROWS"], CONSTANTS["TALL_ROWS"]
_FILLING_BLOCKS = 256  # tall ones, that keep a large GPU busy
LINEAR_THREADS = CONSTANTS["LINEAR_SLICES"] * WAVE
LONG_THREADS, LONG_WIDTH = CONSTANTS["LONG_SLICES"] * WAVE, 4096


def segments(weights: Sequence[Matrix]) -> Arguments:
    return pack("Segments", part=list(weights), count=len(weights), outputs=sum(w.outputs for w in weights))


def built_rows(plan: Plan) -> int:
    """The rows of the build of the decode kernels that this plan uses."""
    return NARROW_ROWS if plan.rows <= NARROW_ROWS else DECODE_ROWS


def _block_outputs(plan: Plan) -> int:
    """The outputs of a decode kernel's block. The wide builds take two tiles at a time."""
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


def by_height(
    plan: Plan, source: str, kernel: str, weights: Sequence[Matrix], tall_from: int,
    grid: Callable[[int], tuple[GridAxis, ...]], threads: int = PREFILL_THREADS,
) -> list[Launch]:  # fmt: skip
    """A prefill product's launches: the tall build's from so many tokens on, and the usual one's below that.

    `grid` takes the rows of a block.
    """
    builds = ("", PREFILL_ROWS, range(tall_from)), ("_tall", TALL_ROWS, range(tall_from, UNLIMITED))
    return [
        Launch(module_for(plan, source + build, *weights), kernel, grid(rows), threads, tokens=tokens)
        for build, rows, tokens in builds
        if tokens.start <= plan.rows
    ]


def linear(
    plan: Plan,
    weights: Sequence[Matrix],
    x: Buffer,
    y: Buffer | None = None,
    *,
    narrow: bool = False,
    scale: float = 1,
    in_floats: bool = False,
) -> Buffer:
    """The products of matrices that share the input `x`, times `scale`, side by side, as floats.

    With `narrow`, a GPU's prefill gives halves. `in_floats`, the CPU takes matrices of whole tiles, and
    does not round `x` to 8 bits.
    """
    rows, parts, narrow = len(x), segments(weights), narrow and plan.gpu_prefill
    if y is None:
        y = plan.scratch(rows, (parts.outputs,), np.float16 if narrow else np.float32)
    if plan.prefill:
        launches = _prefill_launches(plan, "linear_prefill", weights, rows, weights)
    else:
        launches = [_decode_launch(plan, weights, rows)]
    target = {"halves" if narrow else "y": y, "scale": scale}
    arguments = pack("Linear", weights=parts, x=x, norm=fold_norm(plan, x), rows=plan.count(rows), **target)
    plan.add("float_linear" if in_floats else "linear", arguments, *launches)
    return y


def linear_into(
    plan: Plan,
    weight: Matrix,
    x: Buffer,
    residual: Residual,
    inject: Buffer | None = None,
    *,
    scale: float = 1,
) -> None:
    """residual[row, stream] += inject[row, stream] * (weight · x[row]) * scale."""
    rows, width = len(x), weight.outputs
    target: dict[str, object] = {"into": residual.arguments(plan, inject), "scale": scale}
    if plan.prefill:
        launches = _prefill_launches(plan, "linear_prefill", [weight], rows, [weight])
        if not plan.gpu_prefill:
            target["y"] = plan.scratch(rows, (width,))  # for a card that does the CPU's products
        elif inject or residual.addition:
            addition = residual.addition or plan.activations(rows, width)
            target = {"halves": addition, "scale": scale / HEADROOM}
            launches.append(residual.join(plan, addition.reshape(rows, 1, width), inject))
    else:
        module, grid = module_for(plan, "linear", weight), (width // _block_outputs(plan),)
        if width > LONG_WIDTH and residual.values.shape[1] == 1:
            launches = [Launch(module, "linear_add_long_decode", grid, LONG_THREADS)]
        else:
            launches = [Launch(module, "linear_add_decode", grid, DECODE_THREADS)]
    plan.add(
        "linear", pack("Linear", weights=segments([weight]), x=x, rows=plan.count(rows), **target), *launches
    )


def _decode_launch(plan: Plan, weights: Sequence[Matrix], rows: int) -> Launch:
    grid = output_blocks(weights, _block_outputs(plan)), divide_up(rows, built_rows(plan))
    long = weights[0].inputs >= max(LONG_WIDTH, sum(w.outputs for w in weights))
    kernel, threads = ("linear_long_decode", LONG_THREADS) if long else ("linear_decode", LINEAR_THREADS)
    return Launch(module_for(plan, "linear", *weights), kernel, grid, threads)


def _prefill_launches(
    plan: Plan, kernel: str, weights: Sequence[Matrix], rows: int, side_by_side: Sequence[Matrix]
) -> list[Launch]:
    columns = output_blocks(side_by_side, PREFILL_OUTPUTS)
    tall_from = divide_up(max(divide_up(_FILLING_BLOCKS, columns), 2) * TALL_ROWS * plan.rows, rows)
    return by_height(
        plan,
        "linear_prefill",
        kernel,
        weights,
        tall_from,
        lambda height: (plan.blocks(rows, height), columns),
    )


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
    """silu(gate · x) * (up · x) / GATED_HEADROOM, or the same with GELU. The next product scales it back."""
    rows = len(x)
    y = plan.activations(rows, gate.outputs)
    if plan.prefill:
        launches = _prefill_launches(plan, "swiglu_prefill", [gate, up], rows, [gate])
    else:
        grid = (divide_up(gate.outputs, _block_outputs(plan)),)
        launches = [Launch(module_for(plan, "linear", gate, up), "swiglu_decode", grid, SWIGLU_THREADS)]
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
        *launches,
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

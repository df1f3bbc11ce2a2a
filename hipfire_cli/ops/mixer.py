"""The hyper-connection mixer: from the residual streams to one layer input."""

from dataclasses import dataclass, replace

import numpy as np

from hipfire_cli.backends.abi import (
    DECODE_ROWS,
    DECODE_THREADS,
    GROUP,
    PLAIN_THREADS,
    TILE,
    divide_up,
    pack,
    round_up,
)
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.linear import (
    PREFILL_OUTPUTS,
    PREFILL_ROWS,
    PREFILL_THREADS,
    module_for,
    output_blocks,
    segments,
)
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual, weigh

PARTS = CONSTANTS["MIXER_PARTS"]
BUNDLE_INPUTS = CONSTANTS["BUNDLE_GROUPS"] * GROUP


@dataclass(frozen=True)
class Mixer:
    norm: Buffer
    down: list[Matrix]  # `rank` outputs in all, then one for each stream if the mixer injects
    up: Matrix
    rank: int
    eps: float


def mix(plan: Plan, mixer: Mixer, residual: Residual) -> tuple[Buffer, Buffer | None]:
    """The layer's input, and the weight with which its output joins each stream."""
    rows, streams, width = residual.values.shape
    if width % BUNDLE_INPUTS and any(part.type.block_weights > BUNDLE_INPUTS for part in mixer.down):
        raise ModelError(
            f"a mixer with 256-weight blocks needs a width that is a multiple of {BUNDLE_INPUTS}, not {width}"
        )
    down = segments(mixer.down)
    x = plan.activations(rows, width)
    inject = plan.scratch(rows, (streams,)) if down.outputs > mixer.rank else None
    if plan.prefill:
        scratch = {"partials": plan.scratch(rows, (PARTS, down.outputs), np.float16)}
    else:
        scratch = {
            "partials": plan.zeros((DECODE_ROWS, down.outputs, round_up(streams, 4))),
            "counts": plan.counts(),
        }
    weighted = residual.weighted or plan.activations(rows, streams * width)
    source, down_tiles = replace(residual, weighted=weighted).arguments(plan), output_blocks(mixer.down, TILE)
    source.next_norm = mixer.norm.address
    arguments = pack(
        "Mixer", down=down, up=mixer.up, residual=source, x=x, inject=inject, down_tiles=down_tiles,
        low_rank=plan.activations(rows, mixer.rank), rank=mixer.rank, eps=mixer.eps, **scratch,
    )  # fmt: skip
    if plan.prefill:
        row_blocks, columns = plan.blocks(rows, PREFILL_ROWS), max(down.outputs, mixer.up.inputs)
        shapes = {
            "down": ((output_blocks(mixer.down, PREFILL_OUTPUTS), PARTS, row_blocks), PREFILL_THREADS),
            "activate": ((divide_up(columns, PLAIN_THREADS), plan.blocks(rows)), PLAIN_THREADS),
            "up": ((divide_up(width, PREFILL_OUTPUTS), row_blocks), PREFILL_THREADS),
        }
        module = module_for(plan, "mixer_prefill", *mixer.down, mixer.up)
        launches = residual.norm_in_join(plan, source, mixer.eps)
        launches += [Launch(module, f"mixer_{name}_prefill", *shape) for name, shape in shapes.items()]
    else:
        module, blocks = (
            module_for(plan, "mixer", *mixer.down, mixer.up),
            down_tiles * streams + width // TILE,
        )
        launches = [Launch(module, "mixer_decode", (blocks,), DECODE_THREADS)]
        if not residual.weigh_in_last_op(plan, mixer.norm):
            launches.insert(0, weigh(source))
    plan.add("mixer", arguments, *launches)
    return x, inject

"""The hyper-connection mixer: from the residual streams to one layer input."""

from dataclasses import dataclass

from hipfire_cli.backends.abi import CONSTANTS, PLAIN_THREADS, TILE, WAVE, divide_up, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.linear import MAX_SLICES, PREFILL_OUTPUTS, PREFILL_THREADS, output_blocks, segments
from hipfire_cli.ops.plan import Plan

STREAM_THREADS = MAX_SLICES // CONSTANTS["MAX_STREAMS"] * WAVE


@dataclass(frozen=True)
class Mixer:
    norm: Buffer
    down: list[Matrix]  # `rank` outputs in all, then one for each stream if the mixer injects
    up: Matrix
    rank: int
    eps: float


def mix(plan: Plan, mixer: Mixer, residual: Buffer) -> tuple[Buffer, Buffer | None]:
    """The layer's input, and the weight with which its output joins each stream."""
    rows, streams, width = residual.shape
    down = segments(mixer.down)
    x = plan.activations("mixed", rows, width)
    inject = plan.scratch("inject", rows, (streams,)) if down.outputs > mixer.rank else None
    arguments = pack(
        "Mixer", down=down, up=mixer.up, residual=residual, norm=mixer.norm, x=x, inject=inject,
        partials=plan.scratch("mixer partials", rows, (streams, down.outputs)),
        inverse_rms=plan.scratch("inverse rms", rows, (streams,)),
        low_rank=plan.activations("low rank", rows, mixer.rank),
        width=width, streams=streams, rank=mixer.rank, rows=rows, eps=mixer.eps,
    )  # fmt: skip
    if plan.prefill:
        row_blocks = divide_up(rows, CONSTANTS["MIXER_PREFILL_ROWS"])
        down_grid = row_blocks, 1 + output_blocks(mixer.down, PREFILL_OUTPUTS), streams
        launches = [
            Launch("mixer", "mixer_down_prefill", down_grid, PREFILL_THREADS),
            Launch("mixer", "mixer_activate_prefill", (rows,), PLAIN_THREADS),
            Launch(
                "mixer", "mixer_up_prefill", (row_blocks, divide_up(width, PREFILL_OUTPUTS)), PREFILL_THREADS
            ),
        ]
    else:
        launches = [
            Launch(
                "mixer",
                "mixer_down_decode",
                (1 + output_blocks(mixer.down, TILE), streams),
                MAX_SLICES * WAVE,
            ),
            Launch("mixer", "mixer_up_decode", (1 + width // TILE,), streams * STREAM_THREADS),
        ]
    plan.add("mixer", arguments, *launches)
    return x, inject

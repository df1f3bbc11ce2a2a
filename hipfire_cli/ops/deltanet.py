"""Gated DeltaNet, between its input and output projections."""

from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, PLAIN_THREADS, WAVE, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.state import StateLayout, save_to_ring

SCAN_COLUMNS = CONSTANTS["SCAN_COLUMNS"]


@dataclass(frozen=True)
class DeltaNet:
    conv: Buffer  # [channels, taps]
    decay_rate: Buffer
    decay_bias: Buffer
    norm: Buffer
    key_heads: int
    eps: float
    silu_gate: bool = False  # otherwise a sigmoid

    @property
    def value_heads(self) -> int:
        return len(self.decay_rate)

    @property
    def size(self) -> int:
        return len(self.norm)


class DeltaNetState:
    """Where a sequence keeps a layer's recurrent state, and the inputs of rows to be replayed onto it."""

    def __init__(self, layout: StateLayout, layer: DeltaNet, *, eight_bit: bool) -> None:
        heads, size, (channels, taps) = layer.value_heads, layer.size, layer.conv.shape
        layout.recurrent, self.eight_bit = True, eight_bit
        self.values = layout.in_state((heads, size, size), np.int8 if eight_bit else np.float32)
        self.scales = layout.in_state((heads, size), np.float32) if eight_bit else 0
        self.inputs = layout.ring(taps - 1 + DECODE_ROWS, 2 * heads + channels)


def deltanet(plan: Plan, layer: DeltaNet, state: DeltaNetState, projected: Buffer) -> Buffer:
    """A row of `projected` is beta, alpha, q, k, v and the gate: halves in a GPU's prefill, else floats."""
    rows, heads, size = len(projected), layer.value_heads, layer.size
    y = plan.activations(rows, heads * size)
    inputs = state.inputs.continued(plan, projected)
    head_threads = min(size // 2 * CONSTANTS["COLUMN_LANES"], CONSTANTS["DELTANET_THREADS"])
    scratch = {}
    if plan.prefill:
        scratch = {"attended": plan.scratch(rows, (heads, size))}
        shapes = {
            "scan": (
                (size // SCAN_COLUMNS, heads),
                head_threads * SCAN_COLUMNS // size + CONSTANTS["CONVOLVING_WAVES"] * WAVE,
            ),
            "output": ((plan.blocks(rows * heads * WAVE, PLAIN_THREADS),), PLAIN_THREADS),
        }
        launches = [
            Launch("deltanet_prefill", f"deltanet_{name}_{size}", *shape) for name, shape in shapes.items()
        ]
        launches.append(save_to_ring(plan, inputs))
    else:
        blocks = rows + heads * min(rows, CONSTANTS["DELTANET_SEQUENCES"])
        launches = [Launch("deltanet", f"deltanet_{size}", (blocks,), head_threads)]
    arguments = pack(
        "DeltaNet", inputs=inputs, conv=layer.conv, decay_rate=layer.decay_rate, decay_bias=layer.decay_bias,
        norm=layer.norm, state=state.values, state_scales=state.scales, y=y, size=size,
        key_heads=layer.key_heads, value_heads=heads, taps=layer.conv.shape[1], eight_bit=state.eight_bit,
        silu_gate=layer.silu_gate, eps=layer.eps, **scratch,
    )  # fmt: skip
    plan.add("deltanet", arguments, *launches)
    return y

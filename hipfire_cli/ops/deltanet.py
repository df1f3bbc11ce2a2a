"""Gated DeltaNet, between its input and output projections."""

from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import CONSTANTS, DECODE_ROWS, pack
from hipfire_cli.backends.base import Backend, Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.history import allocate_ring, history, remember
from hipfire_cli.ops.plan import Plan


@dataclass(frozen=True)
class DeltaNet:
    conv: Buffer  # [channels, taps]
    decay_rate: Buffer
    decay_bias: Buffer
    norm: Buffer
    key_heads: int
    eps: float

    @property
    def value_heads(self) -> int:
        return len(self.decay_rate)

    @property
    def size(self) -> int:
        return len(self.norm)


class DeltaNetState:
    """A checkpoint of the recurrence, and the inputs of the rows that may still be replayed onto it."""

    def __init__(self, backend: Backend, layer: DeltaNet, *, eight_bit: bool) -> None:
        heads, size, (channels, taps) = layer.value_heads, layer.size, layer.conv.shape
        self.checkpoint = backend.allocate((heads, size, size), np.int8 if eight_bit else np.float32)
        self.scales = backend.allocate((heads, size), np.float32) if eight_bit else None
        self.inputs = allocate_ring(backend, taps - 1 + DECODE_ROWS, 2 * heads + channels)


def deltanet(plan: Plan, layer: DeltaNet, state: DeltaNetState, cursor: Buffer, projected: Buffer) -> Buffer:
    """Each row of `projected` is beta, alpha, q, k, v and the gate."""
    y = plan.activations("attended", len(projected), layer.value_heads * layer.size)
    inputs = history(cursor, state.inputs, projected)
    arguments = pack(
        "DeltaNet", inputs=inputs, conv=layer.conv, decay_rate=layer.decay_rate, decay_bias=layer.decay_bias,
        norm=layer.norm, state=state.checkpoint, state_scales=state.scales, y=y, size=layer.size,
        key_heads=layer.key_heads, value_heads=layer.value_heads, taps=layer.conv.shape[1],
        commits=plan.prefill, eps=layer.eps,
    )  # fmt: skip
    launch = Launch("deltanet", f"deltanet_{layer.size}", (layer.value_heads,), CONSTANTS["DELTANET_THREADS"])
    plan.add("deltanet", arguments, launch, *([remember(inputs)] if plan.prefill else []))
    return y

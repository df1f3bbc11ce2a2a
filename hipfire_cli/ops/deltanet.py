"""Gated DeltaNet, between its input and output projections."""

from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import CONSTANTS, DECODE_ROWS, PLAIN_THREADS, WAVE, divide_up, pack
from hipfire_cli.backends.base import Backend, Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.history import allocate_ring, history, remember
from hipfire_cli.ops.plan import Plan

PARTS = 3  # query, key and value
SCAN_THREADS = CONSTANTS["SCAN_THREADS"]
CHUNK = CONSTANTS["DELTANET_CHUNK"]
LARGEST_CHUNKED_HEAD = 128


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
    """A checkpoint of the recurrence, and the inputs of the rows that may still be replayed onto it."""

    def __init__(self, backend: Backend, layer: DeltaNet, *, eight_bit: bool) -> None:
        heads, size, (channels, taps) = layer.value_heads, layer.size, layer.conv.shape
        self.checkpoint = backend.allocate((heads, size, size), np.int8 if eight_bit else np.float32)
        self.scales = backend.allocate((heads, size), np.float32) if eight_bit else None
        self.inputs = allocate_ring(backend, taps - 1 + DECODE_ROWS, 2 * heads + channels)


def deltanet(plan: Plan, layer: DeltaNet, state: DeltaNetState, cursor: Buffer, projected: Buffer) -> Buffer:
    """Each row of `projected` is beta, alpha, q, k, v and the gate."""
    rows, heads, size = len(projected), layer.value_heads, layer.size
    y = plan.activations("attended", rows, heads * size)
    inputs = history(cursor, state.inputs, projected)
    head_threads = min(size // 2 * CONSTANTS["COLUMN_LANES"], CONSTANTS["DELTANET_THREADS"])
    scratch = {}
    if plan.prefill:
        prepared = heads, plan.capacity + 2 * CHUNK, PARTS * size + 4
        scratch = {
            "prepared": plan.workspace.get("prepared", prepared, np.float32),
            "attended": plan.scratch("recalled", rows, (heads, size)),
        }
        positions = rows + DECODE_ROWS  # with those that may be replayed
        if state.scales is None and size <= LARGEST_CHUNKED_HEAD:
            family, shapes = "deltanet_chunks", {
                "solve": ((heads, divide_up(positions, CHUNK)), 2 * size),
                "chain": ((size // CONSTANTS["CHAIN_COLUMNS"], heads), CONSTANTS["CHAIN_THREADS"]),
            }  # fmt: skip
        else:
            family, shapes = "deltanet_prefill", {
                "prepare": ((heads, positions), PARTS * WAVE),
                "scan": ((head_threads // SCAN_THREADS, heads), SCAN_THREADS),
            }  # fmt: skip
        launches = [Launch(family, f"deltanet_{name}_{size}", *shape) for name, shape in shapes.items()]
        output_grid = (divide_up(rows * heads * WAVE, PLAIN_THREADS),)
        launches.append(Launch("deltanet_prefill", f"deltanet_output_{size}", output_grid, PLAIN_THREADS))
        launches.append(remember(inputs))
    else:
        launches = [Launch("deltanet", f"deltanet_{size}", (heads + rows,), head_threads)]
    arguments = pack(
        "DeltaNet", inputs=inputs, conv=layer.conv, decay_rate=layer.decay_rate, decay_bias=layer.decay_bias,
        norm=layer.norm, state=state.checkpoint, state_scales=state.scales, y=y, size=size,
        key_heads=layer.key_heads, value_heads=heads, taps=layer.conv.shape[1], commits=plan.prefill,
        silu_gate=layer.silu_gate, eps=layer.eps, **scratch,
    )  # fmt: skip
    plan.add("deltanet", arguments, *launches)
    return y

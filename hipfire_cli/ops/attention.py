"""Attention between its input and output projections: dense, or sparse by an indexer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hipfire_cli.backends.abi import (
    DECODE_ROWS,
    GROUP,
    NARROW_ROWS,
    PLAIN_THREADS,
    TILE,
    WAVE,
    Arguments,
    divide_up,
    pack,
    round_up,
)
from hipfire_cli.backends.base import UNLIMITED, Launch, PerToken
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.state import StateLayout, save_to_ring

MAX_SPLITS = CONSTANTS["MAX_SPLITS"]
# The indexer scores a chunk's rows a few at a time, so that their scores take at most this much a row.
_SCORE_BYTES = 32 << 10
_SCORERS = {False: 256, True: 4}  # blocks that share the scoring of a row, in decode and in prefill
ATTENTION_THREADS, TILED_THREADS = CONSTANTS["ATTENTION_THREADS"], CONSTANTS["TILED_THREADS"]
HALF_BYTES = 2
HEAD_PART = CONSTANTS["HEAD_PART"]


@dataclass(frozen=True)
class Indexer:
    heads: int
    block: int  # tokens
    budget: int  # blocks
    query_norm: Buffer
    key_norm: Buffer

    @property
    def size(self) -> int:
        return len(self.key_norm)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    size: int
    eps: float
    rope_adjacent: bool = False
    gated: bool = False
    query_norm: Buffer | None = None
    key_norm: Buffer | None = None
    indexer: Indexer | None = None
    window: int = 0  # a row sees this many positions up to its own; 0 is all
    sees_ahead: bool = False  # and the later rows of its span too
    slots: int = 0  # if not 0, it keeps only this many positions: its window, and the rows of a pass
    rope_pairs: range | None = None  # which of a position's angles are its own, if not all; may be empty
    scale: float | None = None  # of the scores, if not one over the root of `size`
    bias: Buffer | None = None  # of the projections
    values_are_keys: bool = False  # as they are projected
    normed_values: bool = False
    stores: bool = True  # or else it has only queries, and reads another layer's cache
    unstored: bool = False  # that cache lacks a row's own position


class AttentionCache:
    """Where a layer's keys and values, and its indexer's keys, lie in a sequence's memory."""

    def __init__(self, layout: StateLayout, layer: Attention) -> None:
        def place(*sizes: int) -> int:
            if layer.slots:
                return layout.in_state((layer.kv_heads, layer.slots, sum(sizes)), np.uint8)
            return [layout.in_cache(size, layer.kv_heads) for size in sizes][0]  # noqa: RUF015

        self.eight_bit = layout.eight_bit_cache
        self.keys, self.values = (
            place(layer.size, layer.size // GROUP * HALF_BYTES)
            if eight_bit
            else place(layer.size * HALF_BYTES)
            for eight_bit in self.eight_bit
        )
        if indexer := layer.indexer:
            self.block_keys = layout.in_cache(divide_up(indexer.size * HALF_BYTES, indexer.block))
            self.raw_keys = layout.ring(indexer.block - 1, indexer.size)


class Angles(NamedTuple):
    """RoPE's cosines and sines, [rows, look-backs, pairs, 2]: for each row's position less each look-back."""

    values: Buffer
    look_backs: tuple[int, ...]

    def looking_back(self, distance: int) -> Buffer:
        return self.values.flat()[self.look_backs.index(distance) * 2 * self.values.shape[2] :]


def attention_store(
    plan: Plan, layer: Attention, cache: AttentionCache, angles: Angles, projected: Buffer
) -> Arguments:
    """Write the rows' keys and values to the cache, and return what `attend` needs.

    Each row of `projected` is queries (each followed by its gate), keys, values, indexer queries and the
    indexer key. A layer of no heads has no queries, and only fills the cache.
    """
    rows, indexer = len(projected), layer.indexer
    pairs = range(angles.values.shape[2]) if layer.rope_pairs is None else layer.rope_pairs
    block = indexer.block if indexer else 1
    most_visible = min(plan.context, (indexer.budget + 1) * block) if indexer else plan.context
    most_visible = min(most_visible, layer.window) if layer.slots else most_visible
    # Below the limit each chunk has a split of its own, so the context's length changes no bit.
    splits = 1 if plan.prefill else min(divide_up(most_visible, GROUP) + 1, MAX_SPLITS)
    fields: dict[str, object] = {"sharers": min(splits * rows, MAX_SPLITS)}
    if layer.heads:
        fields |= {name: plan.activations(rows, layer.heads * layer.size) for name in ("queries", "y")}
    if layer.heads and not plan.gpu_prefill:
        fields["partials"] = plan.scratch(
            rows, (layer.heads, splits, layer.size + CONSTANTS["PARTIAL_EXTRA"])
        )
    if indexer:
        blocks = plan.context // block
        budget, share = min(indexer.budget, blocks), divide_up(max(blocks, 1) * 4, _SCORE_BYTES)
        scored_rows = round_up(divide_up(rows, share), DECODE_ROWS)
        fields |= {
            "index_inputs": cache.raw_keys.continued(plan, projected, projected.shape[1] - indexer.size),
            "index_query_norm": indexer.query_norm,
            "index_key_norm": indexer.key_norm,
            "index_queries": plan.activations(rows, indexer.heads * indexer.size),
            "block_angles": angles.looking_back(block - 1),
            "block_keys": cache.block_keys,
            "scores": plan.scratch(scored_rows, (blocks,)),
            "scored_rows": scored_rows,
            "sharers": min(divide_up(max(blocks, 1), TILE * PLAIN_THREADS // WAVE), _SCORERS[plan.prefill]),
            "selected": plan.scratch(rows, (budget,), np.int32),
            "index_heads": indexer.heads,
            "index_size": indexer.size,
            "most_blocks": blocks,
            "budget": budget,
        }
    arguments = pack(
        "Attention", table=plan.table(), projected=projected, query_norm=layer.query_norm,
        key_norm=layer.key_norm, angles=angles.looking_back(0)[2 * pairs.start :],
        stride=projected.shape[1], angle_stride=math.prod(angles.values.shape[1:]), size=layer.size,
        heads=layer.heads, kv_heads=layer.kv_heads, gated=layer.gated, rope_dims=2 * len(pairs),
        rope_adjacent=layer.rope_adjacent, window=layer.window, sees_ahead=layer.sees_ahead, splits=splits,
        slots=layer.slots, bias=layer.bias, stored_heads=layer.kv_heads * layer.stores, block=block,
        values_are_keys=layer.values_are_keys, normed_values=layer.normed_values, unstored=layer.unstored,
        eight_bit_keys=cache.eight_bit[0], eight_bit_values=cache.eight_bit[1], eps=layer.eps,
        keys=cache.keys, values=cache.values, query_scale=layer.scale * layer.size**0.5 if layer.scale else 1,
        **fields,
    )  # fmt: skip
    waves = layer.heads + 2 * arguments.stored_heads + (indexer.heads + 1 if indexer else 0)
    kernel = "attention_store" + "_large" * (layer.size > HEAD_PART)
    launches = [Launch("attention_store", kernel, (waves, plan.blocks(rows)), WAVE)]
    if indexer and plan.prefill:
        launches.append(save_to_ring(plan, arguments.index_inputs))
    plan.add("attention_store", arguments, *launches)
    return arguments


def attend(plan: Plan, stored: Arguments) -> Buffer:
    """The attended values of the rows just stored, gated if the layer is."""
    size, each_row, group = stored.size, plan.blocks(plan.rows), stored.heads // stored.kv_heads
    parts, build = divide_up(size, HEAD_PART), "_q8" * (stored.eight_bit_keys | stored.eight_bit_values)
    launches = []
    if stored.index_heads:
        launches += _choosing_blocks(plan, stored)
        grid = stored.splits * parts, stored.kv_heads * divide_up(group, TILE), each_row
        launches.append(Launch(f"sparse_attention{build}", f"attend_sparse_{size}", grid, ATTENTION_THREADS))
    elif not plan.prefill:
        grid, threads = (stored.sharers, stored.kv_heads, parts), ATTENTION_THREADS << (size > 128)
        launches.append(Launch(f"attention{build}", f"attend_{size}", grid, threads))
    if plan.prefill:
        tiles = plan.blocks(plan.rows * group, TILED_THREADS // WAVE * TILE), stored.kv_heads, parts
        launches.append(Launch(f"attention_prefill{build}", f"attend_tiled_{size}", tiles, TILED_THREADS))
    else:
        grid = stored.heads, each_row, parts
        launches.append(Launch(f"attention{build}", "attention_merge", grid, size // parts))
    plan.add("attend", stored, *launches)
    y: Buffer = stored.operands["y"]
    return y


def _choosing_blocks(plan: Plan, stored: Arguments) -> list[Launch]:
    launches, most = [], stored.scored_rows
    for first in range(0, plan.rows, most):
        arguments, tokens = type(stored).from_buffer_copy(stored), range(first + 1, UNLIMITED)
        arguments.first_scored = first
        runs, rows = (
            PerToken(1, step, most // step, -first) if plan.prefill else divide_up(plan.rows, step)
            for step in (NARROW_ROWS, 1)
        )
        launches += [
            Launch("indexer", "index_score", (stored.sharers, runs), PLAIN_THREADS, arguments, tokens),
            Launch("indexer", "index_select", (rows,), CONSTANTS["SELECT_THREADS"], arguments, tokens),
        ]
    return launches

"""Attention between its input and output projections: dense, or sparse by an indexer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hipfire_cli.backends.abi import (
    NARROW_ROWS,
    PLAIN_THREADS,
    TILE,
    WAVE,
    Arguments,
    divide_up,
    pack,
)
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.state import StateLayout, save_to_ring

# A decode row's tokens are shared among at most this many blocks.
MAX_SPLITS = 40
HALF_BYTES = 2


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
    sees_ahead: bool = False  # and in decode, the later rows of its span too


class AttentionCache:
    """Where a layer's keys and values, and its indexer's keys, lie in a sequence's memory."""

    def __init__(self, layout: StateLayout, layer: Attention) -> None:
        self.keys, self.values = (layout.in_cache(layer.size * HALF_BYTES, layer.kv_heads) for _ in range(2))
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
    rows, indexer, rope_dims = len(projected), layer.indexer, 2 * angles.values.shape[2]
    block = indexer.block if indexer else 1
    most_visible = min(plan.context, (indexer.budget + 1) * block) if indexer else plan.context
    splits = 1 if plan.prefill else min(divide_up(most_visible, CONSTANTS["ATTENTION_CHUNK"]), MAX_SPLITS)
    fields: dict[str, object] = {}
    if layer.heads:
        fields = {
            "queries": plan.activations(rows, layer.heads * layer.size),
            "partials": plan.scratch(rows, (layer.heads, splits, layer.size + 2)),
            "y": plan.activations(rows, layer.heads * layer.size),
        }
    if indexer:
        blocks = plan.context // block
        budget = min(indexer.budget, blocks)
        fields |= {
            "index_inputs": cache.raw_keys.continued(plan, projected, projected.shape[1] - indexer.size),
            "index_query_norm": indexer.query_norm,
            "index_key_norm": indexer.key_norm,
            "index_queries": plan.activations(rows, indexer.heads * indexer.size),
            "block_angles": angles.looking_back(block - 1),
            "block_keys": cache.block_keys,
            "scores": plan.scratch(rows, (blocks,)),
            "selected": plan.scratch(rows, (budget,), np.int32),
            "index_heads": indexer.heads,
            "index_size": indexer.size,
            "most_blocks": blocks,
            "budget": budget,
        }
    arguments = pack(
        "Attention", table=plan.table(), projected=projected, query_norm=layer.query_norm,
        key_norm=layer.key_norm, angles=angles.looking_back(0), keys=cache.keys, values=cache.values,
        stride=projected.shape[1], angle_stride=len(angles.look_backs) * rope_dims, size=layer.size,
        heads=layer.heads, kv_heads=layer.kv_heads, gated=layer.gated, rope_dims=rope_dims,
        rope_adjacent=layer.rope_adjacent, window=layer.window, sees_ahead=layer.sees_ahead, splits=splits,
        block=block, eps=layer.eps, **fields,
    )  # fmt: skip
    waves = layer.heads + 2 * layer.kv_heads + (indexer.heads + 1 if indexer else 0)
    launches = [Launch("attention_store", "attention_store", (waves, plan.blocks(rows)), WAVE)]
    if indexer and plan.prefill:
        launches.append(save_to_ring(plan, arguments.index_inputs))
    plan.add("attention_store", arguments, *launches)
    return arguments


def attend(plan: Plan, stored: Arguments) -> Buffer:
    """The attended values of the rows just stored, gated if the layer is."""
    launches, each_row = [], plan.blocks(plan.rows)
    if stored.index_heads:
        tokens_per_block = stored.block * TILE * PLAIN_THREADS // WAVE
        scoring_blocks = min(divide_up(plan.context, tokens_per_block), CONSTANTS["INDEX_BLOCKS"])
        scoring_grid = scoring_blocks, plan.blocks(plan.rows, NARROW_ROWS)
        launches += [
            Launch("indexer", "index_score", scoring_grid, PLAIN_THREADS),
            Launch("indexer", "index_select", (each_row,), CONSTANTS["SELECT_THREADS"]),
        ]
    group, threads = stored.heads // stored.kv_heads, CONSTANTS["ATTENTION_THREADS"]
    if stored.index_heads or stored.window or not plan.prefill:
        grid = stored.splits, stored.kv_heads * divide_up(group, TILE), each_row
        launches.append(Launch("attention", f"attend_{stored.size}", grid, threads))
    if plan.prefill:
        queries = CONSTANTS["TILED_QUERIES"] // divide_up(stored.size, 128)
        tiles = plan.blocks(plan.rows * group, queries), stored.kv_heads
        launches.append(Launch("attention_prefill", f"attend_tiled_{stored.size}", tiles, threads))
    else:
        launches.append(Launch("attention", "attention_merge", (stored.heads, each_row), stored.size))
    plan.add("attend", stored, *launches)
    y: Buffer = stored.operands["y"]
    return y

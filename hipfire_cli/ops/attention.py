"""Attention between its input and output projections: dense, or sparse by an indexer."""

from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import (
    CONSTANTS,
    DECODE_ROWS,
    PLAIN_THREADS,
    TILE,
    WAVE,
    Arguments,
    divide_up,
    pack,
)
from hipfire_cli.backends.base import Backend, Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.history import allocate_ring, history, remember
from hipfire_cli.ops.plan import Plan

# A decode row's tokens are shared among at most this many blocks.
MAX_SPLITS = 40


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


class AttentionCache:
    def __init__(self, backend: Backend, layer: Attention, context: int) -> None:
        self.context = context
        self.keys = backend.allocate((layer.kv_heads, context, layer.size), np.float16)
        self.values = backend.allocate(self.keys.shape, np.float16)
        if indexer := layer.indexer:
            self.block_keys = backend.allocate((context // indexer.block, indexer.size), np.float16)
            self.raw_keys = allocate_ring(backend, indexer.block - 1, indexer.size)


def attention_store(
    plan: Plan, layer: Attention, cache: AttentionCache, cursor: Buffer, angles: Buffer, projected: Buffer
) -> Arguments:
    """Write the rows' keys and values to the cache, and return what `attend` needs.

    Each row of `projected` is queries (each followed by its gate), keys, values, indexer queries and the
    indexer key. `angles` is [positions, pairs, 2]; it ends at the last row and looks back a block.
    """
    rows, indexer = len(projected), layer.indexer
    block = indexer.block if indexer else 1
    most_visible = min(cache.context, (indexer.budget + 1) * block) if indexer else cache.context
    splits = 1 if plan.prefill else min(divide_up(most_visible, CONSTANTS["ATTENTION_CHUNK"]), MAX_SPLITS)
    index_fields: dict[str, object] = {}
    if indexer:
        blocks = len(cache.block_keys)
        budget = min(indexer.budget, blocks)
        index_fields = {
            "index_inputs": history(cursor, cache.raw_keys, projected, projected.shape[1] - indexer.size),
            "index_query_norm": indexer.query_norm,
            "index_key_norm": indexer.key_norm,
            "index_queries": plan.activations("index queries", rows, indexer.heads * indexer.size),
            "block_keys": cache.block_keys,
            "scores": plan.scratch("block scores", rows, (blocks,)),
            "selected": plan.scratch("selected blocks", rows, (budget,), np.int32),
            "index_heads": indexer.heads,
            "index_size": indexer.size,
            "budget": budget,
        }
    arguments = pack(
        "Attention", cursor=cursor, projected=projected, query_norm=layer.query_norm, key_norm=layer.key_norm,
        angles=angles[-(rows + block - 1) :], keys=cache.keys, values=cache.values,
        queries=plan.activations("queries", rows, layer.heads * layer.size),
        partials=plan.scratch("attention partials", rows, (layer.heads, splits, layer.size + 2)),
        y=plan.activations("attended", rows, layer.heads * layer.size),
        stride=projected.shape[1], size=layer.size, heads=layer.heads, kv_heads=layer.kv_heads,
        gated=layer.gated, rope_dims=2 * angles.shape[1], rope_adjacent=layer.rope_adjacent,
        context=cache.context, splits=splits, tiled=plan.prefill,
        block=block, rows=rows, eps=layer.eps, **index_fields,
    )  # fmt: skip
    waves = layer.heads + 2 * layer.kv_heads + (indexer.heads + 1 if indexer else 0)
    launches = [Launch("attention_store", "attention_store", (waves, rows), WAVE)]
    if indexer and rows > DECODE_ROWS:
        launches.append(remember(arguments.index_inputs))
    plan.add("attention_store", arguments, *launches)
    return arguments


def attend(plan: Plan, stored: Arguments) -> Buffer:
    """The attended values of the rows just stored, gated if the layer is."""
    launches = []
    if stored.index_heads:
        tokens_per_block = stored.block * TILE * PLAIN_THREADS // WAVE
        scoring_blocks = min(divide_up(stored.context, tokens_per_block), CONSTANTS["INDEX_BLOCKS"])
        launches += [
            Launch(
                "indexer", "index_score", (scoring_blocks, divide_up(stored.rows, DECODE_ROWS)), PLAIN_THREADS
            ),
            Launch("indexer", "index_select", (stored.rows,), CONSTANTS["SELECT_THREADS"]),
        ]
    group, threads = stored.heads // stored.kv_heads, CONSTANTS["ATTENTION_THREADS"]
    if stored.index_heads or not plan.prefill:
        grid = stored.splits, stored.kv_heads * divide_up(group, TILE), stored.rows
        launches.append(Launch("attention", f"attend_{stored.size}", grid, threads))
    if plan.prefill:
        queries = CONSTANTS["TILED_QUERIES"] // divide_up(stored.size, 128)
        tiles = divide_up(stored.rows * group, queries), stored.kv_heads
        launches.append(Launch("attention_prefill", f"attend_tiled_{stored.size}", tiles, threads))
    else:
        launches.append(Launch("attention", "attention_merge", (stored.heads, stored.rows), stored.size))
    plan.add("attend", stored, *launches)
    return plan.activations("attended", stored.rows, stored.heads * stored.size)

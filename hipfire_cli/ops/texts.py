"""The ops of a prefill that holds many texts, one after another, and keeps no cache.

A table of `groups` tells where each lies. A text's rows have the same bits wherever that is.
"""

import math

import numpy as np

from hipfire_cli.backends.abi import GROUP, PLAIN_THREADS, STRUCTS, TILE, WAVE, Arguments, pack
from hipfire_cli.backends.base import Launch, PerToken
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.attention import Angles, Attention
from hipfire_cli.ops.plan import Plan

TEXT_GROUP = np.dtype(STRUCTS["TextGroup"])
HEAD_SIZES = 32, 64, CONSTANTS["MAX_TEXT_HEAD"]
MEAN, FIRST, LAST = (CONSTANTS[f"{kind}_POOLING"] for kind in ("MEAN", "FIRST", "LAST"))


def _table(groups: Buffer) -> Arguments:
    return pack("TextTable", groups=groups, most=len(groups))


def _by_group(kernel: str, groups: Buffer, across: int = 1, threads: int = PLAIN_THREADS) -> Launch:
    """A pass has no more groups than tokens."""
    return Launch("texts", kernel, (PerToken(1, 1, len(groups)), across), threads)


def add_text_places(plan: Plan, groups: Buffer, x: Buffer, positions: Buffer, sides: Buffer) -> None:
    """Adds to each row that of its position in its text, and that of its side of a pair."""
    arguments = pack(
        "TextPlaces", table=_table(groups), x=x, positions=positions, sides=sides, width=x.shape[1]
    )
    plan.add("text_places", arguments, _by_group("text_places", groups))


def attend_texts(
    plan: Plan,
    groups: Buffer,
    layer: Attention,
    projected: Buffer,
    angles: Angles | None = None,
    *,
    causal: bool,
) -> Buffer:
    """Attention within each text. A row of `projected` is queries, keys and values."""
    heads, y = layer.heads + 2 * layer.kv_heads, plan.activations(len(projected), layer.heads * layer.size)
    fields: dict[str, object] = {}
    if angles:
        pairs = range(angles.values.shape[2]) if layer.rope_pairs is None else layer.rope_pairs
        fields |= {"angles": angles.looking_back(0)[2 * pairs.start :], "rope_pairs": len(pairs)}
        fields |= {"angle_stride": math.prod(angles.values.shape[1:]), "rope_adjacent": layer.rope_adjacent}
    if plan.gpu_prefill:
        fields["split"] = plan.buffer((len(groups), heads, GROUP * layer.size), np.float16)
    arguments = pack(
        "TextAttention", table=_table(groups), projected=projected, bias=layer.bias, y=y, causal=causal,
        norm=[layer.query_norm, layer.key_norm], stride=projected.shape[1], heads=layer.heads,
        size=layer.size, kv_heads=layer.kv_heads, scale=layer.scale or layer.size**-0.5, eps=layer.eps,
        **fields,
    )  # fmt: skip
    attending = _by_group(f"attend_texts_{layer.size}", groups, layer.heads, GROUP // TILE * WAVE)
    plan.add("attend_texts", arguments, _by_group("split_texts", groups, heads), attending)
    return y


def pool_texts(plan: Plan, groups: Buffer, x: Buffer, kind: int) -> Buffer:
    """The MEAN, FIRST or LAST of each text's activations, in the row of its first group."""
    y = plan.buffer((len(groups), x.shape[1]))
    arguments = pack("TextPooling", table=_table(groups), x=x, y=y, width=x.shape[1], kind=kind)
    plan.add("pool_texts", arguments, _by_group("pool_texts", groups))
    return y

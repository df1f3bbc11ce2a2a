"""Ops with a memory of earlier rows, against their definitions, through prefill, decode and rollback."""

from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.backends.abi import DECODE_ROWS, WAVE, round_up
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops import attention
from hipfire_cli.ops.attention import Angles, Attention, AttentionCache, Indexer, attend, attention_store
from hipfire_cli.ops.deltanet import DeltaNet, DeltaNetState, deltanet
from hipfire_cli.ops.ple import Ple, ple_into
from hipfire_cli.ops.state import ALIGNMENT, StateLayout
from tests.ops import definitions
from tests.ops.rig import EPS, assert_close, row_errors

DECODED = 21


@pytest.mark.parametrize(
    ("size", "key_heads", "heads", "taps", "eight_bit", "prefilled"),
    [
        (128, 2, 4, 4, False, 37),
        (64, 1, 3, 2, False, 99),
        (256, 1, 1, 4, False, 37),
        (128, 1, 1, 4, True, 37),
        (64, 1, 1, 4, True, 12),
    ],
)
def test_deltanet(rig, size, key_heads, heads, taps, eight_bit, prefilled):
    channels = (2 * key_heads + heads) * size
    weights = (
        rig.normal(channels, taps),
        -rig.norm(heads) / 8,
        rig.normal(heads, mean=-1, deviation=2),
        rig.norm(size),
    )
    layer = DeltaNet(*map(rig.upload, weights), key_heads, EPS)
    projected = rig.halves(prefilled + DECODED, 2 * heads + channels + heads * size)

    def start(layout):
        state = DeltaNetState(layout, layer, eight_bit=eight_bit)
        return lambda plan, _, rows: deltanet(plan, layer, state, rows)

    expected = definitions.deltanet(projected.astype(np.float64), *weights, key_heads, EPS, eight_bit)
    # A value on the edge between two 8-bit steps may round either way.
    rig.check_sequence(start, [projected], expected, 0.01 if eight_bit else 0.001, prefilled, narrow=True)


def by_key_and_value(rig, stored, heads, size):
    """A GPU stores a state as its waves hold it: see StateShare in kernels/gpu/deltanet.h."""
    if rig.backend.is_gpu:
        lanes = CONSTANTS["COLUMN_LANES"]
        stored = stored.reshape(heads, -1, 2, size // lanes // 4, WAVE // lanes, lanes, 4)
        stored = stored.transpose(0, 3, 5, 6, 1, 4, 2)
    return stored.reshape(heads, size, size)


def test_deltanet_prefill_is_as_accurate_as_the_recurrence(rig):
    """The errors are relative, and a head's outputs are judged at their worst position."""
    # An emulated card would take minutes over them all.
    count, memories = (96, [10_000]) if rig.backend.kind == "hip" else (8192, [10, 100, 1000, 10_000])
    size, heads = 128, len(memories)
    channels = (2 + heads) * size
    # With these, a head's state decays by 1/e in about as many positions as its memory.
    weights = rig.normal(channels, 4) / 2, -np.ones(heads, np.float32), -np.log(memories, dtype=np.float32)
    layer, layout = DeltaNet(*map(rig.upload, (*weights, rig.norm(size))), 1, EPS), StateLayout()
    projected = rig.halves(count, 2 * heads + channels + heads * size)
    # The slow heads also write softly, or else new values would soon replace the old.
    projected[:, :heads] = (projected[:, :heads] - np.log10(memories) + 1).astype(np.float16)
    state = DeltaNetState(layout, layer, eight_bit=False)
    memory = rig.backend.allocate((layout.state_bytes,), np.uint8)
    plan = rig.plan(count, True, [{"rows": count, "state": memory}])
    y = deltanet(plan, layer, state, rig.upload(projected, np.float16 if plan.gpu_prefill else np.float32))
    plan.compile()(count)

    attended, last = definitions.delta_rule(projected.astype(np.float64), *weights, 1)
    stored = rig.backend.download(memory)[state.values :].view(np.float32)[: last.size]
    errors = {"state": row_errors(by_key_and_value(rig, stored, heads, size), last)}
    if rig.backend.is_gpu:  # The CPU keeps only the halves.
        got = rig.backend.download(plan.steps[0].arguments.operands["attended"])
        errors["outputs"] = row_errors(got, attended.reshape(-1, size)).reshape(count, heads).max(0)
    for name, each in errors.items():
        print(f"{name}, for memories of {memories}:", *(f"{error:.1e}" for error in each))
    assert np.max([*errors.values()]) <= 1e-5
    gated = definitions.rms(attended, EPS) * rig.backend.download(layer.norm)
    gated = gated.reshape(count, -1) * definitions.sigmoid(projected[:, -heads * size :])
    assert_close(rig.backend.download(y), gated, 2**-11)


def check_attention(rig, layer, angles, projected, expected, prefilled, eight_bit=(False, False)):
    look_back = layer.indexer.block - 1 if layer.indexer else 0
    padded = np.pad(angles, ((look_back, 16), (0, 0)))
    table = np.stack([np.cos(padded), np.sin(padded)], -1)

    def start(layout):
        layout.eight_bit_cache = eight_bit
        cache = AttentionCache(layout, layer)

        def record(plan, positions, rows):
            of_rows = rig.upload(np.stack([table[positions + look_back], table[positions]], 1))
            return attend(plan, attention_store(plan, layer, cache, Angles(of_rows, (0, look_back)), rows))

        return record

    rig.check_sequence(start, [projected], expected, 0.015 if any(eight_bit) else 0.003, prefilled)


@pytest.mark.parametrize(
    ("size", "heads", "kv_heads", "prefilled", "window"),
    [(64, 6, 2, 125, 0), (128, 18, 1, 9, 0), (64, 1, 1, 75, 7)],
)
def test_dense_attention(rig, size, heads, kv_heads, prefilled, window):
    count = prefilled + DECODED
    angles, projected = rig.normal(count, size // 2), rig.normal(count, (heads + 2 * kv_heads) * size)
    q, k, v = np.split(projected.reshape(count, -1, size), [heads, heads + kv_heads], 1)
    q, k = (definitions.rope(x, angles, adjacent=True) for x in (q, k))
    visible = np.tri(count, dtype=bool) & ~np.tri(count, k=-(window or count), dtype=bool)
    layer = Attention(heads, kv_heads, size, EPS, rope_adjacent=True, window=window)
    check_attention(rig, layer, angles, projected, definitions.attention(q, k, v, visible), prefilled)


class Context:
    """A layer's cache, which a prefill without queries has filled with all but the last DECODE_ROWS rows."""

    def __init__(self, rig, layer, angles, projected, eight_bit=False):
        self.rig, self.layer, self.projected = rig, layer, projected
        self.look_back = layer.indexer.block - 1 if layer.indexer else 0
        padded = np.pad(angles, ((self.look_back, 0), (0, 0)))
        turns = np.stack([np.cos(padded), np.sin(padded)], -1)
        self.turns = np.stack([turns[self.look_back :], turns[: len(angles)]], 1)
        layout, capacity = StateLayout((eight_bit, eight_bit)), round_up(len(angles), ALIGNMENT)
        self.cache = AttentionCache(layout, layer)
        sizes = {"state": layout.state_bytes, "cache": layout.cache_bytes(capacity)}
        self.memory = {name: rig.backend.allocate((size,), np.uint8) for name, size in sizes.items()}
        self.memory["capacity"] = capacity
        self.run(slice(0, -DECODE_ROWS), prefill=True, queries=False)

    def run(self, rows, prefill=False, queries=True):
        """Returns the op's buffers by name."""
        rig, layer, projected = self.rig, self.layer, self.projected[rows]
        if not queries:
            layer, projected = replace(layer, heads=0), projected[:, layer.heads * layer.size :]
        span = self.memory | {"rows": len(projected), "position": rows.start % len(self.projected)}
        plan = rig.plan(len(projected), prefill, [span], len(self.projected))
        angles = Angles(rig.upload(self.turns[rows]), (0, self.look_back))
        stored = attention_store(plan, layer, self.cache, angles, rig.upload(projected))
        if queries:
            attend(plan, stored)
        plan.compile()(len(projected))
        return stored.operands


@pytest.mark.parametrize(
    ("size", "heads", "count", "window", "eight_bit"),
    [
        (64, 5, 648, 0, True),
        (128, 2, 328, 0, False),
        (128, 3, 200, 129, True),
        (256, 1, 1100, 0, False),  # more chunks than splits
        (256, 5, 136, 70, True),
        (512, 2, 168, 0, True),
    ],
)
def test_rows_that_share_the_loads_of_many_chunks_have_their_own_bits(
    rig, size, heads, count, window, eight_bit
):
    angles, projected = rig.normal(count, size // 2), rig.normal(count, (heads + 2) * size)
    context = Context(rig, Attention(heads, 1, size, EPS, window=window), angles, projected, eight_bit)
    q, k, v = np.split(projected.reshape(count, -1, size), [heads, heads + 1], 1)
    q, k = (definitions.rope(x, angles, adjacent=False) for x in (q, k))
    visible = np.tri(count, dtype=bool) & ~np.tri(count, k=-(window or count), dtype=bool)
    last = slice(-DECODE_ROWS, None)
    expected = definitions.attention(q[last], k, v, visible[last])
    for prefill in True, False:
        together = rig.backend.download(context.run(last, prefill)["y"])
        assert_close(together, expected, 0.015 if eight_bit else 0.003)
        for rows in slice(-16, -15), slice(-10, -7), slice(-1, None):
            assert rig.backend.download(context.run(rows, prefill)["y"]).tobytes() == together[rows].tobytes()


@pytest.mark.parametrize(
    ("size", "count", "eight_bit"),
    [
        (64, 290, True),  # more keys than one GPU block scores
        (128, 90, False),
        (128, 90, True),
        (256, 90, True),
        (512, 90, False),
        (512, 90, True),
    ],
)
def test_the_indexer_s_scores_and_attention_to_their_best(rig, size, count, eight_bit):
    heads, block, budget = 5, 2, 35
    angles, projected = rig.normal(count, 16), rig.normal(count, 3 * size + (heads + 1) * 64)
    norms = rig.norm(64), rig.norm(64)
    layer = Attention(1, 1, size, EPS, indexer=Indexer(heads, block, budget, *map(rig.upload, norms)))
    context = Context(rig, layer, angles, projected, eight_bit)
    q, k, v, index_q, index_k = np.split(projected[:, None], np.cumsum([size, size, size, heads * 64]), 2)
    q, k = (definitions.rope(x, angles, adjacent=False) for x in (q, k))
    expected = definitions.index_scores(index_q.reshape(count, heads, -1), index_k, angles, norms, block, EPS)
    for rows, prefill in (slice(-DECODE_ROWS, -10), True), (slice(-10, None), False):
        buffers = context.run(rows, prefill)
        found = (rig.backend.download(buffers[name]) for name in ("scores", "selected", "y"))
        for position, scores, selected, y in zip(range(count)[rows], *found, strict=False):
            blocks, visible = (position + 1) // block, np.arange(count) <= position
            assert_close([scores[:blocks]], [expected[position, :blocks]], 0.001)
            assert selected.tolist() == sorted(definitions.best(scores[:blocks], budget))
            visible[: blocks * block] = np.isin(np.arange(blocks), selected).repeat(block)
            attended = definitions.attention(q[position, None], k, v, visible)
            assert_close([y], attended, 0.015 if eight_bit else 0.003)


@pytest.mark.parametrize(
    ("size", "eight_bit"),
    [(512, (False, False)), (64, (True, True)), (128, (True, False)), (256, (False, True))],
)
def test_attention_over_a_ring_with_a_bias_and_values_that_are_normed_keys(rig, size, eight_bit):
    count, window = 12 + DECODED, 5
    angles, projected, bias = (
        rig.normal(count, size // 2),
        rig.normal(count, 4 * size),
        rig.normal(4 * size) / 2,
    )
    q, k = np.split((projected + bias).reshape(count, -1, size), 2, 1)
    visible = np.tri(count, dtype=bool) & ~np.tri(count, k=-window, dtype=bool)
    turned = (definitions.rope(x, angles, adjacent=False) for x in (q, k))
    expected = definitions.attention(*turned, definitions.rms(k, EPS), visible)
    layer = Attention(2, 2, size, EPS, window=window, slots=window + 16, bias=rig.upload(bias))
    layer = replace(layer, values_are_keys=True, normed_values=True)
    check_attention(rig, layer, angles, projected, expected, 12, eight_bit)


@pytest.mark.parametrize("unstored", [False, True])
def test_a_layer_with_only_queries_reads_another_s_8_bit_cache(rig, unstored):
    count, size = 9, 64
    angles, projected = rig.normal(count, size), rig.normal(count, 3 * size)
    layer, layout = Attention(1, 1, size, EPS, window=4, rope_pairs=range(32, 64)), StateLayout((True, True))
    cache, table = AttentionCache(layout, layer), np.stack([np.cos(angles), np.sin(angles)], -1)[:, None]
    memory = {"cache": rig.backend.allocate((layout.cache_bytes(128),), np.uint8), "capacity": 128}

    def record(plan):
        turns, reader = Angles(rig.upload(table), (0,)), replace(layer, stores=False, unstored=unstored)
        attention_store(plan, layer, cache, turns, rig.upload(projected))
        return attend(plan, attention_store(plan, reader, cache, turns, rig.upload(projected[:, :size])))

    y = rig.run(record, count, False, [memory | {"rows": count}], count)
    q, k, v = np.split(projected.reshape(count, 3, size), 3, 1)
    visible = np.tri(count, k=-unstored, dtype=bool) & ~np.tri(count, k=-4, dtype=bool)
    q, k = (definitions.rope(x, angles[:, 32:], adjacent=False) for x in (q, k))
    assert_close(y[1:], definitions.attention(q[1:], k, v, visible[1:]), 0.015)
    assert y[0].any() != unstored


@pytest.mark.parametrize("window", [0, 66])
def test_a_block_sees_itself_whole_after_rows_that_had_no_queries(rig, window):
    stored, count, size = 70, 75, 64
    angles, projected = rig.normal(count, size // 2), rig.normal(count, 4 * size)
    layer, layout = Attention(2, 1, size, EPS, window=window, sees_ahead=True), StateLayout()
    cache, table = AttentionCache(layout, layer), np.stack([np.cos(angles), np.sin(angles)], -1)[:, None]
    memory = {"cache": rig.backend.allocate((layout.cache_bytes(128),), np.uint8), "capacity": 128}

    def store(plan, layer, rows, first_column=0):
        of_rows = Angles(rig.upload(table[rows]), (0,))
        return attention_store(plan, layer, cache, of_rows, rig.upload(projected[rows, first_column:]))

    plan = rig.plan(stored, True, [memory | {"rows": stored}], count)
    store(plan, replace(layer, heads=0), slice(stored), 2 * size)
    plan.compile()(stored)
    block = [memory | {"rows": count - stored, "position": stored}]
    y = rig.run(lambda plan: attend(plan, store(plan, layer, slice(stored, None))), 5, False, block, count)
    q, k, v = np.split(projected.reshape(count, -1, size), [2, 3], 1)
    q, k = (definitions.rope(x, angles, adjacent=False) for x in (q, k))
    visible = ~np.tri(count, k=-(window or count), dtype=bool)
    assert_close(y, definitions.attention(q, k, v, visible)[stored:], 0.003)


@pytest.mark.parametrize(
    ("size", "index_heads", "index_size", "block", "budget", "prefilled"),
    [(256, 5, 128, 4, 17, 75), (64, 1, 64, 3, 4, 11)],  # one head's scores often tie at zero
)
def test_sparse_attention(rig, monkeypatch, size, index_heads, index_size, block, budget, prefilled):
    monkeypatch.setattr(attention, "_SCORE_BYTES", 64)  # so that a prefill's rows are scored in turns
    count, heads = prefilled + DECODED, 2
    widths = [2 * heads * size, size, size, index_heads * index_size, index_size]
    angles, projected = rig.normal(count, 16), rig.normal(count, sum(widths))
    norms = [rig.norm(width) for width in (size, size, index_size, index_size)]
    q_gate, k, v, index_q, index_k = np.split(projected, np.cumsum(widths[:-1]), 1)
    q, gate = np.split(q_gate.reshape(count, heads, -1), 2, -1)
    q, k = (
        definitions.rope(definitions.rms(x, EPS) * norm, angles, False)
        for x, norm in ((q, norms[0]), (k[:, None], norms[1]))
    )
    visible = definitions.indexer(
        index_q.reshape(count, index_heads, -1), index_k, angles, norms[2:], block, budget, EPS
    )
    assert not visible[-1].all()
    expected = definitions.attention(q, k, v[:, None], visible) * definitions.sigmoid(gate)
    query_norm, key_norm, *index_norms = map(rig.upload, norms)
    layer = Attention(
        heads,
        1,
        size,
        EPS,
        False,
        True,
        query_norm,
        key_norm,
        Indexer(index_heads, block, budget, *index_norms),
    )
    check_attention(rig, layer, angles, projected, expected, prefilled)


def test_ple(rig):
    streams, width, prefilled = 3, 288, 40
    weights = *(rig.norm(streams * width) for _ in range(3)), rig.normal(streams * width, 4)
    layer = Ple(*map(rig.upload, weights), 3, EPS)
    inputs = (
        rig.normal(prefilled + DECODED, streams, width),
        rig.normal(prefilled + DECODED, (streams + 1) * width),
    )

    def start(layout):
        ring = layer.ring(layout)

        def record(plan, _, residual, projected):
            ple_into(plan, layer, ring, projected, residual)
            return residual

        return record

    rig.check_sequence(start, inputs, definitions.ple(*inputs, *weights, 3, EPS), 1e-5, prefilled)

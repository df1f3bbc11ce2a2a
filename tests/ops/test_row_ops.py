"""Ops without weights or memory, against their definitions, on every back end."""

import numpy as np
import pytest

from hipfire_cli.backends.abi import TAP_SLOTS
from hipfire_cli.ops.linear import norm
from hipfire_cli.ops.movement import copy, expand, tap
from hipfire_cli.ops.select import CHAIN, chain_step, select_best, write_chain
from hipfire_cli.sampling import Penalties, Sampler, best_first, draw_by_noise, penalize, penalize_candidates
from tests.ops import definitions
from tests.ops.rig import EPS, TABLE_TYPES_BY_NAME, whole_blocks
from tests.support.blocks import dequantize


def test_copy_from_host_memory(rig):
    source, array = rig.backend.allocate_shared((1200,), np.float32)
    array[:] = rig.normal(1200)
    target = rig.backend.allocate((1200,), np.float32)
    assert rig.run(lambda plan: copy(plan, source, target) or target).tolist() == array.tolist()


@pytest.mark.parametrize("type_name", TABLE_TYPES_BY_NAME)
def test_expand(rig, type_name):
    type_ = TABLE_TYPES_BY_NAME[type_name]
    width = whole_blocks(type_name, 64) if type_.block_weights > 1 else 20
    data, values = rig.stored(type_name, 5, 3, width)
    source = rig.upload(data, np.uint8)[:4]
    floats = rig.backend.allocate((4, 2, 3 * width), np.float32)
    halves = rig.backend.allocate((4, 3 * width + 4), np.float16, zeroed=True)

    def record(plan):
        expand(plan, source, type_, floats)
        expand(plan, source, type_, halves)
        return floats, halves

    copies, padded = rig.run(record, 4)
    joined = values[:4].reshape(4, -1)
    assert (copies == joined[:, None]).all()
    assert (padded == np.pad(joined, ((0, 0), (0, 4))).astype(np.float16)).all()


def test_every_fp8_value_is_expanded_and_scaled(rig):
    type_, data = TABLE_TYPES_BY_NAME["F8_E4M3"], np.arange(256, dtype=np.uint8).reshape(1, 1, -1)
    floats = rig.backend.allocate((1, 256), np.float32)
    got = rig.run(lambda plan: expand(plan, rig.upload(data, np.uint8), type_, floats, 0.375) or floats)
    np.testing.assert_array_equal(got, dequantize(data[0], type_) * 0.375)


def test_norm(rig):
    x, weight = rig.normal(16, 288, deviation=1e-3), rig.norm(288)
    expected = definitions.rms(x, EPS) * weight
    rig.check_rows(
        lambda plan, rows: norm(plan, rig.upload(x[rows]), rig.upload(weight), EPS), expected, 0.001
    )


def test_an_activation_beyond_a_half_s_range_is_a_nan(rig):
    weight = np.resize([7e4, -1e9, np.nan, 65500], 32)
    y = rig.run(lambda plan: norm(plan, rig.upload(np.ones((1, 32))), rig.upload(weight), 0))
    np.testing.assert_array_equal(y[0, :4], [np.nan, np.nan, np.nan, 65504])


@pytest.mark.parametrize(("prefill", "lengths"), [(False, [3, 9]), (True, [TAP_SLOTS + 5])])
def test_a_tap_keeps_each_sequence_s_last_rows(rig, prefill, lengths):
    rows = rig.normal(sum(lengths), 2, 32)
    chunk = rig.backend.allocate(rows.shape, np.float32)
    taps = [rig.backend.allocate((2, TAP_SLOTS, 2, 32), np.float32, zeroed=True) for _ in lengths]
    spans = [{"rows": count, "position": 30, "taps": own} for count, own in zip(lengths, taps, strict=True)]
    copied = rig.run(lambda plan: tap(plan, rig.upload(rows), 1, chunk) or chunk, len(rows), prefill, spans)
    assert (copied == rows).all()
    for own, kept in zip(np.split(rows, lengths[:-1]), taps, strict=True):
        expected = np.zeros(kept.shape)
        for position, row in enumerate(own, 30):
            expected[1, position % TAP_SLOTS] = row
        assert (rig.backend.download(kept) == expected).all()


def select(rig, logits, count, history=None, spans=None, bias=None, masks=None):
    shape = len(logits), count
    ids, values = rig.backend.allocate(shape, np.int32), rig.backend.allocate(shape, np.float32)

    def record(plan):
        select_best(plan, rig.upload(logits), history, ids, values, bias, masks)
        return ids, values

    return rig.run(record, len(logits), spans=spans)


@pytest.mark.parametrize(("vocabulary", "count"), [(3333, 64), (64, 64), (700, 8)])
def test_select_gives_ties_to_the_lower_id(rig, vocabulary, count):
    logits = rig.normal(4, vocabulary)
    logits[1] = logits[1].round()
    logits[2] = np.where(logits[2] > 0, 0.0, -0.0)
    logits[3] = np.where(logits[3] > 2.5, -logits[3], -np.inf)
    ids, values = select(rig, logits, count)
    assert ids.tolist() == [sorted(definitions.best(row, count)) for row in logits]
    assert values.tobytes() == np.take_along_axis(logits, ids, 1).tobytes()


def test_select_adds_a_bias_first(rig):
    logits, bias = rig.normal(2, 2, 2100)
    ids, values = select(rig, logits, 8, bias=rig.upload(bias))
    assert ids.tolist() == [sorted(definitions.best(row, 8)) for row in logits + bias]
    assert (values == np.take_along_axis(logits + bias, ids, 1)).all()


def test_select_keeps_to_each_row_s_mask(rig):
    logits, allowed = rig.normal(3, 2100), rig.random.random((3, 2112)) < np.array([[0.5], [0.001], [1]])
    masks = rig.upload(np.packbits(allowed, 1, "little").view(np.uint32), np.uint32)
    ids, values = select(rig, logits, 8, masks=masks)
    masked = np.where(allowed[:, :2100], logits, -np.inf)
    assert ids.tolist() == [sorted(definitions.best(row, 8)) for row in masked]
    assert (values == np.take_along_axis(masked, ids, 1)).all()


def test_select_never_loses_a_nan(rig):
    logits = rig.normal(1, 2500)
    logits[0, 1300] = -np.nan
    assert 1300 in select(rig, logits, 8)[0]


@pytest.mark.parametrize("earlier", [0, 30, 200])
def test_each_span_s_penalties_have_the_host_s_bits(rig, earlier):
    each = [Penalties(1.3, 0.7, 0.11, window=32), Penalties(window=0), Penalties(0.9, 0.2, 0.3, window=7)]
    favourites = rig.random.choice(2100, 20, replace=False)
    logits = rig.normal(6, 2100, mean=-10)
    logits[:, favourites] = rig.normal(6, 20, mean=1, deviation=2)
    tokens = rig.random.choice(favourites, (3, earlier + 2))
    spans = [
        {"rows": 2, "repeat": p.repeat, "presence": p.presence, "frequency": p.frequency}
        | {"penalty_window": p.window, "history_start": start, "history_end": start + earlier + 1}
        for p, start in zip(each, range(0, tokens.size, earlier + 2), strict=True)
    ]
    ids, values = select(rig, logits, 64, rig.upload(tokens, np.int32), spans)
    for row in range(6):
        expected = penalize(logits[row], tokens[row // 2, : earlier + row % 2 + 1].tolist(), each[row // 2])
        assert ids[row].tolist() == sorted(definitions.best(expected, 64))
        assert values[row].tobytes() == expected[ids[row]].tobytes()


@pytest.mark.parametrize(
    "sampler",
    [Sampler(), Sampler(0.7, 5, 0.9, 0.05), Sampler(1.5, 0, 1, 0, Penalties(1.3, 0.7, 0.2, window=5))],
    ids=["greedy", "cut", "penalized"],
)
def test_a_chain_draws_what_the_host_draws(rig, sampler):
    tokens, embeddings = rig.random.permutation(50)[:12], rig.random.integers(0, 256, (12, 34))
    history, keys = rig.random.choice(tokens, 40).tolist(), rig.random.integers(1 << 53, size=15).tolist()
    chain, on_host = rig.backend.allocate_shared((), CHAIN)
    write_chain(on_host, sampler, history, keys)
    for step, key in enumerate(keys):
        entries, logits = rig.random.permutation(12)[:8], rig.normal(8)
        row = rig.backend.allocate((34,), np.uint8)
        operands = (
            rig.upload(entries, np.int32),
            rig.upload(tokens, np.int32),
            rig.upload(logits),
            rig.upload(embeddings, np.uint8),
            row,
        )
        plan = rig.plan(1)
        chain_step(plan, chain, step, *operands)
        plan.compile()()
        (candidates,) = best_first(tokens[entries][None], logits[None])
        q = sampler.distribution(penalize_candidates(candidates, history, sampler.penalties))
        history.append(draw_by_noise(q, key))
        assert rig.backend.download(row).tolist() == embeddings[tokens.tolist().index(history[-1])].tolist()
        assert on_host["ids"][8 * step :][:8].tolist() == tokens[entries].tolist()
        assert on_host["logits"][8 * step :][:8].tolist() == logits.tolist()

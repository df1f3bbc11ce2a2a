"""Ops that multiply by weights, against their definitions, on every back end."""

import numpy as np
import pytest

from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.linear import linear, linear_into, rescore, swiglu
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.movement import low_bit_copy
from tests.ops import definitions
from tests.ops.rig import EPS, TYPES_BY_NAME, assert_close

every_type = pytest.mark.parametrize("type_name", TYPES_BY_NAME)


@every_type
def test_linear(rig, type_name):
    # 113 groups: slices take runs of five, two and one group, and the last is short.
    weight, values = rig.matrix(type_name, 40, 3616)
    x = rig.halves(9, 3616)
    rig.check_rows(
        lambda plan, rows: linear(plan, [weight], rig.activations(x[rows])), x @ values.T, rig.tolerance
    )


def test_segments_of_mixed_types_lie_side_by_side(rig):
    shapes = {"F32": 3, "Q8_0": 150, "BF16": 1, "Q4_0": 16, "F16": 17}
    weights, values = zip(*(rig.matrix(name, outputs, 96) for name, outputs in shapes.items()), strict=True)
    x = rig.halves(70, 96)
    expected = x @ np.concatenate(values).T
    rig.check_rows(
        lambda plan, rows: linear(plan, weights, rig.activations(x[rows])), expected, rig.tolerance
    )


@pytest.mark.parametrize("streams", [1, 3])
def test_linear_into_the_residual(rig, streams):
    weight, values = rig.matrix("F16", 64, 44)
    x, residual = rig.halves(9, 44), rig.normal(9, streams, 64)
    inject = rig.normal(9, streams) if streams > 1 else np.ones((9, 1))

    def record(plan, rows):
        target = rig.upload(residual[rows])
        linear_into(
            plan, weight, rig.activations(x[rows]), target, rig.upload(inject[rows]) if streams > 1 else None
        )
        return target

    rig.check_rows(record, residual + inject[..., None] * (x @ values.T)[:, None], rig.tolerance)


@every_type
def test_swiglu(rig, type_name):
    (gate, gate_values), (up, up_values) = rig.matrix(type_name, 160, 64), rig.matrix("Q8_0", 160, 64)
    x = rig.halves(35, 64)
    expected = definitions.swiglu(x, gate_values, up_values)
    rig.check_rows(
        lambda plan, rows: swiglu(plan, gate, up, rig.activations(x[rows])), expected, 2 * rig.tolerance
    )


@pytest.mark.parametrize(
    ("type_name", "streams", "rank"),
    [("Q8_0", 4, 96), ("Q4_0", 8, 32), ("F32", 1, 32), ("F16", 3, 20), ("BF16", 2, 64)],
)
def test_mixer(rig, type_name, streams, rank):
    width, wide = 160, 160 * streams
    shapes = (type_name, rank, wide), ("F32", streams, wide), (type_name, wide, rank)
    (down, inject, up), values = zip(*(rig.matrix(*shape) for shape in shapes), strict=True)
    norm = rig.norm(wide)
    # Streams differ in scale, and the largest would overflow a half.
    residual = rig.normal(19, streams, width) * np.geomspace(1e5, 0.02, streams)[:, None].astype(np.float32)
    mixer = Mixer(rig.upload(norm), [down, inject], up, rank, EPS)
    for part, expected in enumerate(definitions.mixer(residual, norm, *values, EPS)):
        rig.check_rows(
            lambda plan, rows, part=part: mix(plan, mixer, rig.upload(residual[rows]))[part],
            expected,
            rig.tolerance,
        )


def test_a_mixer_has_the_same_bits_straight_after_an_addition(rig):
    weight, down, up = (
        rig.matrix("Q8_0", *shape)[0] for shape in [(2624, 32), (32, 2624 * 5), (2624 * 5, 32)]
    )
    mixer = Mixer(rig.upload(rig.norm(2624 * 5)), [down], up, 32, EPS)
    residual, x = rig.upload(rig.normal(3, 5, 2624)), rig.activations(rig.halves(3, 32))
    fused = rig.run(lambda plan: linear_into(plan, weight, x, residual) or mix(plan, mixer, residual)[0])
    assert rig.run(lambda plan: mix(plan, mixer, residual)[0]).tobytes() == fused.tobytes()


@pytest.mark.parametrize(
    ("type_name", "count", "used", "inner", "row_count"),
    [
        ("Q8_0", 6, 3, 64, 259),
        ("Q4_0", 130, 2, 32, 9),
        ("F16", 5, 5, 20, 9),
        ("BF16", 520, 1, 32, 9),
        ("F32", 3, 1, 32, 9),
    ],
)
def test_experts(rig, type_name, count, used, inner, row_count):
    def feed_forward(type_name, inner, *count):
        shapes = (inner, 64), (inner, 64), (64, inner)
        matrices, values = zip(*(rig.matrix(type_name, *count, *shape) for shape in shapes), strict=True)
        return FeedForward(*matrices), values

    (routed, routed_values), (shared, shared_values) = (
        feed_forward(type_name, inner, count),
        feed_forward("Q8_0", 32),
    )
    x, inject = rig.halves(row_count, 64), rig.norm(row_count * 2).reshape(-1, 2)
    residual = rig.normal(row_count, 2, 64, deviation=0.1)
    # Each logit is one of a few coarse inputs, so that experts tie.
    x = (x * 2).round() / 2
    picks = np.eye(64)[rig.random.integers(0, min(count, 64), count + 1)]
    router = [rig.matrix_of("F32", part) for part in np.split(picks, [count])]

    def record(plan, rows):
        target = rig.upload(residual[rows])
        operands = rig.activations(x[rows]), target, rig.upload(inject[rows])
        experts_into(plan, Experts(router, routed, shared, used), *operands)
        return target

    y = definitions.experts(x, x @ picks.T, used, routed_values, shared_values)
    rig.check_rows(record, residual + inject[..., None] * y[:, None], 3 * rig.tolerance)


def test_rescored_logits_are_the_full_product_s(rig):
    weight, _ = rig.matrix("Q8_0", 70, 160)
    x, ids = rig.activations(rig.halves(1, 160)), [69, 0, 17, 31]

    def record(plan):
        few = rig.backend.allocate((4,), np.float32)
        rescore(plan, weight, x, rig.upload(ids, np.int32), few)
        return few, linear(plan, [weight], x)

    few, full = rig.run(record)
    assert few.tolist() == full[0, ids].tolist()


@every_type
def test_a_low_bit_copy_rounds_each_weight_to_four_bits(rig, type_name):
    weight, values = rig.matrix(type_name, 21, 64)
    identity = rig.activations(np.eye(64))
    copied = rig.run(lambda plan: linear(plan, [low_bit_copy(plan, weight)], identity), prefill=True).T
    steps = np.abs(values).reshape(21, 2, 32).max(-1).repeat(32, 1) / 8
    assert (np.abs(copied - values) <= 1.01 * steps).all()
    assert np.abs((copied - values) / steps).mean() < 0.27
    assert_close(copied, values, 0.13)

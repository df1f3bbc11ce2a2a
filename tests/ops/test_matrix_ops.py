"""Ops that multiply by weights, against their definitions, on every back end."""

from functools import partial

import gguf
import numpy as np
import pytest

from hipfire_cli.backends.abi import GATED_HEADROOM
from hipfire_cli.errors import ModelError
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.linear import LONG_WIDTH, TALL_ROWS, linear, linear_into, norm, rescore, swiglu
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.movement import low_bit_matrix, requantize_rows
from hipfire_cli.ops.plan import Workspace
from hipfire_cli.ops.residual import Residual
from tests.ops import definitions
from tests.ops.rig import EPS, TYPES_BY_NAME, assert_close, whole_blocks

every_type = pytest.mark.parametrize("type_name", TYPES_BY_NAME)


@every_type
def test_linear(rig, type_name):
    # 113 groups: slices take runs of five, two and one group, and the last is short.
    width = whole_blocks(type_name, 3616)
    weight, values = rig.matrix(type_name, 40, width)
    x = rig.halves(16, width)
    rig.check_rows(
        lambda plan, rows: linear(plan, [weight], rig.activations(x[rows])), x @ values.T, rig.tolerance
    )


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K"])
def test_linear_of_long_rows(rig, type_name):
    width = LONG_WIDTH + 256
    (weight, values), x = rig.matrix(type_name, 40, width), rig.halves(16, width)
    rig.check_rows(
        lambda plan, rows: linear(plan, [weight], rig.activations(x[rows])), x @ values.T, rig.tolerance
    )


@every_type
def test_each_weight_is_what_the_file_says(rig, type_name):
    """Every row of the identity picks one weight, which 8-bit inputs do not blur."""
    width = whole_blocks(type_name, 64)
    weight, values = rig.matrix(type_name, 18, width)
    picked = rig.run(
        lambda plan: linear(plan, [weight], rig.activations(np.eye(width))), width, prefill=True
    ).T
    rounding = 1e-6 if rig.backend.kind == "cpu" else 2**-9
    assert np.abs(picked - values).max() <= rounding * np.abs(values).max()


def test_segments_of_mixed_types_lie_side_by_side(rig):
    shapes = {"F32": 3, "Q8_0": 150, "BF16": 1, "Q4_0": 16, "F16": 17}
    weights, values = zip(*(rig.matrix(name, outputs, 96) for name, outputs in shapes.items()), strict=True)
    x = rig.halves(70, 96)
    expected = x @ np.concatenate(values).T
    rig.check_rows(
        lambda plan, rows: linear(plan, weights, rig.activations(x[rows])), expected, rig.tolerance
    )


@pytest.mark.parametrize(("streams", "width"), [(1, 64), (3, 64), (1, LONG_WIDTH + 32)])
def test_linear_into_the_residual(rig, streams, width):
    weight, values = rig.matrix("F16", width, 44)
    x, residual = rig.halves(16, 44), rig.normal(16, streams, width)
    inject = rig.normal(16, streams) if streams > 1 else np.ones((16, 1))

    def record(plan, rows):
        target = rig.upload(residual[rows])
        linear_into(
            plan,
            weight,
            rig.activations(x[rows]),
            Residual.over(plan, target),
            rig.upload(inject[rows]) if streams > 1 else None,
        )
        return target

    rig.check_rows(record, residual + inject[..., None] * (x @ values.T)[:, None], rig.tolerance)


@every_type
def test_swiglu(rig, type_name):
    # An odd number of tiles, since a wide block takes two.
    width = whole_blocks(type_name, 64)
    (gate, gate_values), (up, up_values) = rig.matrix(type_name, 144, width), rig.matrix("Q8_0", 144, width)
    x = rig.halves(35, width)
    expected = np.pad(definitions.swiglu(x, gate_values, up_values) / GATED_HEADROOM, ((0, 0), (0, 16)))
    rig.check_rows(
        lambda plan, rows: swiglu(plan, gate, up, rig.activations(x[rows])), expected, 2 * rig.tolerance
    )


def check_tall(rig, record, expected, tolerance):
    """`record(plan, rows)` takes the tall build for all the rows, and the usual one for half of them."""

    def run(rows, tall):
        count = len(expected[rows])
        plan = rig.plan(len(expected), True, [{"rows": count}])
        y = record(plan, np.roll(np.arange(len(expected)), -rows.start))
        launched = [each for step in plan.steps for each in step.launches if count in each.tokens]
        assert any("_tall" in each.module for each in launched) == tall
        plan.compile()(count)
        return rig.backend.download(y)[:count]

    whole, half = run(slice(0, None), tall=True), len(expected) // 2
    assert_close(whole, expected, tolerance)
    for rows in slice(0, half), slice(half, None):
        assert run(rows, tall=False).tobytes() == whole[rows].tobytes()


@pytest.mark.parametrize(
    ("op", "type_name"),
    [
        *(
            pytest.param(
                "linear", name, marks=[pytest.mark.thorough] * (name not in ("Q8_0", "Q4_K", "Q5_1"))
            )
            for name in TYPES_BY_NAME
        ),
        *((op, name) for op in ("narrow", "into", "swiglu") for name in ("Q8_0", "Q6_K")),
    ],
)
def test_a_tall_product_has_the_usual_bits(rig, monkeypatch, op, type_name):
    monkeypatch.setattr("hipfire_cli.ops.linear._FILLING_BLOCKS", 1)
    count, width = 2 * TALL_ROWS + 5, whole_blocks(type_name, 160)
    (weight, values), (up, up_values) = rig.matrix(type_name, 96, width), rig.matrix("Q8_0", 96, width)
    x, residual = rig.halves(count, width), rig.normal(count, 1, 96)

    def record(plan, rows):
        inputs, target = rig.activations(x[rows]), rig.upload(residual[rows])
        if op == "into":
            return linear_into(plan, weight, inputs, Residual.over(plan, target)) or target
        if op == "swiglu":
            return swiglu(plan, weight, up, inputs)
        return linear(plan, [weight], inputs, narrow=op == "narrow")

    if op == "swiglu":
        check_tall(rig, record, definitions.swiglu(x, values, up_values) / GATED_HEADROOM, 2 * rig.tolerance)
    else:
        check_tall(rig, record, x @ values.T + (op == "into") * residual[:, 0], rig.tolerance)


@pytest.mark.parametrize(
    ("type_name", "streams", "rank"),
    [
        ("Q8_0", 4, 96),
        ("Q4_0", 8, 32),
        ("F32", 1, 32),
        ("F16", 3, 20),
        ("BF16", 2, 64),
        ("Q6_K", 2, 256),
        ("IQ2_XS", 2, 256),
        ("Q8_0", 1, 1024),
    ],
)
def test_mixer(rig, type_name, streams, rank):
    width = 384 if rank == 256 else 160
    wide = width * streams
    shapes = (type_name, rank, wide), ("F32", streams, wide), (type_name, wide, rank)
    (down, inject, up), values = zip(*(rig.matrix(*shape) for shape in shapes), strict=True)
    norm = rig.norm(wide)
    # Streams differ in scale, and the largest would overflow a half.
    residual = rig.normal(19, streams, width) * np.geomspace(1e5, 0.02, streams)[:, None].astype(np.float32)
    mixer = Mixer(rig.upload(norm), [down, inject], up, rank, EPS)
    for part, expected in enumerate(definitions.mixer(residual, norm, *values, EPS)):
        rig.check_rows(
            lambda plan, rows, part=part: mix(plan, mixer, Residual.over(plan, rig.upload(residual[rows])))[
                part
            ],
            expected,
            rig.tolerance,
        )


def test_a_mixer_whose_streams_would_split_a_bundle_is_refused(rig):
    mixer = Mixer(
        rig.upload(rig.norm(256)), [rig.matrix("Q4_K", 32, 256)[0]], rig.matrix("Q8_0", 256, 32)[0], 32, EPS
    )
    with pytest.raises(ModelError, match="multiple of 128, not 64"):
        rig.run(lambda plan: mix(plan, mixer, Residual.over(plan, rig.upload(rig.normal(1, 4, 64)))))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("size", [0.02, 1e4])
def test_a_norm_between_an_addition_and_a_product(rig, size, gated):
    (added, added_values), (weight, values) = rig.matrix("Q8_0", 352, 32), rig.matrix("Q8_0", 32, 352)
    x, residual, scales = (
        rig.halves(16, 32) * np.float16(min(size, 1)),
        rig.normal(16, 1, 352, deviation=size),
        rig.norm(352) / 8,
    )
    normed = definitions.rms(residual[:, 0] + x @ added_values.T, EPS) * scales

    def record(plan, rows):
        streams = Residual.over(plan, rig.upload(residual[rows]))
        linear_into(plan, added, rig.activations(x[rows]), streams)
        y = norm(plan, streams.values, rig.upload(scales), EPS)
        y = swiglu(plan, weight, weight, y) if gated else linear(plan, [weight], y)
        assert len(plan.steps[1].launches) == plan.prefill, "decode needs no launch for the norm"
        return y

    expected = definitions.swiglu(normed, values, values) / GATED_HEADROOM if gated else normed @ values.T
    rig.check_rows(record, expected, 3 * rig.tolerance)


def test_a_norm_that_a_second_op_reads_is_not_folded_away(rig):
    (added, _), (weight, _) = rig.matrix("Q8_0", 64, 32), rig.matrix("Q8_0", 32, 64)

    def record(plan):
        streams = Residual.over(plan, rig.upload(rig.normal(2, 1, 64)))
        linear_into(plan, added, rig.activations(rig.halves(2, 32)), streams)
        y = norm(plan, streams.values, rig.upload(rig.norm(64)), EPS)
        return linear(plan, [weight], y), linear(plan, [weight], y)

    first, second = rig.run(record, 2)
    assert_close(second, first, 0.002)


def test_a_mixer_has_the_same_bits_straight_after_an_addition(rig):
    weight, down, up = (
        rig.matrix("Q8_0", *shape)[0] for shape in [(2624, 32), (32, 2624 * 5), (2624 * 5, 32)]
    )
    mixer = Mixer(rig.upload(rig.norm(2624 * 5)), [down], up, 32, EPS)
    residual, x = rig.upload(rig.normal(3, 5, 2624)), rig.activations(rig.halves(3, 32))

    def record(plan, add):
        streams = Residual.over(plan, residual)
        if add:
            linear_into(plan, weight, x, streams)
        y = mix(plan, mixer, streams)[0]
        assert len(plan.steps[-1].launches) == 2 - add
        return y

    fused, apart = (rig.run(partial(record, add=add), 3) for add in (True, False))
    assert apart.tobytes() == fused.tobytes()


def feed_forward(rig, type_name, width, inner, *count):
    shapes = (inner, width), (inner, width), (width, inner)
    matrices, values = zip(*(rig.matrix(type_name, *count, *shape) for shape in shapes), strict=True)
    return FeedForward(*matrices), values


@pytest.mark.parametrize(
    ("type_name", "count", "used", "inner", "row_count"),
    [
        ("Q8_0", 6, 3, 64, 259),
        ("Q4_0", 130, 2, 32, 16),
        ("F16", 5, 5, 20, 9),
        ("BF16", 520, 1, 32, 9),
        ("F32", 3, 1, 32, 9),
        ("Q4_K", 3, 2, 256, 9),
        ("Q5_1", 3, 2, 224, 9),
        ("IQ3_S", 3, 2, 256, 9),
    ],
)
def test_experts(rig, type_name, count, used, inner, row_count):
    width = whole_blocks(type_name, 64)
    routed, routed_values = feed_forward(rig, type_name, width, inner, count)
    shared, shared_values = feed_forward(rig, "Q8_0", width, 32)
    x, inject = rig.halves(row_count, width), rig.norm(row_count * 2).reshape(-1, 2)
    residual = rig.normal(row_count, 2, width, deviation=0.1)
    # Each logit is one of a few coarse inputs, so that experts tie.
    x = (x * 2).round() / 2
    picks = np.eye(width)[rig.random.integers(0, min(count, width), count + 1)]
    router = [rig.matrix_of("F32", part) for part in np.split(picks, [count])]

    def record(plan, rows):
        target = rig.upload(residual[rows])
        operands = rig.activations(x[rows]), Residual.over(plan, target), rig.upload(inject[rows])
        experts_into(plan, Experts(router, routed, shared, used), *operands)
        return target

    y = definitions.experts(x, x @ picks.T, used, routed_values, shared_values)
    rig.check_rows(record, residual + inject[..., None] * y[:, None], 3 * rig.tolerance)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K"])
def test_tall_experts_have_the_usual_bits(rig, type_name):
    count, width = 3 * TALL_ROWS // 2 + 5, whole_blocks(type_name, 64)
    routed, routed_values = feed_forward(rig, type_name, width, width, 3)
    shared, shared_values = feed_forward(rig, "Q8_0", width, 32)
    (router, router_values), x = rig.matrix(type_name, 4, width), rig.halves(4 * count, width)
    # Only rows whose choice no rounding can change.
    ranked = np.sort(x @ router_values[:3].T)
    x = x[ranked[:, 1] - ranked[:, 0] > 0.1][:count]

    def record(plan, rows):
        target = rig.upload(np.zeros((count, 1, width)))
        experts = Experts([router], routed, shared, 2)
        experts_into(plan, experts, rig.activations(x[rows]), Residual.over(plan, target), None)
        return target

    expected = definitions.experts(x, x @ router_values.T, 2, routed_values, shared_values)
    check_tall(rig, record, expected, 3 * rig.tolerance)


@pytest.mark.parametrize(("streams", "width"), [(1, 64), (2, 1312), (4, 64), (5, 64), (8, 64)])
def test_a_layer_s_joins_have_the_bits_of_its_ops_run_apart(rig, streams, width):
    """In one plan, a GPU's joins norm for the next mixer, and the first leaves its write to the second."""
    count, wide = 9, streams * width
    weight, values = rig.matrix("Q8_0", width, 32)
    shapes = ("Q8_0", 32, wide), ("F32", streams, wide), ("Q8_0", wide, 32)
    (down, inject, up), mixer_values = zip(*(rig.matrix(*shape) for shape in shapes), strict=True)
    routed, routed_values = feed_forward(rig, "Q8_0", width, 32, 2)
    shared, shared_values = feed_forward(rig, "Q8_0", width, 32)
    (router, router_values), scales = rig.matrix("F32", 3, width), rig.norm(wide)
    mixer, experts = (
        Mixer(rig.upload(scales), [down, inject], up, 32, EPS),
        Experts([router], routed, shared, 2),
    )
    x, start, weights = rig.halves(count, 32), rig.normal(count, streams, width), rig.normal(count, streams)

    def run(apart):
        target, plans = rig.upload(start), [rig.plan(count, True)]

        def next_op():
            if apart:  # Each has scratch of its own, so that the last one's results stay.
                rig.workspace = Workspace(rig.backend)
                plans.append(rig.plan(count, True))
            return plans[-1], Residual.over(plans[-1], target) if apart else residual

        residual = Residual.over(plans[0], target)
        linear_into(plans[0], weight, rig.activations(x), residual, rig.upload(weights))
        plan, into = next_op()
        mixed, shares = mix(plan, mixer, into)
        plan, into = next_op()
        experts_into(plan, experts, mixed, into, shares)
        plan, into = next_op()
        y, _ = mix(plan, mixer, into)
        if plan.gpu_prefill and streams > 1:
            joins = [each for plan in plans for step in plan.steps for each in step.launches]
            deferred = [each.arguments.deferred for each in joins if each.module == "join"]
            assert deferred == ([0, 0, 0, 0] if apart else [1, 0])
        for plan in plans:
            plan.compile()(count)
        return [rig.backend.download(each) for each in (target, y)]

    middle = start + weights[..., None] * (x @ values.T)[:, None]
    mixed, shares = definitions.mixer(middle, scales, *mixer_values, EPS)
    added = definitions.experts(mixed, mixed @ router_values.T, 2, routed_values, shared_values)
    end = middle + shares[..., None] * added[:, None]
    expected = end, definitions.mixer(end, scales, *mixer_values, EPS)[0]
    for together, apart, each in zip(run(apart=False), run(apart=True), expected, strict=True):
        assert_close(together, each, 2 * rig.tolerance)
        assert together.tobytes() == apart.tobytes()


def test_rescored_logits_are_the_full_product_s(rig):
    weight, _ = rig.matrix("Q8_0", 70, 160)
    x, ids = rig.activations(rig.halves(2, 160)), [[69, 0, 17, 31], [5, 6, 68, 17]]

    def record(plan):
        found, few = (rig.backend.allocate((2, 4), dtype) for dtype in (np.int32, np.float32))
        rescore(
            plan,
            weight,
            x,
            rig.upload(69 - np.array(ids), np.int32),
            rig.upload(range(69, -1, -1), np.int32),
            found,
            few,
        )
        return found, few, linear(plan, [weight], x)

    found, few, full = rig.run(record, 2)
    assert found.tolist() == ids
    assert few.tolist() == np.take_along_axis(full, np.array(ids), 1).tolist()


@every_type
def test_a_low_bit_copy_rounds_each_weight_to_four_bits(rig, type_name):
    width = whole_blocks(type_name, 64)
    weight, values = rig.matrix(type_name, 21, width)
    identity = rig.activations(np.eye(width))
    rows = rig.random.permutation(21)[:19]
    target, tokens, values = (
        low_bit_matrix(rig.backend, 19, width),
        rig.backend.allocate((19,), np.int32),
        values[rows],
    )
    changes, count = rig.upload(list(enumerate(rows))[::-1], np.int32), rig.upload([19], np.int32)
    assert (
        rig.run(lambda plan: requantize_rows(plan, weight, target, tokens, changes, count) or tokens, 19)
        == rows
    ).all()
    copied = rig.run(lambda plan: linear(plan, [target], identity), width, prefill=True).T
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    rounded = gguf.dequantize(gguf.quantize(values.astype(np.float32), q4_0), q4_0)
    # A weight halfway between two levels may go either way.
    assert (np.abs(copied - values) <= np.abs(rounded - values) + 2**-9 * np.abs(values).max()).all()

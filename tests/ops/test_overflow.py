"""Activations beyond a half's range: the right number, or else a NaN that stays within its own rows."""

import numpy as np
import pytest

from hipfire_cli.backends.abi import DECODE_ROWS, GATED_HEADROOM
from hipfire_cli.ops.attention import Attention
from hipfire_cli.ops.deltanet import DeltaNet, DeltaNetState, deltanet
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.gemma import limit_logits
from hipfire_cli.ops.linear import linear, linear_into, swiglu
from hipfire_cli.ops.movement import as_halves
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.state import StateLayout
from tests.ops.rig import EPS, assert_close
from tests.ops.test_sequence_ops import Context

WIDTH = 32
PLACES = "dense", "as floats", "into streams", "routed", "shared"


def feed_forward(rig, place, x, down, inner=WIDTH):
    """A recorder of down * silu(x) * x, for each of the first `inner` columns."""
    eye, count = np.eye(inner, WIDTH), (1,) * (place in ("routed", "shared"))

    def weights(gain):
        return FeedForward(
            *(rig.matrix_of("F32", w.reshape(count + w.shape).copy()) for w in (eye, eye, eye.T * gain))
        )

    ffn, idle, router = weights(down), weights(0), rig.matrix_of("F32", np.zeros((2, WIDTH)))

    def record(plan, rows):
        inputs, streams = rig.activations(x[rows]), 1 + (place == "into streams")
        target = rig.upload(np.zeros((len(inputs), streams, WIDTH)))
        residual = Residual.over(plan, target)
        if count:  # The shared expert's gate is a half.
            parts = (ffn, idle) if place == "routed" else (idle, weights(2 * down))
            experts_into(plan, Experts([router], *parts, 1), inputs, residual, None)
            return target
        hidden = swiglu(plan, ffn.gate, ffn.up, inputs)
        if place == "as floats":
            return linear(plan, [ffn.down], hidden, scale=GATED_HEADROOM)
        inject = rig.upload(np.tile([1, 0], (len(inputs), 1))) if streams > 1 else None
        linear_into(plan, ffn.down, hidden, residual, inject, scale=GATED_HEADROOM)
        return target

    return record


def defined(place, x, down):
    y = down * x * x / (1 + np.exp(-x))
    return np.hstack([y, 0 * y]) if place == "into streams" else y


@pytest.mark.parametrize("place", PLACES)
def test_gated_products_from_a_thousandth_to_four_million_are_right(rig, place):
    x = np.repeat(np.geomspace(0.045, 2000, DECODE_ROWS).astype(np.float16)[:, None], WIDTH, 1).astype(float)
    rig.check_rows(feed_forward(rig, place, x, 1 / 8), defined(place, x, 1 / 8), 3 * 2**-9)


@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_larger_product_is_a_nan_in_its_own_row(rig, place, prefill):
    x = np.ones((3, WIDTH))
    x[1, 5] = 3000
    y = rig.run(lambda plan: feed_forward(rig, place, x, 1)(plan, slice(None)), 3, prefill)
    assert np.isnan(y[1]).all()
    assert_close(y[::2], defined(place, x, 1)[::2], 0.002)


def test_a_nan_left_in_scratch_does_not_reach_an_expert_s_padding(rig):
    x = np.ones((1, WIDTH))
    rig.run(lambda plan: as_halves(plan, rig.upload(np.full((1, 2 * WIDTH), np.nan))))
    y = rig.run(lambda plan: feed_forward(rig, "routed", x, 1, inner=20)(plan, slice(None)))
    assert_close(y, defined("routed", x, 1) * (np.arange(WIDTH) < 20), 0.002)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize(("part", "value"), [(1, 1e5), (2, -1e5), (2, np.nan)], ids=["key", "value", "nan"])
def test_a_key_or_value_that_overflows_spoils_only_the_rows_that_see_it(rig, part, value, eight_bit):
    size, count, bad = 64, 2 * DECODE_ROWS, 9
    projected, rows = rig.normal(count, 3 * size), slice(-DECODE_ROWS, None)
    context = Context(rig, Attention(1, 1, size, EPS), np.zeros((count, size // 2)), projected, eight_bit)
    sound = [rig.backend.download(context.run(rows, prefill)["y"]) for prefill in (True, False)]
    projected[rows][bad, part * size + 3] = value
    for prefill, expected in zip((True, False), sound, strict=True):
        y = rig.backend.download(context.run(rows, prefill)["y"])
        assert y[:bad].tobytes() == expected[:bad].tobytes()
        assert np.isnan(y[bad:]).any(1).all()


def test_an_8_bit_state_keeps_a_nan(rig):
    size, layout = 64, StateLayout()
    weights = rig.normal(3 * size, 1), -np.ones(1), np.zeros(1), rig.norm(size)
    layer = DeltaNet(*map(rig.upload, weights), 1, EPS)
    state, projected = DeltaNetState(layout, layer, eight_bit=True), rig.halves(4, 2 + 4 * size)
    memory = rig.backend.allocate((layout.state_bytes,), np.uint8)
    projected[0, 2 + 2 * size] = np.nan

    def run(rows, prefill):
        def record(plan):
            dtype = np.float16 if plan.gpu_prefill else np.float32
            return deltanet(plan, layer, state, rig.upload(projected[rows], dtype))

        count = rows.stop - rows.start
        return rig.run(record, count, prefill, [{"rows": count, "position": rows.start, "state": memory}])

    run(slice(0, 3), prefill=True)
    assert np.isnan(run(slice(3, 4), prefill=False)).any()


def test_a_cap_does_not_hide_an_infinite_logit(rig):
    logits = rig.upload([[np.inf, np.nan, 1e30, 0]])
    y = rig.run(lambda plan: limit_logits(plan, logits, 30, None) or logits)
    np.testing.assert_allclose(y, [[np.inf, np.nan, 30, 0]], atol=1e-4)

"""The ops and options that Gemma brought, against their definitions, on every back end."""

from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.backends.abi import GATED_HEADROOM, HEADROOM
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.gemma import add_normed, gate_layer_input, limit_logits
from hipfire_cli.ops.linear import linear, norm, rescore, swiglu
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.select import select_best
from tests.ops.definitions import best, geglu, gelu, rms, softmax
from tests.ops.rig import EPS


@pytest.mark.parametrize("two", [False, True])
def test_a_normed_addition_and_the_norms_after_it(rig, two):
    width = 1056
    residual, addition, other = (rig.normal(16, width, deviation=size) for size in (3, 0.002, 1e6))
    weights = [rig.norm(width) for _ in range(5)]
    added = rms(addition, EPS) * weights[1] + rms(other, EPS) * weights[2] if two else addition
    after = (residual + rms(added, EPS) * weights[0]) * 0.7

    def record(plan, rows, part):
        r, (outer, *inner, first, last) = rig.upload(residual[rows]), map(rig.upload, weights)
        second = (rig.upload(other[rows] / 16), inner) if two else None
        add_normed(
            plan, r, rig.upload(addition[rows] / 16), outer, EPS, divided_by=16, scale=0.7, second=second
        )
        results = r, norm(plan, r, first, EPS), norm(plan, r, last, EPS)
        assert len(plan.steps) == 1
        return results[part]

    rig.check_rows(lambda plan, rows: record(plan, rows, 0), after, 1e-5)
    rig.check_rows(lambda plan, rows: record(plan, rows, 2), rms(after, EPS) * weights[4], 1e-3)


def test_a_gated_product_beyond_a_half_s_range_has_headroom(rig):
    (gate, gate_values), (up, up_values) = (rig.matrix("Q8_0", 64, 64) for _ in range(2))
    x = rig.halves(16, 64) * np.geomspace(1, 256, 16)[:, None].round()
    expected = geglu(x, gate_values, up_values)
    assert np.abs(expected).max() > 65504
    rig.check_rows(
        lambda plan, rows: swiglu(plan, gate, up, rig.activations(x[rows]), gelu=True),
        expected / GATED_HEADROOM,
        2 * rig.tolerance,
    )


def test_experts_without_a_shared_one_with_scales_and_a_router_s_own_input(rig):
    matrices, values = zip(
        *(rig.matrix("Q8_0", 5, *shape) for shape in [(32, 64), (32, 64), (64, 32)]), strict=True
    )
    x, routing, scales = rig.halves(16, 64), rig.halves(16, 64), rig.norm(5)
    experts = Experts([rig.matrix_of("F32", np.eye(64)[:5])], FeedForward(*matrices), None, 2)
    experts, expected = (
        replace(experts, scales=rig.upload(scales), gelu=True, divided_by=HEADROOM),
        np.zeros((16, 64)),
    )
    for row, logits in enumerate(routing[:, :5]):
        for expert, share in zip(best(logits, 2), softmax(np.sort(logits)[:-3:-1]), strict=True):
            gate, up, down = (each[expert] for each in values)
            expected[row] += share * scales[expert] * (down @ geglu(x[row], gate, up)) / HEADROOM

    def record(plan, rows):
        y = rig.upload(np.full((len(x[rows]), 1, 64), np.nan))
        into = replace(Residual.over(plan, y), replaced=True)
        experts_into(plan, experts, rig.activations(x[rows]), into, None, rig.activations(routing[rows]))
        return y

    rig.check_rows(record, expected, 3 * rig.tolerance)


def test_a_layer_s_input_is_gated(rig):
    gates, inputs = rig.normal(16, 288), rig.normal(16, 3, 288)
    rig.check_rows(
        lambda plan, rows: gate_layer_input(
            plan, rig.upload(gates[rows] / HEADROOM), rig.upload(inputs[rows]), 2
        ),
        gelu(gates) * inputs[:, 2] / HEADROOM,
        1e-3,
    )


@pytest.mark.parametrize("cap", [0, 30])
def test_logits_are_capped_and_suppressed(rig, cap):
    logits, flags = rig.normal(2, 300) * np.geomspace(0.01, 1e4, 300), np.arange(300) % 7 == 0
    target = rig.upload(logits)
    got = rig.run(lambda plan: limit_logits(plan, target, cap, rig.upload(flags, np.uint8)) or target, 2)
    assert (got[:, flags] <= -1e9).all()
    assert got[:, ~flags] == pytest.approx(
        (30 * np.tanh(logits / 30) if cap else logits)[:, ~flags], 1e-6, 2e-5
    )


def test_the_best_of_some_runs_of_tokens(rig):
    weight, _ = rig.matrix("Q8_0", 48, 32)
    x, ordering = rig.activations(rig.halves(1, 32)), rig.random.permutation(48)

    def record(plan):
        tokens, ids = (plan.scratch(1, (count,), np.int32) for count in (8, 3))
        scores, clusters = plan.scratch(1, (8,)), rig.upload([[2, 11]], np.int32)
        rescore(plan, weight, x, clusters, rig.upload(ordering, np.int32), tokens, scores, 4)
        select_best(plan, scores, None, ids, plan.scratch(1, (3,)), labels=tokens)
        return ids, linear(plan, [weight], x)

    (ids,), (full,) = rig.run(record)
    scored = ordering.reshape(-1, 4)[[2, 11]].ravel()
    assert set(ids) == set(scored[best(full[scored], 3)])

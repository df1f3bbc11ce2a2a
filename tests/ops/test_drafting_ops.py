"""The drafters' own ops, against their definitions, on every back end."""

import numpy as np
import pytest

from hipfire_cli.backends.abi import HEADROOM
from hipfire_cli.ops.drafting import convolve_input, convolve_into, head_input, join_taps
from tests.ops import definitions
from tests.ops.rig import EPS, assert_close


def test_head_input_takes_each_span_s_own_hidden_states(rig):
    embedding, hidden = rig.normal(4, 96), rig.normal(2, 8, 3, 96) * np.array([[1], [5], [0.2]])
    norms = rig.norm(96), rig.norm(288)
    spans = [
        {"rows": 2, "source": rig.upload(hidden[0]), "source_row": 3, "source_mask": -1},
        {"rows": 2, "source": rig.upload(hidden[1]), "source_row": 15, "source_mask": 7},
    ]
    operands = rig.upload(embedding), 3, tuple(map(rig.upload, norms))
    expected = definitions.head_input(embedding, hidden[[0, 0, 1, 1], [3, 4, 7, 0]], *norms, EPS)
    assert_close(rig.run(lambda plan: head_input(plan, *operands, EPS), 4, spans=spans), expected, 0.001)


@pytest.mark.parametrize("normed", [False, True])
def test_head_input_starts_a_residual_from_fused_taps(rig, normed):
    embedding, hidden, norms = (
        rig.normal(3, 288),
        rig.normal(3, 1, 288, deviation=1e-3),
        (rig.norm(288), rig.norm(288)),
    )
    residual = rig.backend.allocate(hidden.shape, np.float32)
    operands = rig.upload(embedding), 1, tuple(map(rig.upload, norms)), EPS
    extra = {"hidden": rig.upload(hidden / HEADROOM), "residual": residual, "residual_normed": normed}
    y, started = rig.run(lambda plan: (head_input(plan, *operands, **extra), residual), 3)
    expected = definitions.head_input(embedding, hidden, *norms, EPS)
    assert_close(y, expected, 0.001)
    assert_close(started, expected[..., 288:] if normed else hidden, 1e-5)


@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("norm", [None, "each", "together"])
def test_joined_taps_keep_residuals_beyond_half_precision(rig, norm, prefill):
    taps, order = rig.normal(3, 8, 2, 1056) * np.array([1, 30, 0.1])[:, None, None, None], [2, 0, 1, 2]
    taps[1, :, :, 5] = 3e5
    weight = rig.norm(4 * 1056)
    spans = [{"rows": 3, "source": rig.upload(taps), "source_row": 6, "source_mask": 7, "source_rows": 8}]
    operands = order, (2, 1056), EPS, norm and rig.upload(weight)
    y = rig.run(lambda plan: join_taps(plan, *operands, together=norm == "together"), 3, prefill, spans)
    joined = taps[order][:, [6, 7, 0]].mean(2).swapaxes(0, 1)
    normed = definitions.rms(joined.reshape(3, 1, -1) if norm == "together" else joined, EPS)
    expected = normed.reshape(3, -1) * weight if norm else joined.reshape(3, -1) / HEADROOM
    np.testing.assert_allclose(y, expected, rtol=0.002, atol=1e-6)


@pytest.mark.parametrize(("taps", "group"), [(2, 16), (3, 96)])
def test_block_convolution(rig, taps, group):
    base, dynamic = rig.normal(2, taps, 288), rig.normal(5, 2, taps, 288 // group)
    x, addition, before = rig.halves(5, 288), rig.normal(5, 288), rig.normal(5, 288)
    weights, residual = (rig.upload(base), rig.upload(dynamic.reshape(5, -1))), rig.upload(before)

    def record(plan):
        convolve_into(plan, *weights, rig.upload(addition), residual)
        return convolve_input(plan, *weights, rig.activations(x)), residual

    y, after = rig.run(record, 5)
    assert_close(y, definitions.block_convolution(x, base[0], dynamic[:, 0]), 0.001)
    assert_close(after, before + definitions.block_convolution(addition, base[1], dynamic[:, 1]), 1e-5)

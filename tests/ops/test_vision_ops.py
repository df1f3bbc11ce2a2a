"""The ops of vision towers, against their definitions, on every back end."""

import math

import numpy as np
import pytest

from hipfire_cli.ops.encoder import EXACT_GELU, TANH_GELU, Biased, Norm, activate, layer_norm
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.vision import (
    Heads,
    PatchGrid,
    add_places,
    attend_patches,
    patches,
    place_pictures,
    sum_rows,
)
from tests.ops.definitions import gelu, rms, softmax
from tests.ops.rig import EPS, assert_close

HALF = 1e-3
GRID = PatchGrid(4, 6, 2)


def coordinates(grid):
    """Each row's y and x."""
    height, width, merge = grid
    squares = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    return squares.transpose(0, 1, 3, 2, 4).reshape(2, -1)


def run(rig, record, rows=1):
    """In scratch that other ops have left full of NaNs, as a GPU's is."""
    if rig.backend.is_gpu:
        rig.workspace.arena = rig.upload(np.full(1 << 20, 255), np.uint8)
    return rig.run(record, rows, prefill=True)


@pytest.mark.parametrize("grid", [GRID, PatchGrid(3, 6, 3)], ids=str)
def test_patches(rig, grid):
    pixels = rig.random.integers(0, 256, (grid.height, 4, grid.width, 4, 3))
    scale, shift = [0.1, 0.2, 0.3], [-1, 0, 1]
    y, x = coordinates(grid)
    expected = (pixels * scale + shift)[y, :, x].transpose(0, 3, 1, 2)
    source = rig.upload(pixels.reshape(4 * grid.height, -1, 3), np.uint8)
    assert_close(run(rig, lambda plan: patches(plan, source, grid, scale, shift)), expected, 1e-6)


@pytest.mark.parametrize(("by_axis", "side"), [(False, 3), (False, 9), (True, 7)])
def test_places(rig, by_axis, side):
    table, before = rig.normal(2 if by_axis else side, side, 272), rig.normal(GRID.patches, 272)
    (y, x), rows = coordinates(GRID), rig.upload(before)
    shares = (
        np.maximum(1 - abs(at[:, None] * (side - 1) / (length - 1) - np.arange(side)), 0)
        for at, length in ((y, GRID.height), (x, GRID.width))
    )
    places = table[0, x] + table[1, y] if by_axis else np.einsum("ri,rj,ijc->rc", *shares, table)
    got = run(rig, lambda plan: add_places(plan, rows, rig.upload(table), GRID, by_axis=by_axis) or rows)
    assert_close(got, before + places, 1e-6)


@pytest.mark.parametrize(("centred", "merge"), [(True, 1), (True, 4), (False, 1)])
def test_layer_norm(rig, centred, merge):
    x, addition, (pending, weight, bias) = rig.normal(8, 272, mean=30), rig.normal(8, 272), rig.normal(3, 272)
    total, rows, alone = x + addition + pending, rig.upload(x), rig.upload(x)
    norm = Norm(EPS, rig.upload(weight), rig.upload(bias), centred)

    def record(plan):
        y = layer_norm(plan, rows, norm, Biased(rig.upload(addition), rig.upload(pending)), merge=merge)
        return y, rows, layer_norm(plan, alone, Norm(EPS), in_place=True)

    y, added, bare = run(rig, record)
    expected = (rms(total - centred * total.mean(1, keepdims=True), EPS) * weight + bias).reshape(len(y), -1)
    assert_close(y, np.pad(expected, ((0, 0), (0, y.shape[1] - expected.shape[1]))), HALF)
    assert_close(added, total, 1e-6)
    assert_close(bare, rms(x, EPS), 1e-5)


@pytest.mark.parametrize(
    ("function", "definition"),
    [
        (0, np.positive),
        (TANH_GELU, gelu),
        (EXACT_GELU, np.vectorize(lambda x: x / 2 * math.erfc(-x / 2**0.5))),
    ],
    ids=["none", "tanh", "exact"],
)
def test_activate(rig, function, definition):
    x, factors, bias = rig.normal(3, 1040, deviation=2), rig.normal(3, 1040), rig.normal(1040)
    expected = definition(np.clip(x + bias, -4, 3)) * factors / 4

    def record(plan):
        given = {"limits": (-4, 3), "factors": rig.upload(factors), "scale": 0.25}
        y, floats = (
            activate(plan, Biased(rig.upload(x), rig.upload(bias)), function, in_place=in_place, **given)
            for in_place in (False, True)
        )
        return y, floats, activate(plan, Biased(y), limits=(-0.25, 0.5))

    y, floats, clamped = run(rig, record)
    assert_close(y, np.pad(expected, ((0, 0), (0, 16))), HALF)
    assert_close(floats, expected, 1e-5)
    assert (clamped == y.clip(-0.25, 0.5)).all()


@pytest.mark.parametrize("standard", [False, True])
def test_sum_rows(rig, standard):
    x, (offset, scale) = rig.normal(18, 272, deviation=1e5), rig.normal(2, 272)
    given = [rig.upload(offset), rig.upload(scale)] * standard
    sums = 3 * x.reshape(2, 9, -1).sum(1)
    got = run(rig, lambda plan: sum_rows(plan, rig.upload(x), 9, 3, given))
    assert_close(got, (sums - offset) * scale if standard else sums, 1e-6)


def _turned(x, grid, angles, by_halves):
    y, across = (angles[at][:, None] for at in coordinates(grid))
    a, b, c, d = np.split(x, 4, -1)
    first, second = (
        ((a + 1j * b) * across, (c + 1j * d) * y) if by_halves else ((a + 1j * c) * y, (b + 1j * d) * across)
    )
    parts = first.real, first.imag, second.real, second.imag
    return np.concatenate(parts if by_halves else parts[::2] + parts[1::2], -1)


@pytest.mark.parametrize(
    ("size", "grid", "form"),
    [
        (72, PatchGrid(10, 28, 2), "qwen"),
        (64, PatchGrid(12, 12, 4), "plain"),
        (24, PatchGrid(3, 3, 3), "gemma"),
    ],
    ids=["qwen", "plain", "gemma"],
)
def test_attention_among_patches(rig, size, grid, form):
    x, bias, norms = rig.normal(grid.patches, 3, 2, size), rig.normal(3, 2, size), rig.normal(2, size)
    angles, is_gemma = np.exp(1j * rig.normal(28, size // 4, deviation=2)), form == "gemma"
    q, k, v = (x + bias * (not is_gemma)).swapaxes(0, 1)
    if is_gemma:
        q, k, v = rms(q, EPS) * norms[0], rms(k, EPS) * norms[1], rms(v, EPS)
    if form != "plain":
        q, k = (_turned(each, grid, angles, is_gemma) for each in (q, k))
    scale = 0.1 if form == "qwen" else 1  # With the larger, later keys outgrow earlier ones by far.
    q, k = (each.astype(np.float16).astype(float) for each in (q * scale, k))
    expected = np.einsum("hqk,khd->qhd", softmax(np.einsum("qhd,khd->hqk", q, k)), v).reshape(len(q), -1)
    heads = Heads(2, size, scale, EPS, [*map(rig.upload, norms)] * is_gemma, is_gemma)
    projected = [Biased(rig.upload(x.reshape(len(x), -1)), rig.upload(bias))]
    if form != "qwen":
        parts = zip(x.swapaxes(0, 1), bias, strict=True)
        projected = [
            Biased(rig.upload(x.reshape(len(x), -1)), None if is_gemma else rig.upload(b)) for x, b in parts
        ]
    table = None if form == "plain" else rig.upload(np.stack([angles.real, angles.imag], -1))
    got = run(rig, lambda plan: attend_patches(plan, heads, projected, grid, table))
    assert_close(got, np.pad(expected, ((0, 0), (0, -2 * size % 32))), 2 * HALF)


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0"])
def test_a_product_in_floats(rig, type_name):
    inputs = 416 if type_name == "Q8_0" else 400
    (matrix, values), x = rig.matrix(type_name, 144, inputs), rig.halves(29, inputs)
    got = run(rig, lambda plan: linear(plan, [matrix], rig.activations(x), scale=2, in_floats=True))
    assert_close(got, 2 * x @ values.T, HALF if rig.backend.is_gpu else 1e-6)


def test_pictures_rows_take_their_tokens_places(rig):
    expected, (pinned, rows) = rig.normal(5, 3, 1056), rig.backend.allocate_shared((2, 1056), np.float32)
    embedded, rows[:] = rig.upload(expected), rig.normal(2, 1056)
    sources = rig.upload([0, pinned[1:].address, 0, pinned.address, pinned.address], np.int64)
    expected[1], expected[3] = rows[::-1]
    got = rig.run(lambda plan: place_pictures(plan, sources, embedded) or embedded, 5, True, [{"rows": 4}])
    assert (got == expected).all()

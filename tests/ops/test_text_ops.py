"""The ops of a pass that holds many texts, against their definitions, on every back end."""

import numpy as np
import pytest

from hipfire_cli.backends.abi import GROUP
from hipfire_cli.ops.attention import Angles, Attention
from hipfire_cli.ops.texts import FIRST, LAST, MEAN, TEXT_GROUP, add_text_places, attend_texts, pool_texts
from tests.ops.definitions import rms, rope, softmax
from tests.ops.rig import EPS, assert_close
from tests.ops.test_vision_ops import run

LENGTHS = [3, 70, 1, 32, 17]
SECOND = 2


def table(rig, lengths):
    starts = np.cumsum([0, *lengths])
    groups = [
        (start, length, position, SECOND)
        for start, length in zip(starts, lengths, strict=False)
        for position in range(0, length, GROUP)
    ]
    return rig.backend.upload(np.array([*groups, (0, 0, 0, 0)], TEXT_GROUP))


def texts(rows, lengths=LENGTHS):
    return np.split(rows, np.cumsum(lengths)[:-1])


def test_text_places(rig):
    before, positions, sides = rig.normal(sum(LENGTHS), 96), rig.normal(max(LENGTHS), 96), rig.normal(2, 96)
    at, x = np.concatenate([np.arange(length) for length in LENGTHS]), rig.upload(before)
    operands = table(rig, LENGTHS), x, rig.upload(positions), rig.upload(sides)
    got = run(rig, lambda plan: add_text_places(plan, *operands) or x, len(before))
    assert_close(got, before + positions[at] + sides[(at >= SECOND) * 1], 1e-6)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [(MEAN, np.s_[:]), (FIRST, np.s_[:1]), (LAST, np.s_[-1:])],
    ids=["mean", "first", "last"],
)
def test_pool_texts(rig, kind, rows):
    x = rig.halves(sum(LENGTHS), 288)
    got = run(rig, lambda plan: pool_texts(plan, table(rig, LENGTHS), rig.activations(x), kind), len(x))
    assert_close(got[[0, 1, 4, 5, 6]], [text[rows].mean(0) for text in texts(x)], 1e-5)


@pytest.mark.parametrize(
    ("size", "kv_heads", "decoder", "adjacent"),
    [(32, 2, False, False), (64, 1, True, True), (128, 1, True, False)],
)
def test_attend_texts(rig, size, kv_heads, decoder, adjacent):
    heads, width = 2, (2 + 2 * kv_heads) * size
    projected, bias, norms = (
        rig.normal(sum(LENGTHS), width),
        rig.normal(width),
        [rig.norm(size) for _ in "qk"],
    )
    angles = rig.normal(max(LENGTHS), size // 2, deviation=2)

    def definition(text):
        q, k, v = np.split((text + bias).reshape(len(text), -1, size), [heads, heads + kv_heads], 1)
        if decoder:
            q, k = (
                rope(rms(x, EPS) * w, angles[: len(x)], adjacent) for x, w in zip((q, k), norms, strict=True)
            )
        k, v = (x.repeat(heads // kv_heads, 1) for x in (k, v))
        seen = np.tri(len(text)) if decoder else 1
        scores = np.where(seen, np.einsum("qhi,khi->hqk", q, k) * size**-0.5, -np.inf)
        return np.einsum("hqk,khi->qhi", softmax(scores), v)

    given = dict(zip(("query_norm", "key_norm"), map(rig.upload, norms), strict=True)) if decoder else {}
    layer = Attention(heads, kv_heads, size, EPS, adjacent, bias=rig.upload(bias), **given)
    turns = Angles(rig.upload(np.stack([np.cos(angles), np.sin(angles)], -1)[:, None]), (0,))

    def attend(rows, lengths):
        operands = table(rig, lengths), layer, rig.upload(rows), turns if decoder else None
        return run(rig, lambda plan: attend_texts(plan, *operands, causal=decoder), len(rows))

    together = attend(projected, LENGTHS)
    assert_close(together, np.concatenate(list(map(definition, texts(projected)))), 3e-3)
    assert attend(texts(projected)[1], LENGTHS[1:2]).tobytes() == texts(together)[1].tobytes()

"""Where the weights lie, and in which types, changes no more than it must."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.tensor import TYPES
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.blocks import dequantize
from tests.support.gguf_edit import Packed, pack, rewrite
from tests.support.passes import load, score

TABLE, FP8 = "per_layer_token_embd", TYPES[43]
IDS = range(5, 45)


@pytest.mark.parametrize("rows", [None, 4])
def test_experts_in_host_memory_give_the_same_bits(backend, monkeypatch, rows):
    monkeypatch.setattr(backend, "discrete", True)
    notes = []
    whole, split = (load(backend, TINY, TINY_SIDECAR, expert_layers=n, note=notes.append) for n in (None, 1))
    assert (whole.plan.placement, split.plan.placement) == ("device", "device-1-layers")
    assert notes == ["The experts of 3 of 4 layers (3 MB) stay in host memory, which is slow."]
    for expected, got in zip(score(whole, IDS, rows), score(split, IDS, rows), strict=True):
        assert got.tobytes() == expected.tobytes()
    assert score(split, IDS[:3])[0].tobytes() == score(whole, IDS[:3])[0].tobytes()


@pytest.fixture(scope="module")
def resident(backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "discrete", True)
        model = load(backend, TINY, TINY_SIDECAR)
    assert model.plan.placement == "device"
    return cache(lambda rows: score(model, range(200), rows))


@pytest.mark.parametrize("nbytes", [1, 70_000, 300_000, 2_000_000, 1 << 30])
def test_an_expert_cache_of_any_size_gives_the_same_bits(backend, monkeypatch, resident, nbytes):
    monkeypatch.setattr(backend, "discrete", True)
    cached = load(backend, TINY, TINY_SIDECAR, expert_cache=nbytes)
    assert cached.plan.device_layers == 0 and cached.plan.expert_cache == min(
        nbytes, cached.plan.host_experts
    )
    for rows in None, 1, 16, None, 3:
        for expected, got in zip(resident(rows), score(cached, range(200), rows), strict=True):
            assert got.tobytes() == expected.tobytes()


def test_shared_memory_holds_the_experts_once_whatever_is_asked(cpu):
    notes = []
    assert load(cpu, TINY, expert_cache=1, note=notes.append).plan.placement == "device"
    assert "has no effect" in notes[0]


def test_an_fp8_table_is_read_with_its_scale(backend, tmp_path):
    scale = np.float32(2**-7)
    values = gguf_edit.read(TINY)[1][f"{TABLE}.weight"].floats()
    data = (values / scale).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    forms = {
        "fp8": {
            f"{TABLE}.weight": Packed(FP8, values.shape, data),
            f"{TABLE}.scale": pack(np.array([scale])),
        },
        "f32": {f"{TABLE}.weight": pack(dequantize(data, FP8) * scale)},
    }
    fp8, f32 = (
        score(load(backend, rewrite(TINY, tmp_path / name, {}, tensors)), IDS)[0]
        for name, tensors in forms.items()
    )
    assert fp8.tobytes() == f32.tobytes() and np.isfinite(fp8).all()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (
            {"blk.3.attn_k.weight": Packed(FP8, (512, 256), np.zeros((512, 256), np.uint8))},
            "attn_k.weight has the type F8_E4M3",
        ),
        ({"blk.3.attn_k.scale": pack(np.ones(1))}, "attn_k.weight has a separate scale"),
        ({f"{TABLE}.scale": pack(np.ones(5))}, r"scale has the shape \[5\]"),
    ],
)
def test_a_scale_or_fp8_anywhere_else_is_refused(cpu, tmp_path, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        load(cpu, rewrite(TINY, tmp_path / "model.gguf", {}, tensors))

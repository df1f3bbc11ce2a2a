import numpy as np
import pytest

from hipfire_cli.weights.gguf_file import open_gguf
from tests.support import gguf_edit
from tests.support.accuracy import TINY, logit_error
from tests.support.random_models import sidecar_path, write_flash_next, write_llama
from tests.support.reference import head_logits, trunk_logits

IDS = np.random.default_rng(0).integers(0, 512, 48)
SMALL = {"hidden": 64, "layers": 2, "attention_interval": 2, "delta_head_size": 64, "indexer_budget": 16}


def test_a_flash_next_has_the_tensors_and_keys_that_the_converter_writes(tmp_path):
    ours, theirs = open_gguf(write_flash_next(tmp_path / "model.gguf")), open_gguf(TINY)
    assert {n: t.type for n, t in ours.tensors.items()} == {n: t.type for n, t in theirs.tensors.items()}
    assert set(ours.metadata.scoped("qwen4exp").keys()) == set(theirs.metadata.scoped("qwen4exp").keys())


@pytest.mark.parametrize(
    "layout", [{"merged": False}, {"merged_experts": True}, {"head": "inside"}, {"head": "shared"}], ids=str
)
def test_layouts_hold_the_same_model(tmp_path, layout):
    usual = write_flash_next(tmp_path / "usual.gguf", weight_type="F32", **SMALL)
    other = write_flash_next(tmp_path / "other.gguf", weight_type="F32", **SMALL, **layout)
    sidecar = None if layout.get("head") == "inside" else sidecar_path(other)
    assert np.array_equal(trunk_logits(other, IDS), trunk_logits(usual, IDS))
    assert np.array_equal(head_logits(other, sidecar, IDS), head_logits(usual, sidecar_path(usual), IDS))


@pytest.mark.parametrize("write", [write_llama, write_flash_next])
@pytest.mark.parametrize("weight_type", ["F16", "BF16", "Q8_0"])
def test_rounding_the_weights_moves_the_logits_a_little(tmp_path, write, weight_type):
    exact = trunk_logits(write(tmp_path / "exact.gguf", weight_type="F32"), IDS)
    rounded = trunk_logits(write(tmp_path / "rounded.gguf", weight_type=weight_type), IDS)
    assert 0.7 < exact.std() < 3
    assert 0 < logit_error(rounded, exact) < 0.05


def test_every_tensor_matters(tmp_path):
    path = write_flash_next(tmp_path / "model.gguf", head="inside", **SMALL)
    expected = head_logits(path, None, IDS)
    for name in open_gguf(path).tensors.keys() - {
        f"output_hc_{part}.weight" for part in ("norm", "down", "up")
    }:
        changed = gguf_edit.rewrite(
            path, tmp_path / "changed.gguf", tensors={name: lambda old: old[..., ::-1]}
        )
        assert logit_error(head_logits(changed, None, IDS), expected) > 1e-4, name


def test_odd_widths_fall_back_to_f16(tmp_path):
    tensors = open_gguf(write_flash_next(tmp_path / "model.gguf", rank=20, expert_width=40)).tensors
    types = [
        tensors[f"blk.0.{name}.weight"].type.name for name in ("hc_ffn_up", "ffn_down_exps", "ffn_up_exps")
    ]
    assert types == ["F16", "F16", "Q8_0"]

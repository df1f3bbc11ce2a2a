"""Random models of other sizes, types and layouts against the NumPy forward pass."""

import numpy as np
import pytest

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.tensor import BF16, F16, F32
from tests.support import gguf_edit, reference
from tests.support.accuracy import LIMITS, logit_errors
from tests.support.passes import load, score
from tests.support.random_models import sidecar_path, write_flash_next, write_llama

FLASH_NEXTS = {
    "wider": {
        "hidden": 352, "layers": 5, "attention_interval": 2, "heads": 9, "kv_heads": 3, "head_size": 128,
        "delta_key_heads": 3, "delta_value_heads": 9, "experts": 37, "experts_used": 7, "rank": 96,
        "indexer_heads": 3, "ple_layers": (0, 3), "vocabulary": 3001,
    },
    "odd widths": {"rank": 24, "expert_width": 40, "shared_width": 72, "ple_row_width": 20, "streams": 3},
    "small heads": {
        "delta_head_size": 64, "indexer_head_size": 64, "compress_ratio": 2, "conv_kernel": 3, "ple_ngram": 4,
        "streams": 2, "tied": True, "head": "inside",
    },
    "separate tensors": {"merged": False, "head": "shared", "head_size": 256},
    "merged experts": {"merged_experts": True, "weight_type": BF16},
    "no n-grams": {"ple_layers": (), "weight_type": F32},
}  # fmt: skip
LLAMAS = {
    "grouped": {"heads": 6, "kv_heads": 2, "hidden": 192, "tied": True},
    "wide heads": {"head_size": 128, "rope_dimensions": 64, "feed_forward": 200, "weight_type": F16},
}
IDS = np.random.default_rng(3).integers(0, 512, 61)


def assert_agrees(logits, expected):
    # Random weights leave many near-ties between experts and blocks, and a flipped one moves a single row.
    assert np.median(logit_errors(logits, expected)) <= LIMITS["trunk"][1]


@pytest.mark.parametrize("name", FLASH_NEXTS)
def test_flash_next(backend, tmp_path, name):
    path = write_flash_next(tmp_path / "model.gguf", **FLASH_NEXTS[name])
    sidecar = sidecar_path(path) if sidecar_path(path).exists() else None
    expected = reference.trunk_logits(path, IDS), reference.head_logits(path, sidecar, IDS)
    model = load(backend, path, sidecar)
    prefill, one, many = (score(model, IDS, rows) for rows in (None, 1, 13))
    for part in range(2):
        assert_agrees(prefill[part], expected[part])
        assert_agrees(one[part], expected[part])
        assert many[part].tobytes() == one[part].tobytes()


@pytest.mark.parametrize("name", LLAMAS)
def test_llama(backend, tmp_path, name):
    path = write_llama(tmp_path / "model.gguf", **LLAMAS[name])
    model = load(backend, path)
    prefill, one, many = (score(model, IDS, rows)[0] for rows in (None, 1, 13))
    assert_agrees(prefill, reference.trunk_logits(path, IDS))
    assert_agrees(one, reference.trunk_logits(path, IDS))
    assert many.tobytes() == one.tobytes()
    assert model.sequence.rewind(20) == 20
    assert model.logits(IDS[20:23].tolist()).tobytes() == one[20:23].tobytes()


def test_ministral_runs_as_far_as_its_attention_is_plain(cpu, tmp_path):
    plain = write_llama(tmp_path / "plain.gguf", "mistral3")
    keys = {"mistral3.attention.temperature_scale": 0.1, "mistral3.rope.scaling.original_context_length": 48}
    path = gguf_edit.rewrite(plain, tmp_path / "ministral.gguf", keys)
    model, ids = load(cpu, path, context=None), list(range(48))
    assert model.runner.context == 48
    assert score(model, ids)[0].tobytes() == score(load(cpu, plain, context=48), ids)[0].tobytes()
    with pytest.raises(UsageError, match="past 48 tokens"):
        load(cpu, path, context=49)


def test_a_plan_rests_on_the_header_and_loading_checks_the_values(cpu, tmp_path):
    path = write_llama(tmp_path / "model.gguf", head_size=64)
    blueprint = Blueprint(
        cpu, open_gguf(gguf_edit.rewrite(path, path, {}, {"rope_freqs.weight": np.zeros(32)}))
    )
    assert not blueprint.refusal
    with pytest.raises(ModelError, match="rope_freqs"):
        blueprint.load()

"""A file that cannot run is refused by name, before anything reaches the device."""

import numpy as np
import pytest

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.errors import DeviceError, ModelError, UsageError
from hipfire_cli.weights.tensor import TYPES
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.gguf_edit import Packed, rewrite
from tests.support.passes import load, score
from tests.support.random_models import sidecar_path, write_flash_next, write_llama


class Watched(CpuBackend):
    def __init__(self, free=1e12):
        super().__init__(threads=1)
        self.free, self.uploads = free, 0

    def free_bytes(self):
        return self.free

    def upload_matrix(self, matrix):
        self.uploads += 1
        return super().upload_matrix(matrix)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"qwen4exp.attention.key_length": 80}, {}, "key_length = 80.*64, 128, 256 or 512"),
        ({"qwen4exp.attention.head_count_kv": 3}, {}, "head_count_kv = 3.*a divisor of 4"),
        ({"qwen4exp.expert_used_count": 13}, {}, "expert_used_count = 13.*from 1 to 12"),
        ({"qwen4exp.expert_count": 11}, {}, r"ffn_gate_inp.weight has the shape \[12, 256\]"),
        ({"qwen4exp.block_count": 5}, {}, "recurrent_layers"),
        ({"qwen4exp.attention.compress_ratios": [0, 0, 0, 0]}, {}, "compress_ratios"),
        ({"qwen4exp.ple.head_offsets": [0, 0, 0, 0, 0, 0, 0, 16000]}, {}, "inside the table's 16256 rows"),
        ({"qwen4exp.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"qwen4exp.rope.freq_base": np.float64(5e-324)}, {}, "frequency that is out of range"),
        ({}, {"blk.3.attn_v.weight": None}, "blk.3.attn_v.weight is missing"),
        (
            {},
            {"blk.3.attn_k.weight": Packed(TYPES[34], (512, 256), np.zeros((512, 54), np.uint8))},
            "blk.3.attn_k.weight has the type TQ1_0",
        ),
    ],
)
def test_refusals(tmp_path, metadata, tensors, cause):
    backend = Watched()
    with pytest.raises(ModelError, match=cause):
        load(backend, rewrite(TINY, tmp_path / "model.gguf", metadata, tensors))
    assert backend.uploads == 0


def test_a_llama_with_biases_is_refused_rather_than_run_without_them(cpu, tmp_path):
    path = write_llama(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"blk\.0\.attn_output\.bias"):
        load(cpu, rewrite(path, tmp_path / "biased.gguf", {}, {"blk.0.attn_output.bias": np.ones(128)}))


def test_another_model_s_sidecar_is_refused(cpu, tmp_path):
    with pytest.raises(ModelError, match="MTP head of another model"):
        load(cpu, TINY, sidecar_path(write_flash_next(tmp_path / "other.gguf")))


def test_norms_may_be_flat_or_by_stream(cpu, tmp_path):
    reshaped = {
        "blk.4.nextn.hnorm.weight": lambda norm: norm.reshape(4, -1),
        "blk.4.hc_ffn_norm.weight": lambda norm: norm.reshape(4, -1),
        "blk.4.ffn_gate_inp_shexp.weight": np.ravel,
    }
    sidecars = TINY_SIDECAR, rewrite(TINY_SIDECAR, tmp_path / "mtp.gguf", {}, reshaped)
    flat, by_stream = (score(load(cpu, TINY, sidecar), range(20))[1] for sidecar in sidecars)
    assert flat.tobytes() == by_stream.tobytes()


def test_the_default_context_shrinks_to_fit_but_a_given_one_does_not():
    notes = []
    model = load(Watched(free=2e8), TINY, context=None, note=notes.append)
    assert 256 < model.plan.context < 262144
    assert notes == [f"The context is reduced from 262144 to {model.plan.context} tokens to fit in memory."]
    assert load(Watched(free=2e8), TINY, context=model.plan.context).plan.context == model.plan.context
    with pytest.raises(
        DeviceError, match=f"262144 tokens.*192 MB available. -c {model.plan.context} would fit"
    ):
        load(Watched(free=2e8), TINY, context=262144)
    with pytest.raises(UsageError, match="context"):
        load(Watched(), TINY, context=1 << 40)


def test_a_model_larger_than_memory_is_refused_with_the_numbers():
    backend = Watched(free=5e6)
    with pytest.raises(DeviceError, match=r"needs \d.* of weights.* available"):
        load(backend, TINY, context=None)
    assert backend.uploads == 0


def test_progress_ends_at_its_total(cpu):
    reports = []
    load(cpu, TINY, TINY_SIDECAR, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1] > 0

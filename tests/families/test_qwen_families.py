"""Random qwen3, qwen35 and qwen35moe models against the NumPy forward pass."""

import numpy as np
import pytest

from hipfire_cli.errors import ModelError
from tests.support import reference
from tests.support.accuracy import logit_errors
from tests.support.engines import LONG, answer, shared_engines
from tests.support.gguf_edit import read, rewrite
from tests.support.passes import load, score
from tests.support.random_models import sidecar_path, write_llama, write_qwen35

# F16 weights spare the CPU's int8 activations, whose noise would hide a small mistake.
LIMIT = 0.005
SMALL = {"hidden": 64, "layers": 2, "attention_interval": 2, "weight_type": "F16"}
# The published models' numbers of heads and experts, around a narrow residual.
PUBLISHED = SMALL | {"head_size": 256, "delta_key_heads": 16, "rope_base": 1e7}
EXPERTS = {"experts": 256, "experts_used": 8, "expert_width": 16, "shared_width": 16}
HYBRIDS = {
    "deep": {"layers": 5, "attention_interval": 3, "weight_type": "F16", "head": "shared", "merged": False},
    "0.8B": PUBLISHED | {"heads": 8, "delta_value_heads": 16, "tied": True, "head": "inside"},
    "27B": PUBLISHED | {"heads": 24, "kv_heads": 4, "delta_value_heads": 48},
    "122B": PUBLISHED | EXPERTS | {"heads": 32, "delta_value_heads": 64, "head": "inside"},
    "merged experts": SMALL | {"experts": 8, "merged_experts": True},
}
IDS = np.random.default_rng(3).integers(0, 512, 27).tolist()


def assert_agrees(logits, expected):
    # The median, since a near-tie between experts that falls the other way moves a single row.
    assert np.median(logit_errors(logits, expected)) <= LIMIT


def assert_passes_agree(model, *expected):
    prefill, one, five = (score(model, IDS, rows) for rows in (None, 1, 5))
    for part, logits in enumerate(expected):
        assert_agrees(prefill[part], logits)
        assert_agrees(one[part], logits)
        assert five[part].tobytes() == one[part].tobytes()


@pytest.mark.parametrize("sizes", [{"heads": 16, "tied": True}, {"heads": 40}], ids=["0.6B", "14B"])
def test_qwen3(backend, tmp_path, sizes):
    sizes = sizes | {"hidden": 64, "kv_heads": 8, "head_size": 128, "weight_type": "F16"}
    path = write_llama(tmp_path / "model.gguf", "qwen3", **sizes)
    assert_passes_agree(load(backend, path), reference.trunk_logits(path, IDS))


@pytest.mark.parametrize("name", HYBRIDS)
def test_qwen35_and_its_head(backend, tmp_path, name):
    path = write_qwen35(tmp_path / "model.gguf", **HYBRIDS[name])
    sidecar = sidecar_path(path) if sidecar_path(path).exists() else None
    expected = reference.trunk_logits(path, IDS), reference.head_logits(path, sidecar, IDS)
    assert_passes_agree(load(backend, path, sidecar), *expected)


def test_each_draft_step_takes_the_normed_state_of_the_one_before(backend, tmp_path):
    path = write_qwen35(tmp_path / "model.gguf", **SMALL, head="inside")
    model = load(backend, path)
    model.prefill(IDS[:20])  # makes no logits, but the head still needs the final norm
    model.mtp.observe(model.follow_with(IDS[20]))
    model.logits(IDS[20:25])
    model.commit(2)
    drafts = model.head_candidates(IDS[22], IDS[23:])
    for got, expected in zip(drafts, reference.head_logits(path, None, IDS, drafted=4)[-5:], strict=True):
        assert got.ids[0] == expected.argmax()
        np.testing.assert_allclose(got.logits, expected[got.ids], atol=0.02)


@pytest.mark.parametrize("experts", [0, 8])
def test_greedy_mtp_gives_ars_ids(device, tmp_path, experts):
    path = write_qwen35(tmp_path / "model.gguf", **SMALL | {"weight_type": "Q8_0"}, experts=experts)
    # Where the last token outweighs the rest in both, the head is right often enough to test acceptance.
    rewrite(path, path, tensors={"token_embd.weight": lambda rows: 8 * rows})
    alike = {
        "blk.2.nextn.eh_proj.weight": lambda random: random + 4 * np.eye(*random.shape),
        "blk.2.nextn.shared_head_norm.weight": read(path)[1]["output_norm.weight"],
    }
    rewrite(sidecar_path(path), sidecar_path(path), tensors=alike)
    with shared_engines(tmp_path) as open_engine:
        engine = open_engine(path, device)
        expected = answer(engine, LONG, max_tokens=60, spec="off").token_ids
        for depth in (1, 3, 7):
            result = answer(engine, LONG, max_tokens=60, mtp_k=depth, fixed_depth=True)
            assert (result.speculation.mode, result.token_ids) == ("mtp", expected)
            assert 0 < result.speculation.accepted < result.speculation.drafted


def test_ollama_s_copy_gives_the_same_logits(cpu, tmp_path):
    path = write_qwen35(tmp_path / "model.gguf", **SMALL, head=None)
    keys = {"qwen35.attention.head_count_kv": [0, 2], "qwen35.rope.dimension_sections": [3, 3, 2]}
    tensors = {"blk.0.ssm_dt.bias": None, "blk.0.ssm_dt": read(path)[1]["blk.0.ssm_dt.bias"]}
    tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), np.ones(4))
    copy = rewrite(path, tmp_path / "blob", keys, tensors)
    assert score(load(cpu, copy), IDS)[0].tobytes() == score(load(cpu, path), IDS)[0].tobytes()


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"qwen35.rope.scaling.type": "longrope"}, {}, "rope.scaling.type = 'longrope'"),
        ({"qwen35.attention.head_count_kv": [1, 2]}, {}, "one divisor of 4 in all layers"),
        ({"qwen35.ssm.v_head_reordered": False}, {}, "v_head_reordered"),
        ({"qwen35.attention.causal": False}, {}, "attention.causal"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard"),
        ({}, {"blk.0.ffn_up.bias": np.ones(224)}, r"variant of qwen35 .* blk\.0\.ffn_up\.bias$"),
        ({"qwen35.nextn_predict_layers": None}, {}, "block 2 is an MTP head"),
        ({}, {"cls.output.weight": np.ones((2, 64))}, r"cls\.output\.weight$"),
        ({}, {"blk.2.attn_output.bias": np.ones(64)}, r"blk\.2\.attn_output\.bias\. --spec off"),
        ({}, {"blk.2.nextn.shared_head_norm.weight": None}, "shared_head_norm.weight is missing. --spec off"),
    ],
)
def test_variants_are_refused_by_name(cpu, tmp_path, metadata, tensors, cause):
    path = write_qwen35(tmp_path / "model.gguf", **SMALL, head="inside")
    with pytest.raises(ModelError, match=cause):
        load(cpu, rewrite(path, path, metadata, tensors))
    if "--spec off" in cause:
        assert load(cpu, path, use_head=False).mtp is None

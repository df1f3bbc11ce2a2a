"""The built-in model, rewritten in each layout in which Flash-Next is published."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import Reporter
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.sidecar import find_sidecar
from hipfire_cli.weights.tensor import F16, TYPES
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import LONG, answer, shared_engines
from tests.support.gguf_edit import Packed, pack, read, rewrite, write, write_shards
from tests.support.passes import load
from tests.support.random_tensors import MERGES

NEXTN = "blk.4.nextn"
FIRST_ROWS = {"attn_qkv_gate": 1280, "ssm_beta_alpha": 6, "hc_attn_down_inject": 32, "hc_ffn_down_inject": 32}


def renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


def without(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def with_data(tensor, data):
    width = data.shape[-1] // tensor.type.block_bytes * tensor.type.block_weights
    return replace(tensor, shape=(*data.shape[:-1], width), data=data)


def separate(tensors):
    apart = {}
    for name, tensor in tensors.items():
        if (merged := name.split(".")[-2]) not in MERGES:
            apart[name] = tensor
            continue
        for part, data in zip(MERGES[merged], np.split(tensor.data, [FIRST_ROWS[merged]]), strict=True):
            apart[name.replace(merged, part)] = with_data(tensor, data)
    return apart


def separate_in_mixed_types(tensors):
    tensors = separate(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("inject.weight", "alpha.weight", "beta.weight")):
            tensors[name] = pack(tensor.floats())
    return tensors


def all_merged(tensors):
    merges = {
        "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
        "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    }
    for block in range(5):
        for merged, parts in merges.items():
            if f"blk.{block}.{parts[0]}.weight" in tensors:
                pieces = [tensors.pop(f"blk.{block}.{part}.weight") for part in parts]
                data = np.concatenate([piece.data for piece in pieces], -2)
                tensors[f"blk.{block}.{merged}.weight"] = with_data(pieces[0], data)
    return tensors


def norms_by_stream(tensors):
    wide = {name: t for name, t in tensors.items() if "norm" in name and t.shape == (1024,)}
    assert wide
    return tensors | {name: pack(tensor.floats().reshape(4, -1)) for name, tensor in wide.items()}


def halves_apart(head):
    whole = head.pop(f"{NEXTN}.eh_proj.weight")
    for half, data in zip(("embd", "hidden"), np.split(whole.data, 2, -1), strict=True):
        head[f"{NEXTN}.fc_{half}.weight"] = with_data(whole, data)
    return renamed(head, "nextn.hc_head", "nextn.hc")


def mixer_at_the_top(head):
    return renamed(without(head, "output_hc"), f"{NEXTN}.hc_head", "output_hc")


def short_output(head):
    output, kept = head["output.weight"], np.arange(0, 2048, 4)
    d2t = Packed(TYPES[27], kept.shape, kept.astype(np.int64).view(np.uint8))
    return halves_apart(head) | {"output.weight": with_data(output, output.data[kept]), "d2t": d2t}


OF_BOTH = [separate, separate_in_mixed_types, all_merged, norms_by_stream]
OF_THE_HEAD = {
    "halves apart": halves_apart,
    "mixer at the top": mixer_at_the_top,
    "shared head norm": lambda head: renamed(
        mixer_at_the_top(head), "output_hc_norm", f"{NEXTN}.shared_head_norm"
    ),
    "beside the trunk's mixer": lambda head: head | without(read(TINY)[1], "blk", "per_layer"),
}
SHARED = {"qwen4exp.nextn_shared_target_tensors": True, "qwen4exp.attention.compress_ratios": [0, 0, 0, 4, 0]}


def changed(source, target, change, metadata=None):
    keys, tensors = read(source)
    return write(target, keys | (metadata or {}), change(tensors))


@pytest.fixture
def trunk(tmp_path):
    return shutil.copy(TINY, tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def assert_same_run(device, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")

    def run(path):
        with shared_engines(home) as open_engine:
            result = answer(open_engine(path, device), LONG, max_tokens=48, mtp_k=3, fixed_depth=True)
        return result.token_ids, result.speculation

    expected = run(TINY)
    assert expected[1].mode == "mtp" and 0 < expected[1].accepted < expected[1].drafted

    def check(path, same_drafts=True):
        ids, speculation = run(path)
        assert ids == expected[0] and speculation.accepted and (speculation == expected[1]) == same_drafts

    return check


@pytest.mark.parametrize("change", OF_BOTH)
def test_tensor_layouts(assert_same_run, tmp_path, change):
    changed(TINY_SIDECAR, tmp_path / "mtp-model.gguf", change)
    assert_same_run(changed(TINY, tmp_path / "model.gguf", change))


@pytest.mark.parametrize("form", OF_THE_HEAD)
def test_sidecars_from_forks(assert_same_run, trunk, tmp_path, form):
    changed(TINY_SIDECAR, tmp_path / "mtp-model.gguf", OF_THE_HEAD[form])
    assert_same_run(trunk)


def test_a_sidecar_s_own_list_of_tokens_changes_only_the_drafts(assert_same_run, trunk, tmp_path):
    changed(TINY_SIDECAR, tmp_path / "mtp-model.gguf", short_output)
    assert_same_run(trunk, same_drafts=False)


def test_a_shared_sidecar(assert_same_run, trunk, tmp_path):
    sidecar = tmp_path / "MTP" / "mtp-model-shared-Q8_0.gguf"
    changed(TINY_SIDECAR, sidecar, lambda head: without(head, "token_embd", "output"), SHARED)
    assert_same_run(trunk)


def test_shards(assert_same_run, tmp_path):
    write_shards(TINY_SIDECAR, tmp_path, 2, "mtp-model")
    assert_same_run(write_shards(TINY, tmp_path / "Q8_0", 4)[1])


def inside(folder, change=dict):
    keys, head = read(TINY_SIDECAR)
    return changed(TINY, folder / "model.gguf", lambda trunk: change(head) | trunk, keys)


@pytest.mark.parametrize("change", [dict, halves_apart])
def test_the_head_inside(assert_same_run, tmp_path, change):
    assert_same_run(inside(tmp_path, change))


def test_the_trunk_s_mixer_is_not_taken_for_the_head_s(cpu, tmp_path):
    with pytest.raises(ModelError, match=r"nextn\.hc_head_down\.weight is missing\. --spec off"):
        load(cpu, inside(tmp_path, mixer_at_the_top))


@pytest.mark.parametrize(
    ("change", "metadata", "cause"),
    [
        (lambda head: renamed(head, f"{NEXTN}.", "mtp."), {}, r"form of MTP head .* tensor mtp\."),
        (lambda head: renamed(head, "eh_proj", "e_proj"), {}, r"form of MTP head .*nextn\.e_proj"),
        (lambda head: head | {"t2d": pack(np.ones(8))}, {}, "form of MTP head .* t2d"),
        (dict, {"qwen4exp.expert_count": 16}, "another model: its expert_count is 16"),
        (
            lambda head: without(head, "token_embd", "output"),
            SHARED | {"tokenizer.ggml.token_type": [1] * 9},
            "another model: its vocabulary size is 9",
        ),
    ],
)
def test_other_sidecars_are_passed_over_or_refused_by_name(cpu, trunk, tmp_path, change, metadata, cause):
    sidecar, notes = changed(TINY_SIDECAR, tmp_path / "mtp-model.gguf", change, metadata), []
    assert find_sidecar(open_gguf(trunk), Reporter(note=notes.append)) is None
    assert re.search(cause, notes[0])
    with pytest.raises(ModelError, match=cause):
        load(cpu, trunk, sidecar)


def test_halves_of_two_types_are_refused(cpu, tmp_path):
    sidecar = changed(TINY_SIDECAR, tmp_path / "mtp-model.gguf", halves_apart)
    rewrite(sidecar, sidecar, tensors={f"{NEXTN}.fc_hidden.weight": pack(np.eye(256), F16)})
    with pytest.raises(ModelError, match=r"fc_embd\.weight is Q8_0 and .*fc_hidden\.weight is F16"):
        load(cpu, TINY, sidecar)

"""The quantisers, and `HIPFIRE_REQUANTIZE` from the plan to `rm`."""

import errno
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from hipfire_cli.engine import Engine
from hipfire_cli.settings import Settings
from hipfire_cli.weights import requantize
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.tensor import BF16, F16, F32, Q4_K, Q5_0, Q6_K, Q8_0, TYPES
from scripts import benchmark_model
from tests.hub.test_list_and_rm import listed
from tests.support import gguf_edit
from tests.support.accuracy import TINY
from tests.support.engines import CLOSE
from tests.support.random_models import write_flash_next, write_llama, write_qwen35

pytestmark = pytest.mark.usefixtures("hub")


def values(data, type_):
    """By the format's own package, which shares no code with hipfire."""
    return gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(type_.id)).ravel()


def round_trip(weights, type_):
    return values(requantize.quantize(weights.astype("f4").tobytes(), F32, type_), type_)


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def overlays(tmp_path):
    return sorted(
        path for path in (tmp_path / "home/requantized").glob("*") if path.suffix in (".gguf", ".partial")
    )


def run(hipfire, model, level, *flags):
    return hipfire(
        "run", "-m", model, "-c", 256, "-t", 0, "-n", 24, "--json", *flags, CLOSE, REQUANTIZE=level
    )


@pytest.mark.parametrize(("type_", "span", "levels"), [(Q6_K, 16, 64), (Q5_0, 32, 32), (Q4_K, 32, 16)])
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "tiny"])
def test_the_search_beats_plain_rounding_with_exact_scales(type_, span, levels, kind):
    random = np.random.default_rng(0)
    weights = (
        random.standard_t(3, (4096, span)) if kind == "heavy tails" else random.normal(size=(4096, span))
    )
    weights *= 2e-3 if kind == "tiny" else 1
    low = weights.min(1, keepdims=True) if type_ == Q4_K else -abs(weights).max(1, keepdims=True)
    step = ((weights.max(1, keepdims=True) if type_ == Q4_K else -low) - low) / (levels - 1)
    plain = np.rint((weights - low) / step) * step + low
    assert error(round_trip(weights, type_), weights.ravel()) < error(plain, weights)


@pytest.mark.parametrize("type_", [Q8_0, Q6_K, Q5_0, Q4_K])
def test_zeros_constants_and_what_is_not_a_number(type_):
    assert not round_trip(np.zeros(256), type_).any()
    for weights in (np.full(256, -3.0), np.full(256, 0.5), np.eye(1, 256, 77)[0] * 900):
        assert error(round_trip(weights, type_), weights) < 0.01
    for bad in (np.nan, np.inf):
        assert requantize.quantize(np.array([0] * 511 + [bad], "f4").tobytes(), F32, type_) is None


@pytest.mark.parametrize("source", [F16, BF16, Q8_0, Q6_K, TYPES[7]], ids=lambda type_: type_.name)
def test_a_source_gives_what_its_values_would(source):
    weights = np.random.default_rng(1).normal(size=768).astype("f4")
    stored = (
        requantize.quantize(weights.tobytes(), F32, source)
        if source == Q6_K
        else gguf.quantize(weights, gguf.GGMLQuantizationType(source.id)).tobytes()
    )
    exact = values(stored, source).tobytes()
    assert requantize.quantize(stored, source, Q4_K) == requantize.quantize(exact, F32, Q4_K)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_llama(path, hidden=256, tied=True),
        lambda path: write_llama(path, "qwen3", hidden=96, weight_type=BF16),
        lambda path: write_qwen35(path, hidden=256, head="inside"),
        lambda path: write_qwen35(path, hidden=256, experts=8, merged=False, weight_type=F16),
        lambda path: gguf_edit.write_shards(write_flash_next(path, hidden=256), path.parent, 3)[1],
    ],
    ids=["tied llama", "short rows", "own head", "unmerged experts", "shards"],
)
@pytest.mark.parametrize("level", ["q6", "q4"])
def test_every_family_runs_as_a_whole_file_of_those_tensors_would(
    hipfire, tmp_path, monkeypatch, write, level
):
    monkeypatch.setattr(requantize, "_WEIGHTS_AT_ONCE", 4096)
    model = open_gguf(write(tmp_path / "source" / "m.gguf"))
    before = {path: path.read_bytes() for path in model.path.parent.iterdir()}
    planned = hipfire("show", model.path, "-c", 256, "--json", REQUANTIZE=level).json
    assert overlays(tmp_path) == [] and planned["requantize"] == level
    np.save(ids := tmp_path / "ids.npy", np.arange(40))

    def logits(path, level):
        hipfire(
            "score", "-m", path, "-c", 256, "--ids", ids, "--logits", tmp_path / "out.npy", REQUANTIZE=level
        )
        return np.load(tmp_path / "out.npy")

    narrowed = logits(model.path, level)
    assert {path: path.read_bytes() for path in model.path.parent.iterdir()} == before
    tensors = open_gguf(*overlays(tmp_path)).tensors
    assert "output.weight" in tensors and "token_embd.weight" not in tensors
    for name, tensor in tensors.items():
        source = model.tensors.get(name) or model.tensors["token_embd.weight"]
        assert tensor.nbytes < source.nbytes and "_exps" not in name and not name.startswith("blk.4.")
        assert tensor.type == Q8_0 or not any(part in name for part in ("attn_output", "shexp", "hc_"))
        most = {Q8_0: 0.01, Q6_K: 0.025, Q5_0: 0.05, Q4_K: 0.08}[tensor.type]
        assert error(values(tensor.data, tensor.type), source.floats().ravel()) < most

    metadata = {key: value for key, value in gguf_edit.read(model.path)[0].items() if "split" not in key}
    whole = gguf_edit.write(model.path.with_name("whole.gguf"), metadata, model.tensors | tensors)
    assert np.array_equal(narrowed, logits(whole, "off"))
    actual = hipfire("show", whole, "-c", 256, "--json").json["memory"]
    assert all(planned["memory"][key] == actual[key] for key in ("token_bytes", "weights", "scratch"))


@pytest.mark.parametrize("level", ["q6", "q4"])
def test_speculation_stays_exact(hipfire, level):
    plain, drafted = (
        run(hipfire, TINY, level, "--spec", spec, "--fixed-depth").json for spec in ("off", "mtp")
    )
    assert plain["token_ids"] == drafted["token_ids"] and drafted["speculation"]["accepted"]


def test_only_a_router_that_loses_nothing_becomes_bf16(hipfire, tmp_path):
    exact, other = (f"blk.{layer}.ffn_gate_inp.weight" for layer in (0, 1))
    path = write_flash_next(tmp_path / "m.gguf")
    weights = np.random.default_rng(0).normal(size=(8, 128)).astype("f4")
    rounded = values(gguf_edit.pack(weights, BF16).data, BF16).reshape(weights.shape)
    nearly = rounded.copy()
    nearly[-1, -1] = weights[-1, -1]
    run(hipfire, gguf_edit.rewrite(path, path, {}, {exact: rounded, other: nearly}), "q6")
    tensors = open_gguf(*overlays(tmp_path)).tensors
    assert tensors[exact].type == BF16 and np.array_equal(tensors[exact].floats(), rounded)
    assert other not in tensors


def test_nothing_is_widened_and_nothing_happens_unasked(hipfire, tmp_path):
    assert run(hipfire, TINY, "").status == 0
    outcome = run(hipfire, write_llama(tmp_path / "m.gguf"), "q6")
    assert outcome.status == 0 and "changes nothing" in outcome.err and overlays(tmp_path) == []


def test_flash_next_reads_few_enough_bytes(hipfire, tmp_path, monkeypatch, capsys):
    def fill_routers(path, start, spec, skew):
        if "ffn_gate_inp." in spec.name:  # Zeros would pass for BF16.
            fill(path, start, spec, skew)

    fill = benchmark_model.fill
    monkeypatch.setattr(benchmark_model, "fill", fill_routers)
    path = tmp_path / "sparse.gguf"
    monkeypatch.setattr("sys.argv", ["benchmark_model.py", str(path), "--mix", "q4"])
    benchmark_model.main()
    capsys.readouterr()
    off, q6, q4 = (
        hipfire("show", path, "-c", 256, "--json", REQUANTIZE=level).json["memory"]["token_bytes"]
        for level in ("off", "q6", "q4")
    )
    path.unlink()
    assert 6e9 < off < 6.1e9 and q4 <= 4.55e9 < q6 <= 5.35e9


def test_it_is_made_once_and_again_when_stale(hipfire, tmp_path, monkeypatch):
    def made_again():
        state = listed(hipfire)[f"{path}+q4"]["state"]
        made = "Narrowing" in run(hipfire, path, "q4").err
        assert state == ("stale" if made else "requantized") and len(overlays(tmp_path)) == 1
        return made

    path = write_llama(tmp_path / "m.gguf")
    assert "Narrowing" in run(hipfire, path, "q4").err and not made_again()
    os.utime(path, ns=(0, 0))
    assert made_again()
    os.utime(write_llama(path, seed=1), ns=(0, 0))
    assert made_again()
    monkeypatch.setattr(requantize, "FORMAT_VERSION", requantize.FORMAT_VERSION + 1)
    assert made_again() and not made_again()
    os.truncate(*overlays(tmp_path), 5000)
    assert "Narrowing" in run(hipfire, path, "q4").err


def test_a_failure_leaves_nothing(hipfire, tmp_path, monkeypatch):
    def fill_up(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write_llama(tmp_path / "m.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        assert "No space left" in run(hipfire, path, "q4").err and overlays(tmp_path) == []
    gguf_edit.rewrite(path, path, {}, {"blk.1.attn_q.weight": np.full((256, 128), np.nan)})
    assert "blk.1.attn_q.weight holds a NaN" in run(hipfire, path, "q4").err and overlays(tmp_path) == []


def test_list_and_rm(hipfire, hub, upload, tmp_path):
    hub.repositories["owner/repo"] = upload
    own, name = write_llama(tmp_path / "m.gguf"), "owner/repo:Q4_K_M"
    for model, level in ((TINY, "q6"), (TINY, "q4"), (own, "q4"), (name, "q4")):
        run(hipfire, model, level)
    rows = {name: row for name, row in listed(hipfire).items() if row["state"] == "requantized"}
    assert set(rows) == {"flash-next:tiny+q6", "flash-next:tiny+q4", f"{own}+q4", f"{name}+q4"}
    path = Path(rows["flash-next:tiny+q6"]["path"])
    assert "what --requantize lays over a model" in hipfire("show", path).err
    shutil.copy(path, path.with_name(f".{path.name}.00000000.partial"))  # as a kill -9 leaves it

    assert "has not been narrowed to q6" in hipfire("rm", f"{own}+q6").err
    assert hipfire("rm", "flash-next:tiny+q6", f"{own}+q4", name).status == 0
    assert overlays(tmp_path) == [Path(rows["flash-next:tiny+q4"]["path"])] and own.exists()
    assert len(list(path.parent.glob("*.checksum"))) == 1


def test_it_reports_progress_and_has_its_own_costs(tmp_path):
    paths, steps = set(), []
    for level in ("off", "q6", "q4"):
        settings = Settings(home=tmp_path, device="cpu", requantize=level)
        with Engine(TINY, context=64, settings=settings, progress=lambda *step: steps.append(step)) as engine:
            paths.add(engine.loaded.cost_file.path)
    shares = [done / total for label, done, total in steps if label.startswith("Narrowing")]
    assert len(paths) == 3 and shares.count(1) == 2 < len(shares)

    path = write_flash_next(tmp_path / "m.gguf")
    for level, is_published in (("off", True), ("q4", False)):
        with Engine(path, context=64, settings=Settings(home=tmp_path, requantize=level)) as engine:
            assert bool(engine.loaded.source.card.row_costs) == is_published

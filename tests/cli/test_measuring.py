"""`calibrate` and `bench`. No test here depends on how fast anything runs."""

from pathlib import Path

import pytest

from hipfire_cli.backends.cpu import CpuBackend
from tests.support import gguf_edit
from tests.support.accuracy import TINY
from tests.support.passes import load
from tests.support.random_drafters import write_drafter
from tests.support.random_models import write_llama

SHORT_RUN = ("run", "Write close: Close the file.", "-n", 8, "--json")

pytestmark = pytest.mark.usefixtures("any_timings")


def test_a_calibrated_table_is_used_until_it_is_damaged(hipfire, device):
    table = hipfire("calibrate", "--json", DEVICE=device).json
    assert len(table["rows_ms"]) == 16 and min(*table["rows_ms"], table["draft_ms"]) > 0
    assert len(table["break_even_tokens"]) == 7
    assert table["base_ms"] + 3.5 * table["per_row_ms"] == pytest.approx(sum(table["rows_ms"][:8]) / 8)
    for flags in ([], ["--spec", "ngram"], ["-m", TINY]):
        assert hipfire(*SHORT_RUN, *flags, DEVICE=device).json["speculation"]["cost_source"] == "calibrated"

    Path(table["path"]).write_text("{")
    outcome = hipfire(*SHORT_RUN, DEVICE=device)
    assert outcome.json["speculation"]["cost_source"] == "generic" and "damaged" in outcome.err


def test_a_model_without_a_drafter_is_calibrated_and_a_changed_file_is_stale(hipfire, tmp_path):
    model = write_llama(tmp_path / "model.gguf")
    outcome = hipfire("calibrate", "-m", model, "--plot", tmp_path / "costs.svg")
    assert outcome.status == 0 and "break-even" in outcome.out and "█" in outcome.out
    assert "<svg" in (tmp_path / "costs.svg").read_text()
    write_llama(model, layers=3)
    assert "stale" in hipfire(*SHORT_RUN, "-m", model).err


def test_flash_next_starts_from_the_published_fit_on_its_two_cards(hipfire, tmp_path, monkeypatch):
    real = CpuBackend.__init__
    monkeypatch.setattr(
        CpuBackend, "__init__", lambda self, *args: real(self, *args) or setattr(self, "target", "gfx1151")
    )
    renamed = gguf_edit.rewrite(TINY, tmp_path / "model.gguf", {"general.name": "Flash-Next"})
    assert hipfire(*SHORT_RUN, "-m", renamed).json["speculation"]["cost_source"] == "published"
    assert hipfire(*SHORT_RUN).json["speculation"]["cost_source"] == "generic"


def test_bench_compares_every_case(hipfire, device):
    report = hipfire("bench", "--runs", 2, "-n", 16, "--json", DEVICE=device).json
    results = report["results"]
    assert [(result["prompt"], result["sampling"]) for result in results] == [
        (prompt, sampling) for prompt in ("code", "prose", "repetitive") for sampling in ("greedy", "sampled")
    ]
    for result in results:
        assert result["same_ids"] is (True if result["sampling"] == "greedy" else None)
        assert (result["ar"]["mode"], result["speculative"]["mode"]) == ("off", "mtp")
        assert result["ar"]["tokens_per_window"] == 1 and result["ar"]["gb_s"] > 0
        assert 0 < result["speedup"]["min"] <= result["speedup"]["median"] <= result["speedup"]["max"]
        assert not result["synthetic"]


def test_bench_runs_requests_at_once(hipfire):
    flags = "bench", "--runs", 1, "-n", 16, "--prompts", "code", "-t", 0, "--parallel", "1,3"
    results = hipfire(*flags, "--json").json["results"]
    assert [(result["parallel"], result["same_ids"]) for result in results] == [(1, True), (3, True)]
    assert "3 at once" in hipfire(*flags, "--spec", "off").out
    assert (
        hipfire("bench", "--parallel", "0").status
        == hipfire("bench", "--parallel", "2", "--profile").status
        == 2
    )


def test_synthetic_acceptance_gets_its_rates_and_its_label(hipfire, tmp_path):
    hipfire("calibrate")
    flags = ("bench", "--runs", 1, "--synthetic-acceptance", "0.85,0.65,0.5")
    for result in hipfire(*flags, "--json").json["results"]:
        drafted = result["speculative"]
        assert result["synthetic"] and result["same_ids"] is None
        assert drafted["acceptance_by_depth"] == pytest.approx([0.85, 0.65, 0.5], abs=0.04)
        assert drafted["tokens_per_window"] == pytest.approx(3, abs=0.1)
        assert drafted["windows"][-1]["drafts"] == 3 and drafted["windows"][-1]["predicted_ms"] > 0
    outcome = hipfire(*flags, "-n", 24, "--plot", tmp_path / "speeds.svg")
    assert "SYNTHETIC" in outcome.out and "calibrated ms" in outcome.out and "\x1b" not in outcome.out
    assert "SYNTHETIC" in (tmp_path / "speeds.svg").read_text()


def test_bench_takes_files_depths_and_several_models(hipfire, tmp_path):
    (tmp_path / "mine.txt").write_text("Write close: Close the file.")
    flags = ("-f", tmp_path / "mine.txt", "--depth", "0,200", "--spec", "off", "-t", 0, "-n", 4, "--runs", 1)
    results = hipfire("bench", "-m", "flash-next:tiny", "-m", TINY, *flags, "--json").json["results"]
    assert [(result["model"], result["prompt"], result["prompt_tokens"]) for result in results] == [
        (model, "mine.txt", tokens) for model in ("flash-next:tiny", str(TINY)) for tokens in (24, 224)
    ]
    assert all(result["speculative"] is None for result in results)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["bench", "--synthetic-acceptance", "0.5,0.9"], 2, "cannot rise"),
        (["bench", "--synthetic-acceptance", "85"], 2, "from 1 down to 0"),
        (["bench", "--synthetic-acceptance", "0.5", "--mtp-k", 2], 2, "2 synthetic rates"),
        (["bench", "--synthetic-acceptance", "0.5", "--spec", "ngram"], 2, "an MTP head, or a --draft"),
        (["bench", "--depth", "32k"], 2, "--depth"),
        (["bench", "--prompts", "poetry"], 2, "code,prose,repetitive"),
        (["bench", "--runs", 0], 2, "--runs"),
        (["bench", "--plot", "chart.txt"], 2, ".svg"),
        (["bench", "--plot", "absent/chart.svg"], 2, "no folder"),
        (["bench", "--depth", 10**12], 2, "context holds"),
        (["bench", "-m", "absent.gguf"], 1, "absent.gguf"),
        (["calibrate", "-c", 100], 2, "needs a context"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(hipfire, arguments, status, cause):
    outcome = hipfire(*arguments)
    assert (outcome.status, outcome.out) == (status, "") and cause in outcome.err


def test_a_profile_accounts_for_every_weight_that_a_pass_reads(hipfire, device, cpu):
    (profile,) = hipfire("bench", "--profile", "--depth", 140, "--json", DEVICE=device).json["profiles"]
    step, verify, prefill = profile["passes"]
    assert [(one["rows"], one["depth"], one["prefill"]) for one in (step, verify)] == [
        (1, 140, False),
        (4, 140, False),
    ]
    assert sum(op["bytes"] for op in step["ops"]) == load(cpu, TINY).runner.network.token_bytes
    assert step["distinct_experts"] == 3 < verify["distinct_experts"] <= prefill["distinct_experts"] <= 12
    assert {op["op"]: op["calls"] for op in step["ops"]}.items() >= {
        "deltanet": 3,
        "experts": 4,
        "mixer": 9,
    }.items()
    assert all(op["ms"] > 0 and op["launches"] >= op["calls"] for op in verify["ops"])


def test_a_profile_is_a_table_and_must_fit_the_context(hipfire):
    assert "3.0 distinct experts" in hipfire("bench", "--profile").out
    outcome = hipfire("bench", "--profile", "--depth", 62, "-c", 64)
    assert outcome.status == 2 and "no room" in outcome.err


def test_doctor_passes_on_its_smallest_sample(hipfire):
    assert hipfire("doctor", "--device", "cpu", "--tokens", 16, "--json").json["passed"]


def test_a_block_drafter_is_calibrated_with_a_cost_for_any_window(hipfire, tmp_path):
    draft = "--draft", write_drafter(tmp_path / "drafter", TINY, "dflash")
    table = hipfire("calibrate", *draft, "--json").json
    assert len(table["rows_ms"]) == 16 and table["block_ms"] + table["draft_ms"] > 0
    first, one_row = table["rows_ms"][1] + table["block_ms"] + table["draft_ms"], table["rows_ms"][0]
    assert table["break_even_tokens"][0] == pytest.approx(first / one_row)
    assert hipfire(*SHORT_RUN, *draft).json["speculation"]["cost_source"] == "calibrated"


def test_bench_compares_drafters_and_depths(hipfire, tmp_path):
    folder = str(write_drafter(tmp_path / "drafter", TINY, "dspark"))
    flags = "bench", "--runs", 1, "-n", 12, "--prompts", "code,prose", "-t", 0, "--fixed-depth"
    flags += "--draft", "none", "--draft", folder, "--mtp-k", "1-2,4"
    report = hipfire(*flags, "--json").json
    code = [result for result in report["results"] if result["prompt"] == "code"]
    assert [(each["draft"], each["speculative"]["mode"], each["mtp_k"]) for each in code] == [
        (draft, mode, cap) for draft, mode in ((None, "mtp"), (folder, "dspark")) for cap in (1, 2, 4)
    ]
    assert all(
        len(each["speculative"]["acceptance_by_depth"]) == each["mtp_k"] and each["same_ids"] for each in code
    )
    assert report["best"] == [] and all(each["speedups"] == [each["speedup"]["median"]] for each in code)
    shown = hipfire(*flags, "--plot", tmp_path / "drafts.svg").out
    assert (
        shown.count("One run is too few") == 2 and "draft position" in (tmp_path / "drafts.svg").read_text()
    )
    assert all(hipfire("bench", "--mtp-k", bad).status == 2 for bad in ("0", "3-1", "1-16", "a", ""))

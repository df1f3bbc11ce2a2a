"""`hipfire pull --dry-run`, and what `pull` says of a model that does not fit."""

import io
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.cli.main import main
from hipfire_cli.hub.remote_headers import FIRST_BYTES
from hipfire_cli.runtime.memory_plan import Planner
from hipfire_cli.weights.gguf_header import TOKENS_KEY
from hipfire_cli.weights.tensor import Q4_0, TYPES
from tests.cli.test_memory_flags import card, total  # noqa: F401 - a fixture
from tests.hub.test_convert import files  # noqa: F401 - a fixture
from tests.hub.test_lent_sidecars import BASE, SHARED, trunk  # noqa: F401 - a fixture
from tests.hub.test_list_and_rm import cached_repositories
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.random_drafters import write_drafter
from tests.support.random_models import write_llama
from tests.support.systems import WINDOWS

REPO, QUANTS = "owner/repo", ("Q2_0", "Q4_0", "Q5_1", "Q8_0", "BF16")


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    """The built-in model in three shards, with its experts in each type. Their values do not matter."""
    folder, uploaded = tmp_path_factory.mktemp("quants"), {"MTP/mtp-m-Q8_0.gguf": TINY_SIDECAR.read_bytes()}
    experts = {name: each.shape for name, each in gguf_edit.read(TINY)[1].items() if "_exps" in name}
    for type_ in (each for each in TYPES.values() if each.name in QUANTS):
        # Rows that no block of the type divides get the next smallest.
        kinds = {name: Q4_0 if shape[-1] % type_.block_weights else type_ for name, shape in experts.items()}
        changed = {
            name: gguf_edit.Packed(
                kinds[name], shape, np.zeros((*shape[:-1], kinds[name].row_bytes(shape[-1])), np.uint8)
            )
            for name, shape in experts.items()
        }
        whole = gguf_edit.rewrite(TINY, folder / "m.gguf", {"general.file_type": type_.id}, changed)
        for shard in gguf_edit.write_shards(whole, folder, 3, f"m-{type_.name}"):
            uploaded[f"{type_.name}/{shard.name}"] = shard.read_bytes()
    return uploaded


@pytest.fixture
def uploaded(hub, quants):
    hub.repositories[REPO] = dict(quants)
    return hub.repositories[REPO]


def dry_run(hipfire, name=REPO, *flags):
    found = hipfire("pull", name, "--dry-run", "--json", *flags).json
    return {row["quant"]: row for row in found["files"]}, found["recommended"]


def set_free_memory(monkeypatch, nbytes):
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: nbytes)


def test_it_lists_every_quant_from_headers_and_stores_nothing(hipfire, hub, uploaded, tmp_path):
    rows, recommended = dry_run(hipfire)
    assert (tuple(rows), recommended) == (QUANTS, "Q8_0")
    for quant, row in rows.items():
        assert row["bytes"] == sum(len(data) for name, data in uploaded.items() if name.startswith(quant))
        assert row["fits"] and row["download_bytes"] == row["bytes"] + TINY_SIDECAR.stat().st_size
    assert hub.bytes_sent <= len(uploaded) * FIRST_BYTES
    assert cached_repositories() == [] and not (tmp_path / "home").exists()


def test_its_plan_is_that_of_the_downloaded_model(hipfire, hub, uploaded):
    (row,) = dry_run(hipfire, f"{REPO}:Q4_0", "-c", 512)[0].values()
    hipfire("pull", row["name"])
    shown = hipfire("show", row["name"], "-c", 512, "--json").json
    assert shown["head"] and (row["ram_bytes"], row["card_bytes"]) == (total(shown["memory"]), 0)
    hub.downloads.clear()
    assert dry_run(hipfire, row["name"], "-c", 512)[0] == {"Q4_0": row | {"download_bytes": 0}}
    assert hub.downloads == []


@pytest.mark.usefixtures("uploaded")
def test_the_largest_that_fits_is_recommended(hipfire, monkeypatch):
    rows, _ = dry_run(hipfire, REPO, "-c", 256)
    set_free_memory(monkeypatch, rows["Q4_0"]["ram_bytes"] * 1.045)
    rows, recommended = dry_run(hipfire, REPO, "-c", 256)
    assert [row["fits"] for row in rows.values()] == [True, True, False, False, False]
    assert recommended == "Q4_0" and "too much" in rows["Q8_0"]["problem"]
    assert hipfire("pull", REPO, "--dry-run", "-c", 256).out.endswith(f": hipfire pull {REPO}:Q4_0\n")
    set_free_memory(monkeypatch, 1000)
    refused = hipfire("pull", REPO, "--dry-run")
    assert refused.status == 0 and "Nothing here would run" in refused.out


@pytest.mark.usefixtures("uploaded")
def test_experts_in_ram_beat_fewer_bits_and_those_beat_the_disk(hipfire, card, monkeypatch):  # noqa: F811
    card(1e12)
    card(dry_run(hipfire, f"{REPO}:Q2_0", "-c", 256)[0]["Q2_0"]["card_bytes"] + 1000)
    rows, recommended = dry_run(hipfire, REPO, "-c", 256)
    assert (rows["Q2_0"]["ram_bytes"], recommended) == (0, "Q4_0") and rows["Q4_0"]["ram_bytes"] > 0

    def with_a_disk_tier(*arguments, planned=Planner.plan, **keywords):
        plan = planned(*arguments, **keywords)
        return replace(plan, disk_experts=3 * plan.host_experts)

    monkeypatch.setattr(Planner, "plan", with_a_disk_tier)
    rows, recommended = dry_run(hipfire, REPO, "-c", 256)
    assert recommended == "Q2_0" and rows["Q4_0"]["fits"] and rows["Q4_0"]["disk_bytes"] > 0


@pytest.mark.usefixtures("uploaded")
def test_a_quant_that_the_disk_has_no_room_for_does_not_fit(hipfire, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=dry_run(hipfire)[0]["Q5_1"]["download_bytes"])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    rows, recommended = dry_run(hipfire)
    assert recommended == "Q5_1" and not rows["Q8_0"]["fits"] and "free" in rows["Q8_0"]["problem"]


def test_a_faulty_quant_fails_alone_and_its_name_stays_text(hipfire, uploaded, tmp_path):
    del uploaded["Q8_0/m-Q8_0-00002-of-00003.gguf"]
    uploaded["BF16/m-BF16-00003-of-00003.gguf"] = b"<html>"
    uploaded["\x1b[2J\n.gguf"] = gguf_edit.write(
        tmp_path / "a", {"general.architecture": "x"}, {}
    ).read_bytes()
    strange = gguf_edit.rewrite(TINY, tmp_path / "b", {"tokenizer.ggml.model": "x"})
    uploaded["m-Q6_K.gguf"] = strange.read_bytes()
    rows, recommended = dry_run(hipfire)
    assert recommended == "Q5_1" and "it lacks Q8_0/" in rows["Q8_0"]["problem"]
    assert rows["BF16"]["problem"].startswith(
        f"{Path(REPO, 'BF16/m-BF16-00003-of-00003.gguf')} is not a GGUF file"
    )
    assert (
        "tokenizer" in rows["Q6_K"]["problem"]
        and ("cannot name" if WINDOWS else "not supported") in rows["\x1b[2J\n"]["problem"]
    )
    assert "␛[2J␊" in hipfire("pull", REPO, "--dry-run").out


@pytest.mark.parametrize("server", ["plain", "redirects", "ignores ranges", "breaks off"])
def test_a_vocabulary_is_fetched_once_unless_it_differs(hipfire, hub, tmp_path, server):
    model = write_llama(tmp_path / "m.gguf", hidden=32, layers=1)
    tokens = gguf_edit.read(model)[0][TOKENS_KEY]
    hub.repositories[REPO] = {}
    for number, length in enumerate([2_000_000] * 4 + [2_100_000]):
        keys = {"general.name": "m" * number, TOKENS_KEY: [*tokens[:-6], "a" * length, *tokens[-5:]]}
        hub.repositories[REPO][f"m-Q{number}.gguf"] = gguf_edit.rewrite(
            model, tmp_path / "q", keys
        ).read_bytes()
    hub.redirects, hub.takes_ranges = server == "redirects", server != "ignores ranges"
    if server == "breaks off":
        hub.on_download = lambda name, start, body: body[:100_000]
    assert [row["fits"] for row in dry_run(hipfire)[0].values()] == [True] * 5
    assert (
        not hub.takes_ranges
        or hub.bytes_sent < 2 * len(hub.repositories[REPO]["m-Q4.gguf"]) + 8 * FIRST_BYTES
    )


@pytest.mark.usefixtures("trunk")
def test_a_card_lists_its_whole_repository_with_the_sidecar_that_is_lent(hipfire, hub):
    rows, _ = dry_run(hipfire, "flash-next:ista")
    size = len(hub.repositories[BASE].pop(SHARED))
    assert {quant: row["sidecar_bytes"] for quant, row in rows.items()} == {"IQ3_S": size, "Q2_0": size}
    (alone,) = dry_run(hipfire, "flash-next:ista:Q2_0")[0].values()
    assert alone["ram_bytes"] < rows["Q2_0"]["ram_bytes"] and alone["download_bytes"] == alone["bytes"]


@pytest.mark.usefixtures("uploaded")
def test_a_user_s_card_gives_the_load_flags(hipfire, tmp_path):
    (tmp_path / "home" / "cards").mkdir(parents=True)
    (tmp_path / "home" / "cards" / "mine.toml").write_text(f'context = 300\n[source]\nrepository = "{REPO}"')
    row = dry_run(hipfire, "mine:Q4_0")[0]["Q4_0"]
    assert (row["name"], row["context"]) == ("mine:Q4_0", 300)


def test_a_checkpoint_is_planned_as_its_conversion(hipfire, hub, files):  # noqa: F811
    (row,) = dry_run(hipfire, "owner/dense")[0].values()
    assert cached_repositories() == [] and row["download_bytes"] == sum(map(len, files.values()))
    path = Path(hipfire("pull", row["name"], "--json").json["path"])
    shown = hipfire("show", row["name"], "--json").json
    assert (row["quant"], row["bytes"], row["ram_bytes"]) == (
        "Q8_0",
        path.stat().st_size,
        total(shown["memory"]),
    )
    files["model.safetensors"] = b"\2\0\0\0\0\0\0\0[]"
    assert "is not a safetensors file" in hipfire("pull", "owner/dense", "--dry-run").err


def test_a_drafter_has_a_size_and_no_plan(hipfire, hub, tmp_path):
    folder = write_drafter(tmp_path / "source", TINY, "dspark")
    hub.repositories[REPO] = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert "drafts for another model" in hipfire("pull", REPO, "--dry-run").out


@pytest.mark.usefixtures("uploaded")
def test_refusals(hipfire, hub, monkeypatch):
    assert "has no Q3_K file" in hipfire("pull", f"{REPO}:Q3_K", "--dry-run").err
    assert "hipfire show flash-next:tiny" in hipfire("pull", "flash-next:tiny", "--dry-run").err
    hub.refusals = [None, None, (403, {"X-Error-Code": "GatedRepo"})]
    assert "Ask for access" in hipfire("pull", REPO, "--dry-run").err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in hipfire("pull", REPO, "--dry-run").err


@pytest.mark.usefixtures("uploaded", "files")
@pytest.mark.parametrize("name", [REPO, "owner/dense"])
def test_a_script_s_pull_is_warned_first_and_goes_on(hipfire, monkeypatch, name):
    set_free_memory(monkeypatch, 1000)
    pulled = hipfire("pull", name)
    assert pulled.status == 0 and pulled.err.index("does not fit") < pulled.err.index("Downloading")


@pytest.mark.usefixtures("uploaded")
@pytest.mark.parametrize(("typed", "flags", "status"), [("\n", [], 1), ("y\n", [], 0), ("", ["--force"], 0)])
def test_a_user_at_a_terminal_is_asked(monkeypatch, typed, flags, status):
    class Typed(io.StringIO):
        def isatty(self):
            return True

    set_free_memory(monkeypatch, 1000)
    monkeypatch.setattr(sys, "stdin", Typed(typed))
    monkeypatch.setattr("hipfire_cli.system.console.native.input_is_terminal", lambda: True)
    monkeypatch.setattr(sys, "stderr", said := Typed())
    assert main(["pull", "-q", f"{REPO}:Q2_0", *flags]) == status
    assert "does not fit" in said.getvalue() and ("anyway?" in said.getvalue()) == (not flags)
    assert len(cached_repositories()) == 1 - status

"""`pull` never trades a working model for a broken one, and repairs what is damaged."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from hipfire_cli.hub.hf_cache import digest_of
from hipfire_cli.weights.tensor import TYPES
from tests.hub.test_convert import CONFIG, files  # noqa: F401 - a fixture
from tests.hub.test_list_and_rm import cached_repositories, listed
from tests.hub.test_pull import FIRST, LAST, RANGE, REPO, SIDECAR, total  # noqa: F401 - a fixture
from tests.support import gguf_edit
from tests.support.random_models import write_llama
from tests.support.systems import unless_windows

pytestmark = pytest.mark.usefixtures("total")

Q4, NAME = "m-Q4_K_M.gguf", f"{REPO}:Q4_K_M"
TQ1_0 = gguf_edit.Packed(TYPES[34], (32, 256), np.zeros((32, 54), np.uint8))
FAULTS = {
    "is truncated": lambda path: os.truncate(path, path.stat().st_size - 1000),
    "its header goes on": lambda path: os.truncate(path, 2000),
    "not a GGUF file": lambda path: path.write_bytes(b"<html>" * 100_000),
    "'gemma' is not supported": ({"general.architecture": "gemma"}, {}),
    "tokenizer 'rwkv'": ({"tokenizer.ggml.model": "rwkv"}, {}),
    "has the type TQ1_0": ({}, {"blk.0.ssm_out.weight": TQ1_0}),
}


def faulty(upload, tmp_path, cause):
    (path := tmp_path / "faulty").write_bytes(upload[Q4])
    fault = FAULTS[cause]
    fault(path) if callable(fault) else gguf_edit.rewrite(path, path, *fault)
    return path.read_bytes()


def runs(hipfire, name, *flags):
    return hipfire("run", "-m", name, "-n", 2, "-c", 64, "--raw", *flags, "abc").status == 0


def stored_bytes():
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    return sum(blob.stat().st_size for blob in Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*"))


def zero_part(path, start):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_new_upload_leaves_the_working_copy(hipfire, hub, upload, tmp_path, cause):
    hipfire("pull", NAME)
    before = listed(hipfire), stored_bytes()
    hub.commit, upload[Q4] = "2" * 40, faulty(upload, tmp_path, cause)
    refused = hipfire("pull", NAME)
    assert (refused.status, refused.out) == (1, "") and cause in refused.err and "stays" in refused.err
    assert (listed(hipfire), stored_bytes()) == before and runs(hipfire, NAME)

    forced = hipfire("pull", NAME, "--force", "--json").json
    assert cause in forced["problem"] and Path(forced["path"]).read_bytes() == upload[Q4]
    rows = listed(hipfire)
    assert rows[NAME] == before[0][NAME] and runs(hipfire, NAME)
    assert cause in rows[f"{REPO}@{hub.commit}:Q4_K_M"]["problem"]


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("command", [["pull"], ["run", "hi", "-m"]], ids=["pull", "run"])
def test_a_first_copy_that_cannot_run_is_refused_from_its_header(
    hipfire, hub, upload, tmp_path, cause, command
):
    upload[Q4] = faulty(upload, tmp_path, cause)
    del upload[SIDECAR]
    refused = hipfire(*command, NAME)
    assert refused.status == 1 and cause in refused.err and "--force" in refused.err
    assert hub.bytes_sent <= RANGE and cached_repositories() == []

    assert "is ready" not in hipfire("pull", NAME, "--force").out
    assert listed(hipfire)[NAME]["state"] in ("unusable", "incomplete") and cause in hipfire("list").err
    assert hipfire("rm", NAME).status == 0 and cached_repositories() == []


def test_a_long_header_is_fetched_whole_and_values_that_have_not_come_refuse_nothing(hipfire, hub, tmp_path):
    path = write_llama(tmp_path / "long.gguf", vocabulary=9000)
    gguf_edit.rewrite(path, path, {}, {"rope_freqs.weight": np.ones(32)})
    hub.repositories["owner/long"] = {"m.gguf": path.read_bytes()}
    assert gguf_edit.read(path)[1]["token_embd.weight"].offset > 3 * RANGE
    assert (hipfire("pull", "owner/long").status, hub.bytes_sent) == (0, path.stat().st_size)


def test_a_checkpoint_that_converts_but_cannot_run_is_not_called_ready(hipfire, files):  # noqa: F811
    files["config.json"] = json.dumps(CONFIG | {"intermediate_size": 64}).encode()
    outcome = hipfire("pull", "owner/dense")
    assert outcome.status == 1 and "cannot run it" in outcome.err
    assert listed(hipfire)["owner/dense:Q8_0"]["state"] == "unusable"


@pytest.mark.parametrize(("name", "start"), [(LAST, 100_000), (FIRST, 0), (SIDECAR, 100_000)])
@pytest.mark.parametrize("links", [True, False])
def test_a_zeroed_part_is_repaired(hipfire, hub, upload, monkeypatch, name, start, links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not links)
    path = Path(hipfire("pull", REPO, "--json").json["path"]).parents[1] / name
    assert bool(digest_of(path)) == links
    zero_part(path, start)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert not links or "is damaged" in hipfire("pull", REPO).err
    hub.downloads.clear()
    assert f"{name} is damaged, and is fetched again" in hipfire("pull", REPO).err
    assert hub.downloads == [name] and path.read_bytes() == upload[name]


@unless_windows("has the hub's own client keep no checksums")
def test_a_zeroed_checkpoint_is_repaired_before_it_is_converted(hipfire, files):  # noqa: F811
    *_, weights = (Path(hf_hub_download("owner/dense", name)) for name in files)
    zero_part(weights, 20_000)
    assert hipfire("pull", "owner/dense").status == 0 and weights.read_bytes() == files[weights.name]


def test_a_short_file_is_not_ready_and_run_names_the_remedy(hipfire):
    os.truncate(Path(hipfire("pull", REPO, "--json").json["path"]).parents[1] / LAST, 100_000)
    row = listed(hipfire)[f"{REPO}:Q8_0"]
    assert (row["state"], row["path"]) == ("incomplete", None)
    assert f"`hipfire pull {REPO}` repairs" in hipfire("run", "-m", REPO, "hi").err


def test_a_short_sidecar_is_not_ready_either(hipfire):
    os.truncate(hipfire("pull", NAME, "--json").json["sidecar"], 100_000)
    assert listed(hipfire)[NAME]["state"] == "incomplete"
    assert hipfire("pull", NAME).status == 0 and listed(hipfire)[NAME]["state"] == "ready"


@pytest.mark.parametrize("renamed", [False, True])
def test_only_the_newest_sidecar_stays_and_every_model_finds_it(hipfire, hub, upload, total, renamed):  # noqa: F811
    hipfire("pull", NAME)
    name = SIDECAR
    for digit in "123":
        content = upload.pop(name)[:-1] + digit.encode()
        name = SIDECAR.replace("-m-", f"-m{digit}-") if renamed else name
        hub.commit, upload[name] = digit * 39 + "0", content
        newest = hipfire("pull", f"{REPO}:Q8_0", "--json").json["sidecar"]
    assert stored_bytes() == total + len(upload[Q4]) and Path(newest).read_bytes() == content
    assert hipfire("show", NAME, "--json").json["head"] == newest


def test_a_broken_new_sidecar_leaves_the_working_one(hipfire, hub, upload):
    working = hipfire("pull", NAME, "--json").json["sidecar"]
    hub.commit, upload[SIDECAR] = "2" * 40, upload[SIDECAR][:-5000]
    outcome = hipfire("pull", NAME, "--json")
    assert outcome.json["sidecar"] == working and "so it is not used" in outcome.err
    assert runs(hipfire, NAME, "--spec", "mtp")


def test_a_first_pull_that_fails_leaves_a_valid_cache(hipfire, hub):
    hub.on_download = lambda name, start, body: b""
    assert hipfire("pull", REPO).status == 1 and cached_repositories() and stored_bytes() == 0


@unless_windows("allows no control characters in a name")
def test_names_reach_the_terminal_as_symbols(hipfire, hub, upload, tmp_path):
    name = "m\x1b[2J\x9b.gguf"
    (tmp_path / name).write_bytes(upload[Q4])
    hub.repositories["owner/odd"] = {name: upload[Q4]}
    hipfire("run", "-m", tmp_path / name, "-n", 1, "a", REQUANTIZE="q4")
    commands = ("show", tmp_path / name), ("pull", "owner/odd"), ("list",), ("rm", "owner/odd")
    for command in (*commands, ("rm", f"{tmp_path / name}+q4")):
        outcome = hipfire(*command)
        assert outcome.status == 0 and "␛[2J" in outcome.out
        assert not {"\x1b", "\x9b"} & set(outcome.out + outcome.err)

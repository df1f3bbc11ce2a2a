"""`hipfire pull` against a mock hub."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from hipfire_cli.errors import ModelError
from hipfire_cli.hub import download
from hipfire_cli.hub.cards import cards
from hipfire_cli.hub.resolve import pull_model, resolve_model
from hipfire_cli.reporter import Reporter
from tests.support.random_models import sidecar_path, write_flash_next
from tests.support.systems import WINDOWS

REPO, SIDECAR = "owner/repo", "MTP/mtp-m-Q8_0.gguf"
FIRST, LAST = (f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))
RANGE = 50_000


@pytest.fixture
def total(hub, upload, monkeypatch):
    """Uploads the repository, and gives the size of its Q8_0, whose last shard takes several requests."""
    hub.repositories[REPO] = upload
    monkeypatch.setattr(download, "RANGE_BYTES", RANGE)
    assert len(upload[LAST]) > 3 * RANGE
    return sum(len(upload[name]) for name in (SIDECAR, FIRST, LAST))


def states(hipfire):
    return {
        row["name"]: row["state"] for row in hipfire("list", "--json").json["models"] if row["repository"]
    }


def test_shards_and_sidecar_land_where_other_tools_find_them(hipfire, hub, upload, total, monkeypatch):
    monkeypatch.setattr(download, "MAX_IMPLICIT_BYTES", 1000)
    assert f"hipfire pull {REPO}" in hipfire("run", "-m", REPO, "hi").err
    pulled = hipfire("pull", REPO, "--json").json
    assert (pulled["bytes"], hub.bytes_sent, hub.downloads) == (total, total, [SIDECAR, FIRST, LAST])
    assert Path(pulled["path"]).match(FIRST) and Path(pulled["sidecar"]).match(SIDECAR)
    assert Path(hf_hub_download(REPO, LAST, local_files_only=True)).read_bytes() == upload[LAST]
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    assert hipfire("pull", REPO).out.startswith(f"{REPO} is ready (1 MB with its MTP sidecar)")
    assert hub.bytes_sent == total


def test_a_killed_download_is_not_a_model_and_resumes(hipfire, hub, total, tmp_path):
    def kill(name, start, body):
        if name == LAST and start:
            child.kill()
            child.wait()
            return b""
        return body

    code = f"import hipfire_cli.hub.download as d; d.RANGE_BYTES = {RANGE}; import hipfire_cli.__main__"
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    hub.on_download = kill
    child = subprocess.Popen([sys.executable, "-c", code, "pull", "-q", REPO], env=inherited | environment)
    assert child.wait() == (1 if WINDOWS else -9)
    assert states(hipfire) == {f"{REPO}:Q8_0": "incomplete"}
    with pytest.raises(ModelError, match="is not downloaded"):
        resolve_model(REPO, tmp_path, download=False)

    hub.on_download = lambda name, start, body: body
    assert "to go" in hipfire("pull", REPO).err
    assert states(hipfire) == {f"{REPO}:Q8_0": "ready"}
    assert hub.downloads == [SIDECAR, FIRST, LAST] and total <= hub.bytes_sent < total + RANGE / 2


def test_a_connection_that_keeps_breaking_loses_nothing(hipfire, hub, total):
    hub.on_download = lambda name, start, body: body[:40_000]
    assert (hipfire("pull", REPO).status, hub.bytes_sent) == (0, total)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_connection_that_stays_broken_resumes_later(hipfire, hub, upload, total, takes_ranges):
    hub.on_download = lambda name, start, body: b"" if name == LAST and start else body
    failed = hipfire("pull", REPO)
    assert failed.status == 1 and "the same command resumes" in failed.err
    hub.on_download, hub.takes_ranges = lambda name, start, body: body, takes_ranges
    folder = Path(hipfire("pull", REPO, "--json").json["path"]).parents[1]
    assert (folder / LAST).read_bytes() == upload[LAST]


def test_a_partial_file_of_an_earlier_upload_is_not_resumed(hipfire, hub, upload, total):
    hub.on_download = lambda name, start, body: b"" if start else body
    hipfire("pull", REPO)
    hub.commit, upload[SIDECAR] = "2" * 40, upload[SIDECAR][:-1] + b"\1"
    hub.on_download = lambda name, start, body: body
    assert hipfire("pull", REPO).status == 0
    assert hipfire("rm", REPO, "--json").json["removed"][0]["freed_bytes"] == total


def test_wrong_bytes_are_discarded(hipfire, hub, total):
    hub.on_download = lambda name, start, body: bytes(len(body)) if (name, start) == (LAST, RANGE) else body
    assert f"{LAST} arrived with the wrong checksum" in hipfire("pull", REPO).err
    assert states(hipfire) == {f"{REPO}:Q8_0": "incomplete"}
    hub.on_download = lambda name, start, body: body
    assert hipfire("pull", REPO).status == 0


def test_a_truncated_shard_is_fetched_again(hipfire, hub, total):
    os.truncate(Path(hipfire("pull", REPO, "--json").json["path"]).parents[1] / LAST, 5000)
    assert hipfire("pull", REPO).status == 0
    assert hub.downloads == [SIDECAR, FIRST, LAST, LAST]


def test_a_gated_repository_needs_the_token(hipfire, hub, total, monkeypatch):
    hub.token = "hf_mock"
    error = hipfire("pull", REPO, "--json").json["error"]
    assert error["code"] == "model_error" and "401" in error["message"] and "HF_TOKEN" in error["message"]
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert hipfire("pull", REPO).status == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/absent", "answered 404"),
        ("owner/lacking", f"it lacks {LAST}"),
        ("owner/climbing", "listing of owner/climbing is not valid"),
        ("owner/a--b", "not a valid name"),
        ("flash-nxt", "Did you mean flash-next?"),
        ("model.gguf", "not a known model"),
    ],
)
def test_refusals(hipfire, hub, name, message):
    hub.repositories |= {"owner/lacking": {FIRST: b"a"}, "owner/climbing": {"../m.gguf": b"a"}}
    refused = hipfire("pull", name)
    assert (refused.status, refused.out, hub.downloads) == (1, "", []) and message in refused.err


@pytest.mark.parametrize(
    "name", ["..\\..\\m.gguf", "C:m.gguf", "NUL.gguf", "a./m.gguf"] if WINDOWS else ["m\0.gguf"]
)
def test_a_name_that_leads_elsewhere_is_refused(hipfire, hub, name):
    hub.repositories["owner/odd"] = {name: b"a"}
    refused = hipfire("pull", "owner/odd")
    assert (refused.status, hub.downloads) == (1, []) and (
        "lacks" if "\\" in name else "cannot name"
    ) in refused.err


def test_offline_mode_takes_what_is_there(hipfire, hub, total, monkeypatch):
    hipfire("pull", REPO)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hipfire("pull", REPO).status == 0
    assert "HF_HUB_OFFLINE is set" in hipfire("pull", f"{REPO}:Q4_K_M").err
    assert hub.requests == []


def test_a_full_disk(hipfire, hub, total, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=total - 1))
    assert "free, but the model needs" in hipfire("pull", REPO).err
    assert (hub.downloads, states(hipfire)) == ([], {})

    def fill_up(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        patch.setattr(os, "fsync", fill_up)
        assert "the disk filled up" in hipfire("pull", REPO).err
    assert states(hipfire) == {f"{REPO}:Q8_0": "incomplete"}
    # Only what is still to come needs room.
    assert (hipfire("pull", REPO).status, hub.bytes_sent) == (0, total)


def test_two_at_once_download_once_and_rm_keeps_out(hipfire, hub, total, tmp_path):
    started, waiting, go_on = threading.Event(), threading.Event(), threading.Event()
    hub.on_download = lambda name, start, body: started.set() or (go_on.wait(60) and body)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(pull_model, REPO, tmp_path)
        started.wait(60)
        second = pool.submit(pull_model, REPO, tmp_path, Reporter(lambda note: waiting.set()))
        waiting.wait(60)
        refused = hipfire("rm", REPO)
        go_on.set()
    assert "is being downloaded" in refused.err
    assert first.result() == second.result() and hub.bytes_sent == total


@pytest.mark.usefixtures("links")
def test_a_new_revision_costs_only_what_changed(hipfire, hub, upload, total):
    noted = Path(hipfire("pull", REPO, "--json").json["path"])
    hub.commit = "2" * 40
    assert (hipfire("pull", REPO).status, hub.bytes_sent, noted.exists()) == (0, total, True)

    hub.commit, upload[LAST] = "3" * 40, upload[LAST][:-1] + b"\1"
    assert "earlier upload of this model is deleted" in hipfire("pull", REPO).err
    (row,) = (row for row in hipfire("list", "--json").json["models"] if row["repository"])
    assert hub.commit in row["path"] and (row["bytes"], hub.bytes_sent) == (total, total + len(upload[LAST]))


def test_a_disk_without_links(hipfire, total, monkeypatch):
    def refuse(*paths):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert hipfire("pull", REPO, "--json").json["bytes"] == total
    assert hipfire("rm", REPO, "--json").json["removed"][0]["freed_bytes"] == total


@pytest.mark.parametrize(("name", "size"), [("qwen3:8b", 5_027_783_488), ("gemma4:12b", 7_400_000_000)])
def test_a_model_of_a_usual_size_needs_no_pull(hipfire, hub, monkeypatch, name, size):
    def stop(folder, needed):
        raise ModelError(f"about to fetch {needed} bytes")

    source = cards()[name].source
    hub.repositories[source.repository] = {f"m-{source.quant}.gguf": size}
    monkeypatch.setattr(download, "require_space", stop)
    assert f"about to fetch {size} bytes" in hipfire("run", "-m", name, "hi").err


@pytest.mark.parametrize("has_whole", [False, True])
def test_the_shared_sidecar_is_fetched_unless_the_whole_one_is_here(hipfire, hub, total, tmp_path, has_whole):
    if has_whole:
        hipfire("pull", REPO)
        hub.downloads.clear()
    path = write_flash_next(
        tmp_path / "m.gguf", hidden=32, layers=2, attention_interval=2, delta_head_size=64, head="shared"
    )
    shared = "MTP/mtp-m-shared-Q8_0.gguf"
    hub.repositories[REPO] |= {shared: sidecar_path(path).read_bytes(), "MTP/mtp-m-shared-BF16.gguf": 1}
    assert Path(hipfire("pull", REPO, "--json").json["sidecar"]).match(SIDECAR if has_whole else shared)
    assert hub.downloads == ([] if has_whole else [shared, FIRST, LAST])
    result = hipfire("run", "-m", REPO, "-n", 4, "-c", 64, "--raw", "--json", "abc").json
    assert result["speculation"]["mode"] == "mtp"

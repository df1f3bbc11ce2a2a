"""`hipfire list`, and `hipfire rm`, which deletes only what hipfire wrote."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from hipfire_cli.weights.convert import FORMAT_VERSION, FORMAT_VERSION_KEY, converted_path
from tests.hub.mock_hub import delete_with_blob
from tests.hub.test_convert import WEIGHTS, files  # noqa: F401 - a fixture
from tests.support import gguf_edit
from tests.support.random_models import write_llama
from tests.support.systems import unless_windows

REPO, Q4, SIDECAR = "unsloth/Qwen3.8-Flash-Next-GGUF", "m-Q4_K_M.gguf", "MTP/mtp-m-Q8_0.gguf"


@pytest.fixture(autouse=True)
def _uploaded(hub, upload):
    hub.repositories[REPO] = upload


def listed(hipfire, *flags):
    return {row["name"]: row for row in hipfire("list", "--json", *flags).json["models"]}


def removed(hipfire, name):
    (entry,) = hipfire("rm", name, "--json").json["removed"]
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    return entry["freed_bytes"], entry["kept_bytes"]


def cached_repositories():
    return list(Path(constants.HF_HUB_CACHE).glob("models--*"))


def test_list_needs_no_network_and_its_names_resolve(hipfire, hub, upload):
    assert list(listed(hipfire)) == ["flash-next:tiny"]
    assert listed(hipfire, "--all")["flash-next"]["state"] == "not downloaded"
    hipfire("pull", "flash-next:Q8_0")
    hf_hub_download(REPO, Q4)
    hub.requests.clear()
    rows = listed(hipfire)
    assert [(name, row["state"], row["removable"]) for name, row in rows.items()] == [
        ("flash-next:tiny", "built in", False),
        ("flash-next:Q4_K_M", "ready", False),
        ("flash-next:Q8_0", "ready", True),
    ]
    assert rows["flash-next:Q4_K_M"]["bytes"] == len(upload[Q4]) + len(upload[SIDECAR])
    assert [line.split()[0] for line in hipfire("list").out.splitlines()] == ["NAME", *rows]
    assert hub.requests == []
    assert all(hipfire("pull", name, "--json").json["path"] == row["path"] for name, row in rows.items())


@pytest.mark.usefixtures("links")
def test_the_sidecar_goes_with_the_last_model(hipfire, upload):
    hipfire("pull", "flash-next:Q4_K_M")
    size = hipfire("pull", "flash-next:Q8_0", "--json").json["bytes"]
    assert "could be flash-next:Q8_0 or flash-next:Q4_K_M" in hipfire("rm", REPO).err
    assert removed(hipfire, f"{REPO}:q4_k_m") == (len(upload[Q4]), 0)
    assert removed(hipfire, "flash-next") == (size, 0)
    assert cached_repositories() == []


@pytest.mark.parametrize(
    ("name", "message"),
    [("flash-next:tiny", "built in"), ("smollm2:135m", "is not downloaded"), ("m.gguf", "not a known model")],
)
def test_one_wrong_name_deletes_nothing(hipfire, name, message):
    hipfire("pull", "flash-next:Q8_0")
    refused = hipfire("rm", "flash-next:Q8_0", name)
    assert refused.status == 1 and message in refused.err
    assert listed(hipfire)["flash-next:Q8_0"]["state"] == "ready"


def test_another_tool_s_download_stays_even_after_a_pull(hipfire, upload):
    theirs = Path(hf_hub_download(REPO, Q4))
    hipfire("pull", "flash-next:Q4_K_M")
    assert f"hf cache rm model/{REPO}" in hipfire("rm", "flash-next:Q4_K_M").err
    assert theirs.read_bytes() == upload[Q4]


@pytest.mark.parametrize("hipfire_first", [True, False])
@unless_windows("has the hub's own client keep no blobs")
def test_a_blob_shared_with_another_revision_stays(hipfire, hub, upload, hipfire_first):
    for commit, is_hipfire in zip("12", (hipfire_first, not hipfire_first), strict=True):
        hub.commit = commit * 40
        if is_hipfire:
            hipfire("pull", "flash-next:Q4_K_M")
        else:
            theirs = Path(hf_hub_download(REPO, Q4))
    assert hub.downloads.count(Q4) == 1
    assert removed(hipfire, "flash-next:Q4_K_M") == (0, len(upload[Q4]))
    assert theirs.read_bytes() == upload[Q4]


def test_a_file_that_another_tool_fetched_anew_is_no_longer_hipfire_s(hipfire):
    path = Path(hipfire("pull", "flash-next:Q4_K_M", "--json").json["path"])
    delete_with_blob(path)
    hf_hub_download(REPO, Q4)
    assert hipfire("rm", "flash-next:Q4_K_M").status == 1 and path.exists()


def test_an_unfinished_download_is_removed(hipfire, hub):
    hub.on_download = lambda name, start, body: b"" if start else body[:1000]
    assert hipfire("pull", "flash-next:Q8_0").status == 1
    assert removed(hipfire, "flash-next:Q8_0") == (1000, 0)
    assert cached_repositories() == []


@pytest.mark.usefixtures("files")
def test_a_conversion_goes_with_its_checkpoint(hipfire):
    path = Path(hipfire("pull", "owner/dense", "--json").json["path"])
    size = listed(hipfire)["owner/dense:Q8_0"]["bytes"]
    assert size > path.stat().st_size and removed(hipfire, "owner/dense") == (size, 0)
    assert (path.exists(), cached_repositories(), list(listed(hipfire))) == (False, [], ["flash-next:tiny"])


@pytest.mark.usefixtures("files")
def test_a_sharded_checkpoint_comes_and_goes_with_its_template(hipfire, hub):
    uploaded = hub.repositories["owner/dense"]
    del uploaded["model.safetensors"]
    uploaded |= {"tokenizer_config.json": b"{}", "chat_template.jinja": b"apart"}
    for half in (0, 1):
        weights = dict(list(WEIGHTS.items())[half::2])
        uploaded[f"model-0000{half + 1}-of-00002.safetensors"] = safetensors.numpy.save(weights)
    metadata, tensors = gguf_edit.read(hipfire("pull", "owner/dense", "--json").json["path"])
    assert (metadata["tokenizer.chat_template"], len(tensors)) == ("apart", len(WEIGHTS))
    assert removed(hipfire, "owner/dense")[1] == 0 and cached_repositories() == []


@pytest.mark.usefixtures("files")
def test_an_earlier_release_s_conversion_goes_but_its_unrecorded_checkpoint_stays(hipfire, hub):
    checkpoint = [hf_hub_download("owner/dense", name) for name in hub.repositories["owner/dense"]]
    path = Path(hipfire("pull", "owner/dense", "--json").json["path"])
    gguf_edit.rewrite(path, path, {FORMAT_VERSION_KEY: FORMAT_VERSION - 1})
    shutil.copy(path, path.with_suffix(".partial"))
    outcome = hipfire("rm", "owner/dense")
    assert outcome.status == 0 and "hf cache rm model/owner/dense" in outcome.err
    assert {path.suffix for path in path.parent.iterdir()} <= {".lock"} and all(
        map(os.path.exists, checkpoint)
    )


def test_a_model_that_the_user_put_in_hipfire_s_home_stays(hipfire, tmp_path):
    path = write_llama(converted_path(tmp_path / "home", "owner/dense"))
    assert hipfire("rm", "owner/dense").status == 1 and path.exists()

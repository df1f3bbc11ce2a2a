import shutil

import pytest
from huggingface_hub import constants

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.file_names import model_names
from hipfire_cli.weights.resolve import find_sidecar, resolve_model
from tests.support import gguf_edit
from tests.support.random_models import sidecar_path, write_flash_next

FLASH_NEXT = "unsloth/Qwen3.8-Flash-Next-GGUF"


@pytest.fixture
def upload(tmp_path):
    """A folder per quantisation and one for sidecars, as the large repositories have."""
    trunk = write_flash_next(tmp_path / "source" / "m.gguf", hidden=32, layers=2, delta_head_size=32)
    shards = gguf_edit.write_shards(trunk, trunk.parent, 2, "m-Q8_0")
    return {f"Q8_0/{shard.name}": shard.read_bytes() for shard in shards} | {
        "MTP/mtp-m-Q8_0.gguf": sidecar_path(trunk).read_bytes(),
        "m-Q4_K_M.gguf": trunk.read_bytes(),
        "m-BF16.gguf": 6_100_000_000,
        "mmproj-Q8_0.gguf": 1,
    }


def test_quants_match_whole_names():
    names = ["a-UD-Q4_K_XL.gguf", "a-Q4_K.gguf", "BF16/a-00002-of-00002.gguf", "a.f16.gguf", "mtp-a-F16.gguf"]
    assert model_names(names, "q4_k") == ["a-Q4_K.gguf"]
    assert model_names(names, "Q4_K_XL") == ["a-UD-Q4_K_XL.gguf"]
    assert model_names(names, "F16") == ["a.f16.gguf"]
    assert model_names(names, "BF16") == ["BF16/a-00001-of-00002.gguf"]


def test_shards_and_sidecar_are_downloaded_once(hub, upload, tmp_path, reporter, events, capfd):
    hub.repositories["owner/repo"] = upload
    resolved = resolve_model("owner/repo", tmp_path, reporter)
    assert sorted(hub.downloads) == sorted(name for name in upload if "m-Q8_0" in name)
    assert find_sidecar(resolved.model).path.name == "mtp-m-Q8_0.gguf"
    total = sum(len(upload[name]) for name in hub.downloads)
    assert events[0] == "Downloading owner/repo (1 MB) from huggingface.co."
    assert events[1:] == sorted(events[1:]) and events[-1] == ("Downloading owner/repo", total, total)
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert resolve_model("owner/repo:q8_0", tmp_path).model.path == resolved.model.path
    assert hub.requests == []
    assert resolve_model("owner/repo:Q4_K_M", tmp_path).model.path.name == "m-Q4_K_M.gguf"


def test_a_lost_shard_is_fetched_again_alone(hub, upload, tmp_path):
    hub.repositories["owner/repo"] = upload
    shard = resolve_model("owner/repo", tmp_path).model.tensors["output.weight"].path
    shard.resolve().unlink()
    shard.unlink()
    hub.downloads.clear()
    resolve_model("owner/repo", tmp_path)
    assert hub.downloads == [f"Q8_0/{shard.name}"]


@pytest.mark.parametrize(
    ("reference", "status", "message"),
    [
        ("owner/repo:BF16", None, r"6\.1 GB(.|\n)*hf download owner/repo MTP/mtp-m-Q8_0.gguf m-BF16.gguf"),
        ("owner/repo:Q2_K", None, r"has no Q2_K file.*m-Q4_K_M\.gguf"),
        ("owner/absent", None, "answered 404. Check the name"),
        ("owner/repo", 401, "HF_TOKEN"),
        ("owner/repo", 503, "answered 503. Try again later"),
        ("owner/repo", "hang up", "Check the network"),
    ],
)
def test_refusals(hub, upload, tmp_path, reference, status, message):
    hub.repositories["owner/repo"], hub.status = upload, status
    with pytest.raises(ModelError, match=message):
        resolve_model(reference, tmp_path)
    assert hub.downloads == []


def test_offline_mode(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        resolve_model("smollm2:135m", tmp_path)


def test_a_full_disk_is_noticed_first(hub, upload, tmp_path, monkeypatch):
    hub.repositories["owner/repo"] = upload
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(ModelError, match="free, but the model needs"):
        resolve_model("owner/repo", tmp_path)
    assert hub.downloads == []


def test_the_default_is_flash_next_once_it_is_downloaded(hub, upload, tmp_path):
    hub.repositories[FLASH_NEXT] = upload
    with pytest.raises(ModelError, match="SmolLM2-360M-Instruct"):
        resolve_model(None, tmp_path)
    resolve_model("flash-next", tmp_path)
    assert resolve_model(None, tmp_path).name == "flash-next"


def test_resolving_without_a_download_names_pull(hub, upload, tmp_path):
    hub.repositories["owner/repo"] = upload
    with pytest.raises(ModelError, match="hipfire pull owner/repo:Q8_0"):
        resolve_model("owner/repo:Q8_0", tmp_path, download=False)
    assert hub.requests == []
    path = resolve_model("owner/repo", tmp_path).model.path
    assert resolve_model("owner/repo:Q8_0", tmp_path, download=False).model.path == path

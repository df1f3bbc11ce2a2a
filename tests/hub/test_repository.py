import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.file_names import model_names, quant_label
from hipfire_cli.hub.resolve import resolve_model
from hipfire_cli.weights.sidecar import find_sidecar
from tests.hub.mock_hub import delete_with_blob

FLASH_NEXT = "unsloth/Qwen3.8-Flash-Next-GGUF"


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
    assert events[0] == "Downloading owner/repo (1 MB) from 127.0.0.1."
    assert events[1:] == sorted(events[1:]) and events[-1] == ("Downloading owner/repo", total, total)
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert resolve_model("owner/repo:q8_0", tmp_path).model.path == resolved.model.path
    assert hub.requests == []
    assert resolve_model("owner/repo:Q4_K_M", tmp_path).model.path.name == "m-Q4_K_M.gguf"


def test_a_lost_shard_is_fetched_again_alone(hub, upload, tmp_path):
    hub.repositories["owner/repo"] = upload
    shard = resolve_model("owner/repo", tmp_path).model.tensors["output.weight"].path
    delete_with_blob(shard)
    hub.downloads.clear()
    resolve_model("owner/repo", tmp_path)
    assert hub.downloads == [f"Q8_0/{shard.name}"]


@pytest.mark.parametrize(
    ("reference", "status", "message"),
    [
        ("owner/repo:BF16", None, r"16\.1 GB.*hipfire pull owner/repo:BF16$"),
        ("owner/repo:Q2_K", None, r"has no Q2_K file.*from BF16, Q4_K_M, Q8_0$"),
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
    hub.repositories[FLASH_NEXT] = upload | {"m-UD-Q4_K_XL.gguf": upload["m-Q4_K_M.gguf"]}
    with pytest.raises(ModelError, match="SmolLM2-360M-Instruct"):
        resolve_model(None, tmp_path)
    resolve_model("flash-next", tmp_path)
    default = resolve_model(None, tmp_path)
    assert (default.name, default.model.path.name) == ("flash-next", "m-UD-Q4_K_XL.gguf")


def test_flash_next_still_finds_a_q8_0_that_is_there(hub, upload, tmp_path):
    hub.repositories[FLASH_NEXT] = upload | {"m-UD-Q4_K_XL.gguf": upload["m-Q4_K_M.gguf"]}
    for name in [name for name in upload if name.startswith("Q8_0/")]:
        hf_hub_download(FLASH_NEXT, name)
    hub.requests.clear()
    for reference in (None, "flash-next", "flash-next:q8_0", f"hf.co/{FLASH_NEXT}"):
        assert resolve_model(reference, tmp_path).model.path.name == "m-Q8_0-00001-of-00002.gguf"
    assert hub.requests == []


def test_each_model_has_a_label_that_picks_it():
    names = [
        "a-UD-IQ4_XS.gguf",
        "a-IQ4_XS.gguf",
        "Q8_0/a-Q8_0-00001-of-00002.gguf",
        "b.gguf",
        "a-tuned-IQ4_XS.gguf",
    ]
    labels = [quant_label(name, names) for name in names]
    assert labels == ["UD-IQ4_XS", "IQ4_XS", "Q8_0", "b", "a-tuned-IQ4_XS"]
    assert [model_names([*names, "dflash-a-Q8_0.gguf"], label)[0] for label in labels] == names


def test_resolving_without_a_download_names_pull(hub, upload, tmp_path):
    hub.repositories["owner/repo"] = upload
    with pytest.raises(ModelError, match="hipfire pull owner/repo:Q8_0"):
        resolve_model("owner/repo:Q8_0", tmp_path, download=False)
    assert hub.requests == []
    path = resolve_model("owner/repo", tmp_path).model.path
    assert resolve_model("owner/repo:Q8_0", tmp_path, download=False).model.path == path

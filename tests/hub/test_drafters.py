"""Drafters on the hub: in safetensors, or as GGUF files beside a model."""

import json

import pytest

from hipfire_cli.hub.cards import cards
from tests.hub.test_list_and_rm import listed
from tests.support.accuracy import TINY
from tests.support.random_drafters import write_drafter, write_gguf
from tests.support.random_models import write_llama

REPO = "someone/drafter"
RUN = ("run", "Write close: Close the file.", "-n", 4, "--json")


@pytest.fixture
def files(hub, tmp_path):
    folder = write_drafter(tmp_path / "source", TINY, "dspark")
    hub.repositories[REPO] = {path.name: path.read_bytes() for path in folder.iterdir()} | {
        "optimizer.pt": 10**9
    }
    return hub.repositories[REPO]


def test_a_checkpoint_is_pulled_listed_used_offline_repaired_and_removed(hipfire, hub, files):
    pulled = hipfire("pull", REPO, "--json").json
    size = len(files["config.json"]) + len(files["model.safetensors"])
    assert (pulled["bytes"], pulled["problem"]) == (size, None)
    hub.requests.clear()
    ((name, row),) = [item for item in listed(hipfire).items() if REPO in item[0]]
    assert (row["state"], row["bytes"], row["removable"]) == ("ready", size, True)
    for draft in REPO, name, pulled["path"]:
        assert hipfire(*RUN, "--draft", draft).json["speculation"]["mode"] == "dspark"
    assert hipfire("show", "--draft", REPO, "--json").json["drafter"] == "dspark" and not hub.requests

    with open(f"{pulled['path']}/model.safetensors", "r+b") as weights:  # noqa: PTH123
        weights.truncate(100)
    assert "repairs" in hipfire(*RUN, "--draft", REPO).err
    assert hipfire("pull", REPO).status == hipfire(*RUN, "--draft", REPO).status == 0
    assert hipfire("rm", REPO, "--json").json["removed"][0]["freed_bytes"] == size
    assert list(listed(hipfire)) == ["flash-next:tiny"]


def test_an_unusable_one_is_refused_by_its_config(hipfire, hub, files):
    files["config.json"] = json.dumps(
        json.loads(files["config.json"]) | {"markov_head_type": "gated"}
    ).encode()
    assert "gated" in hipfire("pull", REPO).err and "model.safetensors" not in hub.downloads


def test_spec_alone_fetches_the_card_s_drafter(hipfire, files, monkeypatch):
    assert listed(hipfire, "--all")["z-lab/Qwen3-8B-DFlash-b16"]["state"] == "not downloaded"
    assert "none is known for flash-next:tiny" in hipfire(*RUN, "--spec", "dspark").err
    monkeypatch.setitem(cards()["flash-next:tiny"].drafters, "dspark", REPO)
    assert hipfire(*RUN, "--spec", "dspark").json["speculation"]["mode"] == "dspark"


def test_a_gguf_beside_a_model_is_chosen_by_its_kind(hipfire, hub, tmp_path):
    model = write_llama(tmp_path / "m.gguf", layers=3)
    drafter = write_gguf(tmp_path / "d.gguf", write_drafter(tmp_path / "d", model, "dflash"))
    hub.repositories[REPO] = {"m-Q8_0.gguf": model.read_bytes(), "dflash-m-Q8_0.gguf": drafter.read_bytes()}
    assert hipfire("pull", f"{REPO}:dflash").status == 0 and hub.downloads == ["dflash-m-Q8_0.gguf"]
    result = hipfire(*RUN, "-m", REPO, "--draft", f"{REPO}:dflash").json
    assert result["speculation"]["mode"] == "dflash"
    assert hipfire("rm", f"{REPO}:dflash").status == 0
    assert list(listed(hipfire)) == ["flash-next:tiny", f"{REPO}:Q8_0"]

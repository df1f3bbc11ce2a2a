"""One repository's MTP sidecar under the models of another, which have no head."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from hipfire_cli.hub.cards import cards, parse_name
from hipfire_cli.weights.tensor import TYPES
from tests.hub.test_list_and_rm import cached_repositories, listed, removed
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.blocks import random_weights
from tests.support.random_models import sidecar_path, write_flash_next

BASE, OTHER = (cards()[name].source.repository for name in ("flash-next", "flash-next:ista"))
SHARED = "MTP/mtp-m-shared-Q8_0.gguf"
SMALL = {"hidden": 32, "layers": 2, "attention_interval": 2, "delta_head_size": 64, "head": "shared"}
RUN = "run", "-n", 4, "-c", 64, "--raw", "--json", "abc"


@pytest.fixture
def trunk(hub, tmp_path):
    path = write_flash_next(tmp_path / "source" / "m.gguf", **SMALL)
    hub.repositories[BASE] = {"m-UD-IQ4_XS.gguf": path.read_bytes(), SHARED: sidecar_path(path).read_bytes()}
    hub.repositories[OTHER] = {}
    for quant in "IQ3_S", "Q2_0":
        renamed = gguf_edit.rewrite(path, tmp_path / "other.gguf", {"general.name": quant})
        shards = gguf_edit.write_shards(renamed, tmp_path / quant, 2, f"Other-GSQ-RCO-{quant}")
        hub.repositories[OTHER] |= {f"{quant}/{shard.name}": shard.read_bytes() for shard in shards}
    return path


def write_card(tmp_path, name, text):
    (tmp_path / "home" / "cards").mkdir(parents=True, exist_ok=True)
    (tmp_path / "home" / "cards" / f"{name}.toml").write_text(text, "utf-8")


@pytest.mark.parametrize(("embedding", "output"), [("IQ4_XS", "Q6_K"), ("Q3_K", "IQ3_S"), ("Q2_0", "Q4_K")])
def test_a_shared_sidecar_drafts_with_any_embedding_and_output(hipfire, device, tmp_path, embedding, output):
    _, tensors = gguf_edit.read(TINY)
    types, random, changed = {each.name: each for each in TYPES.values()}, np.random.default_rng(0), {}
    for name, type_ in ("token_embd.weight", types[embedding]), ("output.weight", types[output]):
        shape = tensors[name].shape
        changed[name] = gguf_edit.Packed(type_, shape, random_weights(random, type_, shape, 0.1))
    keys = {"general.name": "Other", "qwen4exp.feed_forward_length": 1}
    model = gguf_edit.rewrite(TINY, tmp_path / "other.gguf", keys, changed)
    keys = {"qwen4exp.nextn_shared_target_tensors": True, "qwen4exp.feed_forward_length": 2}
    gguf_edit.rewrite(TINY_SIDECAR, tmp_path / "mtp-base-shared.gguf", keys, dict.fromkeys(changed))
    drafted, plain = (
        hipfire(*RUN, "-n", 16, "-t", 0, "-m", model, "--spec", spec, DEVICE=device).json
        for spec in ("mtp", "off")
    )
    assert drafted["speculation"]["drafted"] > 0 and drafted["text"] == plain["text"]


def test_pull_fetches_it_and_every_name_of_the_model_finds_it_offline(hipfire, hub, trunk, monkeypatch):
    pulled = hipfire("pull", "flash-next:ista", "--json").json
    assert Path(pulled["sidecar"]).match(SHARED) and "m-UD-IQ4_XS.gguf" not in hub.downloads
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    for name in "flash-next:ista", f"{OTHER}:IQ3_S", pulled["path"]:
        assert hipfire("show", name, "--json").json["head"] == pulled["sidecar"]
    assert hipfire(*RUN, "-m", "flash-next:ista").json["speculation"]["mode"] == "mtp"
    assert hipfire("pull", "flash-next:ista", "--json").json == pulled and hub.requests == []
    rows = listed(hipfire)
    assert list(rows) == ["flash-next:tiny", "flash-next:ista"]
    assert rows["flash-next:ista"]["bytes"] == pulled["bytes"]


def test_a_download_that_a_run_starts_brings_it_too(hipfire, trunk):
    assert hipfire(*RUN, "-m", "flash-next:ista:Q2_0").json["speculation"]["mode"] == "mtp"


@pytest.mark.parametrize("step", [1, -1])
def test_it_is_stored_once_and_goes_with_the_last_model_that_uses_it(hipfire, hub, trunk, step):
    *others, last = names = ["flash-next:UD-IQ4_XS", "flash-next:ista:Q2_0", "flash-next:ista"][::step]
    pulled = [hipfire("pull", name, "--json").json for name in names]
    assert len({each["sidecar"] for each in pulled}) == 1
    assert [name for name, row in listed(hipfire, "--all").items() if row["removable"]] == sorted(
        names, key=str.lower
    )
    for name in others:
        assert removed(hipfire, name)[1] == 0 and Path(pulled[0]["sidecar"]).exists()
    assert "last model that uses it" in hipfire("rm", f"{BASE}:mtp").err
    assert removed(hipfire, last) == (pulled[-1]["bytes"], 0) and cached_repositories() == []


def test_a_model_runs_without_it_and_says_how_to_fetch_it(hipfire, hub, trunk):
    base = hub.repositories.pop(BASE)
    pulled = hipfire("pull", "flash-next:ista", "--json")
    assert (pulled.status, pulled.json["sidecar"]) == (0, None) and "was not fetched" in pulled.err
    ran = hipfire(*RUN, "-m", "flash-next:ista")
    assert ran.status == 0 and f"hipfire pull {BASE}:mtp" in ran.err
    hub.repositories[BASE] = base
    assert hipfire("pull", f"{BASE}:mtp").status == 0
    assert Path(hipfire("show", "flash-next:ista", "--json").json["head"]).match(SHARED)
    assert Path(hipfire("show", trunk, "--draft", f"{BASE}:mtp", "--json").json["head"]).match(SHARED)


def test_a_damaged_one_is_listed_and_repaired(hipfire, hub, trunk):
    sidecar = Path(hipfire("pull", "flash-next:ista", "--json").json["sidecar"])
    sidecar.write_bytes(sidecar.read_bytes()[:-100])
    assert listed(hipfire)["flash-next:ista"]["state"] == "incomplete"
    hipfire("pull", "flash-next:ista")
    assert sidecar.read_bytes() == hub.repositories[BASE][SHARED]


def test_another_model_s_is_not_kept(hipfire, hub, trunk):
    hub.repositories[BASE][SHARED] = TINY_SIDECAR.read_bytes()
    pulled = hipfire("pull", "flash-next:ista", "--json")
    assert pulled.json["sidecar"] is None and "head of another model" in pulled.err
    assert len(cached_repositories()) == 1


def test_a_model_with_a_head_of_its_own_asks_for_none(hipfire, hub, trunk):
    hub.repositories[OTHER]["mtp-own.gguf"] = sidecar_path(trunk).read_bytes()
    assert Path(hipfire("pull", "flash-next:ista", "--json").json["sidecar"]).match("mtp-own.gguf")
    assert not any(BASE in request for request in hub.requests)


def test_a_user_s_card_borrows_one_for_a_file(hipfire, hub, trunk, tmp_path):
    sidecar_path(trunk).unlink()
    write_card(tmp_path, "mine", f'[source]\nfile = "{trunk.as_posix()}"\nsidecar = "{BASE}"')
    assert Path(hipfire("pull", "mine", "--json").json["sidecar"]).match(SHARED)
    hipfire("pull", "flash-next:ista")
    hipfire("rm", "flash-next:ista")
    assert hipfire(*RUN, "-m", "mine").json["speculation"]["mode"] == "mtp"
    assert listed(hipfire)[f"{BASE}:mtp"]["state"] == "ready"
    assert removed(hipfire, f"{BASE}:mtp") == (len(hub.repositories[BASE][SHARED]), 0)

    write_card(tmp_path, "mine", f'[source]\nfile = "{trunk.as_posix()}"\nsidecar = "head.gguf"')
    assert "its sidecar must be owner/repo" in listed(hipfire)["mine"]["problem"]


def test_a_user_s_card_still_covers_the_quants_that_have_cards(tmp_path):
    assert parse_name("flash-next:ud-iq4_xs").name == "flash-next:UD-IQ4_XS"
    write_card(tmp_path, "flash-next", "context = 4096")
    assert parse_name("flash-next:UD-IQ4_XS", tmp_path / "home").card.load == {"context": 4096}
    write_card(tmp_path, "small", 'name = "flash-next:ud-iq4_xs"\ncontext = 512')
    named = parse_name("flash-next:UD-IQ4_XS", tmp_path / "home")
    assert (named.source.quant, named.card.load) == ("UD-IQ4_XS", {"context": 512})

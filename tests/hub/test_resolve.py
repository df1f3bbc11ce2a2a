import shutil

import pytest

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import RowCosts, cards, file_sampling
from hipfire_cli.hub.resolve import resolve_draft, resolve_model
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.sidecar import find_sidecar
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.random_models import sidecar_path, write_flash_next, write_llama

SMALL = {"hidden": 32, "layers": 2, "delta_head_size": 32}


def test_cards():
    assert set(cards()) > {"flash-next", "flash-next:tiny", "smollm2:135m", "smollm2:360m", "smollm2:1.7b"}
    fitted = [(card.architecture, card.general_name) for card in cards().values() if not card.like]
    assert len(fitted) == len(set(fitted))
    card, other_upload = cards()["flash-next"], cards()["flash-next:bartowski"]
    assert (other_upload.sampling, other_upload.row_costs) == (card.sampling, card.row_costs)
    assert card.sampling_defaults(thinking=True) == {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
    assert card.sampling_defaults(thinking=False)["presence_penalty"] == 1.5
    assert card.row_costs == {"gfx1151": RowCosts(30.5, 6.9), "gfx1201": RowCosts(30.3, 14.8)}
    assert cards()["smollm2:360m"].sampling_defaults(thinking=True)["temperature"] == 0.2


def test_the_built_in_model(tmp_path):
    resolved = resolve_model("Flash-Next:Tiny", tmp_path)
    assert (resolved.name, resolved.model.path) == ("flash-next:tiny", TINY)
    assert find_sidecar(resolved.model).path == TINY_SIDECAR
    assert file_sampling(resolved.model.metadata) == {"temperature": 1.0, "top_p": 0.95, "top_k": 20}


def test_the_card_of_a_path(tmp_path):
    assert resolve_model(shutil.copy(TINY, tmp_path / "blob"), tmp_path).card.max_tokens == 256
    assert resolve_model(write_flash_next(tmp_path / "a.gguf", **SMALL), tmp_path).card.name == "flash-next"
    assert resolve_model(write_llama(tmp_path / "b.gguf"), tmp_path).card is None


def test_a_folder_with_one_model(tmp_path):
    whole = write_flash_next(tmp_path / "whole" / "model.gguf", **SMALL)
    gguf_edit.write(whole.with_name("mmproj-F16.gguf"), {"general.architecture": "clip"}, {})
    assert resolve_model(whole.parent, tmp_path).model.path == whole
    shards = gguf_edit.write_shards(whole, tmp_path / "repository" / "Q8_0", 3)
    assert resolve_model(tmp_path / "repository", tmp_path).model.path == shards[0]
    write_llama(whole.with_name("second.gguf"))
    with pytest.raises(ModelError, match=r"holds 2 models; name one of model\.gguf, second\.gguf"):
        resolve_model(whole.parent, tmp_path)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("smollm2:360", r"Did you mean smollm2:360m\?"),
        ("flash-next:tinny", r"Did you mean flash-next:tiny\?"),
        ("", "neither a file nor a known model"),
        ("absent.gguf", "no such file"),
        ("absent/model.gguf", "no such file"),
        ("empty/absent", "no such file"),
        ("empty", "holds no GGUF"),
        ("projector", r"is a vision projector \(mmproj\)"),
        (TINY_SIDECAR, "is an MTP sidecar"),
        ("x" * 5000, "neither a file nor a known model"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_mistakes_are_named_without_the_network(hub, tmp_path, monkeypatch, reference, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    gguf_edit.write(tmp_path / "projector", {"general.architecture": "clip"}, {})
    with pytest.raises(ModelError, match=message):
        resolve_model(reference, tmp_path)
    assert hub.requests == []


@pytest.mark.parametrize("place", ["Q8_0/mtp-a.gguf", "mtp-a.gguf", "MTP/head.gguf", "Q8_0/MTP/mtp-a.gguf"])
def test_a_sidecar_is_found_before_links_are_resolved(tmp_path, monkeypatch, place):
    blob = write_flash_next(tmp_path / "blobs" / "a", head="shared", **SMALL)
    trunk, sidecar = tmp_path / "snapshot" / "Q8_0" / "a.gguf", tmp_path / "snapshot" / place
    for link, target in ((trunk, blob), (sidecar, sidecar_path(blob))):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    monkeypatch.chdir(trunk.parent)
    assert find_sidecar(open_gguf("a.gguf")).path == sidecar


def test_each_model_in_a_folder_gets_its_own_sidecar(tmp_path, reporter, events):
    sizes = {"a": {}, "b": {"experts": 6}, "c": {"vocabulary": 300}, "a-tuned": {"seed": 1}}
    trunks = [write_flash_next(tmp_path / f"{name}.gguf", **SMALL, **own) for name, own in sizes.items()]
    for trunk in trunks:
        assert find_sidecar(open_gguf(trunk), reporter).path == sidecar_path(trunk)
    assert find_sidecar(open_gguf(write_llama(tmp_path / "llama.gguf")), reporter) is None
    assert events == []


def test_foreign_and_damaged_sidecars_are_passed_over_with_a_note(tmp_path, reporter, events):
    trunk = open_gguf(write_flash_next(tmp_path / "a.gguf", head="none", **SMALL))
    shutil.copy(TINY_SIDECAR, tmp_path / "mtp-foreign.gguf")
    (tmp_path / "mtp-half.gguf").write_bytes(TINY_SIDECAR.read_bytes()[:100_000])
    assert find_sidecar(trunk, reporter) is None
    assert "embedding_length is 256, but a.gguf has 32" in events[0] and "truncated" in events[1]


def test_a_head_inside_the_file_wins_and_a_merely_declared_one_does_not(tmp_path):
    trunk = write_flash_next(tmp_path / "a.gguf", **SMALL)
    inside = resolve_model(write_flash_next(tmp_path / "b.gguf", head="inside", **SMALL), tmp_path)
    assert find_sidecar(inside.model) is None
    gguf_edit.rewrite(trunk, trunk, {"qwen4exp.nextn_predict_layers": 1, "qwen4exp.block_count": 3})
    assert find_sidecar(open_gguf(trunk)).path == sidecar_path(trunk)


def test_drafts(tmp_path):
    assert resolve_draft(TINY_SIDECAR, open_gguf(TINY), tmp_path).is_sidecar
    assert not resolve_draft("flash-next:tiny", open_gguf(TINY), tmp_path).is_sidecar
    with pytest.raises(ModelError, match="head of another model: its architecture is qwen4exp"):
        resolve_draft(TINY_SIDECAR, open_gguf(write_llama(tmp_path / "a.gguf")), tmp_path)

"""Finding, fetching, converting and deleting a model's vision tower."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.resolve import pull_model, resolve_model
from hipfire_cli.loading.files import find_files
from hipfire_cli.reporter import SILENT
from hipfire_cli.resident.process import _file_stamp
from hipfire_cli.settings import LoadConfig
from hipfire_cli.weights.checksum import record_path
from hipfire_cli.weights.convert import tower_path
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.tower_file import preference
from tests.hub.test_convert import CONFIG, TOKENIZER, WEIGHTS
from tests.support import gguf_edit
from tests.support.random_models import write_llama

WIDTH = 64


def write_tower(path, width=WIDTH, value=0, sees=True):
    keys = {
        "general.architecture": "clip",
        "clip.has_vision_encoder": sees,
        "clip.vision.projection_dim": width,
    }
    return gguf_edit.write(path, keys, {"v.post_ln.weight": gguf_edit.pack(np.full(64, value))})


@pytest.fixture
def model(tmp_path):
    (tmp_path / "own").mkdir()
    return write_llama(tmp_path / "own" / "coder-Q8_0.gguf", hidden=WIDTH, layers=1)


@pytest.fixture
def found(tmp_path):
    def find(name, reporter=SILENT, **flags):
        files = find_files(LoadConfig(model=name, home=tmp_path / "home", **flags), reporter)
        assert files.tower not in files.models
        return files.tower and files.tower.path

    return find


def test_a_matching_name_comes_first_and_then_the_precision():
    ends = "coder-7b-f32", "coder-F16", "model-f16", "BF16", "Q8_0", "F32", "Q4_0", "other-F16"
    names = [f"mmproj-{end}.gguf" for end in ends]
    ranks = [preference(name, "Coder-7B-Q4_K_M.gguf") for name in names]
    assert ranks == sorted(set(ranks))


def test_one_beside_the_model_is_found_if_it_fits(model, found, reporter, events):
    write_tower(model.with_name("mmproj-coder-F16.gguf"), width=32)
    assert found(model, reporter) is None and events == []
    model.with_name("mmproj-F16.gguf").write_bytes(b"GGUF")
    assert found(model, reporter) is None and "Passed over a vision tower" in events.pop()
    fitting = write_tower(model.with_name("mmproj-F32.gguf"))
    assert found(model, reporter) == fitting and events == []
    assert found(model, mmproj="off") is None


def test_a_named_one_must_be_a_tower(model, found, tmp_path):
    named = write_tower(tmp_path / "eyes.gguf")
    assert found(model, mmproj=named) == named
    deaf = write_tower(tmp_path / "ears.gguf", sees=False)
    for path, cause in {
        model: "not a vision tower",
        deaf: "no vision encoder",
        "gone": "no such file",
    }.items():
        with pytest.raises(ModelError, match=cause):
            found(model, mmproj=path)
    with pytest.raises(ModelError, match="and this with --mmproj"):
        found(named)


def test_a_card_names_one_from_its_own_folder(model, found, tmp_path):
    (cards := tmp_path / "home" / "cards").mkdir(parents=True)
    write_tower(model.with_name("mmproj-F16.gguf"))
    for value, expected in {"eyes.gguf": write_tower(cards / "eyes.gguf"), "off": None}.items():
        (cards / f"{value[:3]}.toml").write_text(
            f'mmproj = "{value}"\n[source]\nfile = "{model.as_posix()}"\n', "utf-8"
        )
        assert found(value[:3]) == expected


def test_a_resident_model_notices_another_tower(model, open_engine):
    engine = open_engine(model, context=64)
    stamps = [_file_stamp(engine)]
    for value in 1, 2:
        os.utime(write_tower(model.with_name("mmproj-F16.gguf"), value=value), (value, value))
        stamps.append(_file_stamp(engine))
    assert stamps[0] != stamps[1] != stamps[2] == _file_stamp(engine)


@pytest.fixture
def uploaded(hub, model, tmp_path):
    towers = {"F16": 32, "BF16": WIDTH, "F32": WIDTH}
    hub.repositories["owner/sees"] = {
        "Q8_0/m-Q8_0.gguf": model.read_bytes(),
        "m-Q4_0.gguf": model.read_bytes() + bytes(32),
        **{
            f"mmproj-{name}.gguf": write_tower(tmp_path / name, width, len(name)).read_bytes()
            for name, width in towers.items()
        },
    }
    return hub.repositories["owner/sees"]


def stored_towers():
    return [path.name for path in Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/mmproj*")]


def test_it_is_planned_fetched_counted_and_goes_with_the_last_model(hipfire, uploaded, found, monkeypatch):
    size = len(uploaded["mmproj-BF16.gguf"])
    whole = len(uploaded["Q8_0/m-Q8_0.gguf"]) + size
    (plan,) = hipfire("pull", "owner/sees:Q8_0", "--dry-run", "--json").json["files"]
    assert (plan["tower_bytes"], plan["download_bytes"]) == (size, whole)
    assert found("owner/sees:Q4_0", mmproj="off") is None and stored_towers() == []
    tower = found("owner/sees:Q8_0")
    assert stored_towers() == [tower.name] == ["mmproj-BF16.gguf"]
    pulled = hipfire("pull", "owner/sees:Q8_0", "--json").json
    assert (pulled["tower"], pulled["bytes"]) == (str(tower), whole)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert found("owner/sees:Q4_0") == tower
    assert {row["name"]: row["bytes"] for row in hipfire("list", "--json").json["models"]}[
        "owner/sees:Q8_0"
    ] == whole
    assert hipfire("rm", "owner/sees:Q4_0").status == 0 and tower.exists()
    assert hipfire("rm", "owner/sees:Q8_0", "--json").json["removed"][0]["freed_bytes"] == whole
    assert stored_towers() == []


def test_pull_repairs_and_updates_it(hub, uploaded, found, tmp_path, reporter, events):
    tower = found("owner/sees")
    for damaged in tower.read_bytes()[:-1] + b"!", bytes(tower.stat().st_size):
        tower.write_bytes(damaged)
        os.utime(tower, (2**32, 2**32))
        assert found("owner/sees", reporter) is None and "`hipfire pull` repairs it" in events[-1]
        pull_model("owner/sees", tmp_path / "home")
        assert found("owner/sees").read_bytes() == uploaded[tower.name]
    hub.commit, uploaded[tower.name] = "2" * 40, write_tower(tmp_path / "new", value=9).read_bytes()
    pull_model("owner/sees", tmp_path / "home")
    assert found("owner/sees").read_bytes() == uploaded[tower.name] and stored_towers() == [tower.name]


def test_a_failed_download_of_it_leaves_a_model_for_text(hub, uploaded, found, reporter, events):
    hub.on_download = lambda name, start, body: body[:-1] + b"!" if "mmproj" in name else body
    assert found("owner/sees", reporter) is None
    assert any("vision tower was not fetched" in event for event in events)
    with pytest.raises(ModelError, match="is a vision projector"):
        found("hf://owner/sees/mmproj-F32.gguf")


@pytest.fixture
def checkpoint(hub):
    layers = {
        "embeddings.patch_embedding": (32, 3, 4, 4),
        "post_layernorm": (32,),
        **{f"encoder.layers.0.layer_norm{number}": (32,) for number in (1, 2)},
        **{f"encoder.layers.0.self_attn.{part}_proj": (32, 32) for part in ("q", "k", "v", "out")},
        **{f"encoder.layers.0.mlp.fc{number}": (32, 32) for number in (1, 2)},
    }
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": (32,) for name in layers} | {"embeddings.position_embedding.weight": (4, 32)}
    weights = {f"model.vision_model.{name}": np.ones(shape, np.float32) for name, shape in shapes.items()}
    weights["model.connector.modality_projection.proj.weight"] = np.ones((32, 128), np.float32)
    weights |= {name.replace("model.", "model.text_model."): values for name, values in WEIGHTS.items()}
    described = {
        "config": {
            "model_type": "idefics3",
            "text_config": CONFIG,
            "vision_config": {"num_hidden_layers": 1},
        },
        "tokenizer": TOKENIZER,
        "tokenizer_config": {"eos_token": "<end>"},
        "chat_template": {"chat_template": "hello"},
        "preprocessor_config": {"size": {"longest_edge": 24}},
    }
    files = {f"{name}.json": json.dumps(content).encode() for name, content in described.items()}
    hub.repositories["owner/vlm"] = files | {"model.safetensors": safetensors.numpy.save(weights)}
    hub.repositories["owner/text"] = files | {
        "config.json": json.dumps(CONFIG).encode(),
        "model.safetensors": safetensors.numpy.save(WEIGHTS),
    }


def test_a_conversion_has_its_own_and_no_other_s(hipfire, checkpoint, found, tmp_path):
    (plan,) = hipfire("pull", "owner/vlm", "--dry-run", "--json").json["files"]
    tower, text = found("owner/vlm"), resolve_model("owner/vlm", tmp_path / "home").model
    assert (plan["bytes"], plan["tower_bytes"]) == (text.path.stat().st_size, tower.stat().st_size)
    assert (text.architecture, text.metadata.string("tokenizer.chat_template")) == ("llama", "hello")
    assert open_gguf(tower).metadata.integer("clip.vision.preproc_image_size") == 24
    assert found("owner/text") is None
    listed = [row["name"] for row in hipfire("list", "--json").json["models"] if row["repository"]]
    assert listed == ["owner/text:Q8_0", "owner/vlm:Q8_0"]
    del text  # which has its file mapped
    assert hipfire("rm", "owner/vlm", "owner/text").status == 0
    assert not (tower.exists() or record_path(tower).exists() or any(Path(constants.HF_HUB_CACHE).glob("m*")))


def test_pull_converts_a_damaged_one_again_alone(checkpoint, found, tmp_path, reporter, events, monkeypatch):
    text = resolve_model("owner/vlm", tmp_path / "home").model.path
    tower, written = tower_path(text), text.stat().st_mtime_ns
    good = tower.read_bytes()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for damage in lambda: tower.write_bytes(good[:-1] + b"!"), tower.unlink:
        damage()
        assert found("owner/vlm", reporter) is None and "`hipfire pull` repairs it" in events.pop()
        pull_model("owner/vlm", tmp_path / "home")
        assert (found("owner/vlm").read_bytes(), text.stat().st_mtime_ns) == (good, written)

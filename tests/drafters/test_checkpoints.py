"""Every form of a drafter gives the same drafts, and one that would run wrongly is refused."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ModelError
from hipfire_cli.settings import Settings
from tests.support.random_drafters import read, save, write_drafter, write_gguf
from tests.support.random_models import write_llama

DRAFTED = list(range(3, 512, 2))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("target") / "model.gguf", layers=6)


@pytest.fixture
def drafts(target, tmp_path):
    def run(draft):
        lines, settings = [], Settings(home=tmp_path / "home")
        with Engine(target, device="cpu", draft=draft, context=64, settings=settings) as engine:
            engine.trace = lambda line: lines.append(re.sub(r"[\d.]+ ms", "", line).split())
            options = Options(raw=True, temperature=0, max_tokens=8, ignore_eos=True, fixed_depth=True)
            engine.generate("one two three", options).result()
        return lines

    return run


def flat(config, architecture):
    layer = dict(config["transformer_layer_config"])
    return layer | {
        "architectures": [architecture],
        "rope_theta": layer.pop("rope_parameters")["rope_theta"],
        "rope_parameters": None,
    }


def left_layers(config):
    return [
        layer - 1
        for layer in config.get("aux_hidden_state_layer_ids") or config["eagle_aux_hidden_state_layer_ids"]
    ]


@pytest.mark.parametrize(("kind", "name"), [("dflash", "DFlashDraftModel"), ("dflash2", "DFlash2DraftModel")])
def test_z_lab_s_layout(drafts, target, tmp_path, kind, name):
    window = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention"] * 2}
    folder = write_drafter(tmp_path / "a", target, kind, layer_config=window)
    config, weights = read(folder)
    nested = {"target_layer_ids": left_layers(config), "mask_token_id": 511, "selector_top_k": 12}
    theirs = flat(config, name) | {"block_size": 6, "dflash_config": nested, "num_target_layers": 6}
    theirs |= {"is_causal": False} if kind == "dflash2" else {}
    assert drafts(save(tmp_path / "b", theirs, weights)) == drafts(folder)


@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle3"])
def test_deepseek_s_layout(drafts, target, tmp_path, kind):
    folder = write_drafter(
        tmp_path / "a", target, kind, sample_from_anchor=True, layer_config={"model_type": "qwen3"}
    )
    config, weights = read(folder)
    theirs = flat(config, "Qwen3Eagle3Model" if kind == "eagle3" else "Qwen3DSparkModel")
    theirs |= {"target_layer_ids": left_layers(config), "block_size": 6, "mask_token_id": 511}
    assert drafts(save(tmp_path / "b", theirs, weights)) == drafts(folder)


def test_the_original_eagle_s_layout_in_bfloat16_shards(drafts, target, tmp_path):
    settings = {"drafted": DRAFTED, "eagle_aux_hidden_state_layer_ids": [2, 3, 3]}
    config, weights = read(write_drafter(tmp_path / "a", target, "eagle3", **settings))
    rounded = {
        name: w.astype(ml_dtypes.bfloat16) if w.dtype == np.float32 else w for name, w in weights.items()
    }
    (theirs := tmp_path / "b").mkdir()
    (theirs / "config.json").write_text(
        json.dumps(flat(config, "LlamaForCausalLM") | {"draft_vocab_size": 255})
    )
    for shard in 0, 1:
        part = {name.replace("layers.0.", "midlayer."): w for name, w in list(rounded.items())[shard::2]}
        save_file(part, theirs / f"model-0000{shard + 1}-of-00002.safetensors")
    assert drafts(theirs) == drafts(save(tmp_path / "a", config, rounded))


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dflash2", "dspark"])
def test_gguf(drafts, target, tmp_path, kind):
    folder = write_drafter(tmp_path / "a", target, kind, drafted=DRAFTED)
    path = write_gguf(tmp_path / "drafter.gguf", folder)
    assert drafts(path) == drafts(folder)


@pytest.mark.parametrize(
    ("changes", "added", "complaint"),
    [
        ({"markov_head_type": "rnn"}, {}, "markov_head_type is 'rnn'"),
        ({"attention_value_scale": 0.7}, {}, "value_scale = 0.7 is not supported"),
        ({"hidden_act": "gelu"}, {}, "hidden_activation"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, "longrope"),
        ({"hidden_size": None}, {}, "embedding_length is missing"),
        ({"head_dim": 80}, {}, "64, 128, 256 or 512"),
        ({"mask_token_id": 512}, {}, "mask token, 512"),
        ({"num_target_layers": 36}, {}, "layer count is 36, but this model's is 6"),
        ({"aux_hidden_state_layer_ids": ["a"]}, {}, "must be a list of integers"),
        ({"dflash_config": 3}, {}, "cannot use"),
        ({}, {"layers.0.self_attn.sinks": np.ones(2, np.float32)}, "has the tensor blk.0.self_attn.sinks"),
        ({}, {"fc.weight": np.full((128, 384), np.nan, np.float32)}, "fc.weight holds a NaN"),
        ({}, {"fc.weight": np.ones((128, 384), np.int8)}, "fc.weight is I8"),
        ({}, {"d2t": np.full(255, 400)}, "d2t must be I64 token ids below 512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_run_wrongly_is_refused(drafts, target, tmp_path, changes, added, complaint):
    config, weights = read(write_drafter(tmp_path, target, "dspark", drafted=DRAFTED))
    config["transformer_layer_config"] |= changes
    with pytest.raises(ModelError, match=complaint):
        drafts(save(tmp_path, config, weights | added))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("model.safetensors", lambda data: data[:-9], "cannot read .*model.safetensors"),
        ("model.safetensors", None, "no model.safetensors"),
        ("config.json", lambda data: data[:-9], "cannot read .*config.json"),
        ("mask_embedding.pt", lambda data: b"", "converted to GGUF"),
    ],
)
def test_a_damaged_folder_is_named(drafts, target, tmp_path, name, content, complaint):
    path = write_drafter(tmp_path / "a", target, "dflash") / name
    path.write_bytes(content(path.read_bytes() if path.exists() else b"")) if content else path.unlink()
    with pytest.raises(ModelError, match=complaint):
        drafts(path.parent)

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from hipfire_cli.errors import ModelError
from hipfire_cli.families.registry import FAMILIES
from hipfire_cli.hub.resolve import resolve_model
from hipfire_cli.reporter import Reporter
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.convert import FORMAT_VERSION, FORMAT_VERSION_KEY
from hipfire_cli.weights.hf_checkpoint import GGUF_ONLY
from tests.support import gguf_edit

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
    "vocab_size": 5,
}
TOKENIZER = {
    "normalizer": None,
    "pre_tokenizer": {"type": "ByteLevel"},
    "added_tokens": [{"id": 3, "content": "<end>", "special": True}],
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
}
SHAPES = {
    "model.embed_tokens": (5, 32),
    "lm_head": (5, 32),
    "model.norm": (32,),
    **{f"model.layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")},
    **{f"model.layers.0.self_attn.{name}_proj": (128 if name in "kv" else 256, 32) for name in "qkv"},
    "model.layers.0.self_attn.o_proj": (32, 256),
    **{f"model.layers.0.mlp.{name}_proj": (40, 32) for name in ("gate", "up")},
    "model.layers.0.mlp.down_proj": (32, 40),
}
WEIGHTS = {
    f"{name}.weight": np.random.default_rng(seed).normal(size=shape).astype(ml_dtypes.bfloat16)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


@pytest.fixture
def files(hub):
    hub.repositories["owner/dense"] = {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
        "tokenizer_config.json": json.dumps({"eos_token": "<end>", "chat_template": "hello"}).encode(),
        "model.safetensors": safetensors.numpy.save(WEIGHTS),
    }
    return hub.repositories["owner/dense"]


def test_conversion(files, tmp_path):
    model = resolve_model("owner/dense", tmp_path).model
    types = [model.tensors[f"blk.0.{name}.weight"].type.name for name in ("ffn_up", "ffn_down", "ffn_norm")]
    assert types == ["Q8_0", "F16", "F32"]
    assert model.metadata.number("llama.rope.freq_base") == 1000

    paired = [row for first in range(32) for row in (first, first + 32)]
    for name, order in {"q": paired, "k": paired, "v": list(range(64))}.items():
        source = WEIGHTS[f"model.layers.0.self_attn.{name}_proj.weight"].astype(np.float32)
        stored = model.tensors[f"blk.0.attn_{name}.weight"].floats()
        np.testing.assert_allclose(
            stored.reshape(-1, 64, 32), source.reshape(-1, 64, 32)[:, order], atol=0.02
        )

    tokenizer = Tokenizer.from_metadata(model.metadata)
    assert (tokenizer.encode("aba<end>"), tokenizer.stop_ids, tokenizer.decode([4])) == ([2, 0, 3], {3}, "")


def test_it_is_made_once_and_again_only_if_stale_or_damaged(files, hub, tmp_path, reporter, events):
    path = resolve_model("owner/dense", tmp_path).model.path
    good = path.read_bytes()
    hub.requests.clear()
    resolve_model("owner/dense", tmp_path, reporter)
    assert events == []
    gguf_edit.rewrite(path, path, {FORMAT_VERSION_KEY: FORMAT_VERSION - 1})
    assert resolve_model("owner/dense", tmp_path).model.path.read_bytes() == good
    os.truncate(path, len(good) // 2)
    assert resolve_model("owner/dense", tmp_path).model.path.read_bytes() == good
    assert hub.requests == []


def test_an_interrupted_conversion_leaves_no_model(files, tmp_path):
    def interrupt(label, done, total):
        if label.startswith("Converting") and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve_model("owner/dense", tmp_path, Reporter(progress=interrupt))
    assert {path.suffix for path in (tmp_path / "models" / "owner").iterdir()} <= {".lock"}


def test_another_family_is_refused_before_its_weights_are_fetched(files, hub, tmp_path):
    files["config.json"] = json.dumps(CONFIG | {"model_type": "gpt2"}).encode()
    with pytest.raises(ModelError, match="its model_type is 'gpt2'"):
        resolve_model("owner/dense", tmp_path)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"junk", "cannot convert"),
        ("tokenizer.json", b"{", r"cannot read .*tokenizer\.json"),
        ("config.json", b'{"model_type": "llama"}', "lacks 'num_attention_heads'"),
        ("config.json", b'{"text_config": 3}', r"cannot read .*config\.json"),
        (
            "config.json",
            b'{"text_config": {"rope_parameters": {"rope_type": "yarn"}}}',
            "rope_type is 'yarn'",
        ),
        ("config.json", b'{"model_type": "qwen3_5_moe"}', "model_type is 'qwen3_5_moe'"),
        ("config.json", json.dumps(CONFIG | {"model_type": "qwen3"}).encode(), r"lacks .*self_attn\.q_norm"),
        ("tokenizer.json", b'{"pre_tokenizer": {"type": "Metaspace"}}', r"\(Metaspace\) is not supported"),
        (
            "tokenizer.json",
            json.dumps(TOKENIZER | {"model": {"ignore_merges": True}}).encode(),
            r"\(ByteLevel, ignore_merges\) is not supported",
        ),
    ],
)
def test_a_faulty_checkpoint(files, tmp_path, name, content, message):
    files[name] = content
    with pytest.raises(ModelError, match=message):
        resolve_model("owner/dense", tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "granitemoeshared"}, "model_type is 'granitemoeshared'"),
        ({"model_type": "granitemoe", "shared_intermediate_size": 64}, "shared_intermediate_size is 64"),
        ({"model_type": "granite", "residual_multiplier": 0}, "residual_multiplier is 0"),
        ({"model_type": "smollm3", "no_rope_layers": []}, "no_rope_layers has 0 flags for 1 layers"),
        ({"model_type": "smollm3", "layer_types": ["sliding_attention"]}, "its layer_types is"),
    ],
)
def test_a_config_that_would_convert_to_another_model(files, tmp_path, changes, message):
    files["config.json"] = json.dumps(CONFIG | changes).encode()
    with pytest.raises(ModelError, match=message):
        resolve_model("owner/dense", tmp_path)


def test_a_home_that_cannot_be_written(files, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match="HIPFIRE_HOME"):
        resolve_model("owner/dense", tmp_path / "file")


@pytest.mark.parametrize(
    ("changes", "runs"),
    [
        ({"model_type": "phi3"}, False),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, False),
        ({"hidden_act": "gelu"}, False),
        ({"rope_scaling": {"type": "longrope"}}, False),
        ({"model_type": "qwen2", "use_sliding_window": True}, False),
        ({"model_type": "qwen2"}, True),
        ({"model_type": "gemma4_text", "layer_types": ["sliding_attention"]}, True),
        ({"rope_scaling": {"rope_type": "llama3"}}, True),
        ({"quantization_config": {"bits": 4}}, True),
    ],
    ids=str,
)
def test_a_gguf_is_advised_only_if_it_would_run(hipfire, files, tmp_path, changes, runs):
    files["config.json"] = json.dumps(CONFIG | changes).encode()
    (folder := tmp_path / "checkpoint").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for message in hipfire("pull", "owner/dense").err, hipfire("run", "-m", folder, "hi").err:
        assert ("Use a GGUF" in message, "hipfire list --all" in message) == (runs, not runs)


def test_every_advised_architecture_is_a_family():
    assert set(GGUF_ONLY.values()) <= FAMILIES.keys()

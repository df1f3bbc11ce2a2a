"""A random model is taken apart into a checkpoint as transformers stores it. Converting must give it back."""

import json

import numpy as np
import pytest
import safetensors.numpy

from hipfire_cli.text.pre_tokenizers import PRE_TOKENIZERS
from hipfire_cli.weights.convert import convert
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.hf_checkpoint import weight_files
from tests.support.passes import load
from tests.support.random_models import write_llama, write_qwen35

SIZES = {"hidden": 64, "layers": 2, "vocabulary": 262}
HYBRID = {"attention_interval": 2, "delta_head_size": 64, "delta_value_heads": 6, "merged": False}
CONFIG = {
    "hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6,
    "vocab_size": 262, "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
}  # fmt: skip
HYBRID_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 64,
    "linear_value_head_dim": 64, "mtp_num_hidden_layers": 1,
}  # fmt: skip
RENAMES = {
    "blk.2.nextn.eh_proj": "mtp.fc", "blk.2.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.2.nextn.hnorm": "mtp.pre_fc_norm_hidden", "blk.2.nextn.shared_head_norm": "mtp.norm",
    "blk.2": "mtp.layers.0", "blk": "model.layers", "token_embd": "model.embed_tokens",
    "output_norm": "model.norm", "attn_output": "self_attn.o_proj", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm", "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z", "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b", "ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_out": "linear_attn.out_proj", "ssm_": "linear_attn.",
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}.": f"self_attn.{part}_proj." for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}  # fmt: skip
GROUPED = [0, 2, 4, 1, 3, 5]  # the value heads of key head 0, then those of key head 1


def grouped(rows):
    return rows.reshape(6, -1)[GROUPED].reshape(rows.shape)


def stored(name, values, hybrid):
    if "ssm_out" in name:
        return grouped(values.T).T
    if "qkv" in name or "conv1d" in name:
        values = np.concatenate([values[:256], grouped(values[256:])])
        return values[:, None] if "conv1d" in name else values
    if "norm" in name:
        return values - (hybrid and "ssm" not in name)
    if "ssm" in name or "attn_gate" in name:
        return grouped(np.log(-values) if name.endswith("ssm_a") else values)
    return values


def write_checkpoint(folder, model, config, pre_tokenizer):
    hybrid, weights = model.architecture == "qwen35", {}
    for name, tensor in model.tensors.items():
        values = np.ascontiguousarray(stored(name, tensor.floats(), hybrid))
        for ours, theirs in RENAMES.items():
            name = name.replace(ours, theirs)
        weights[name.replace("model.", "model.language_model.") if hybrid else name] = values
    for shard in range(2):
        part = dict(list(weights.items())[shard::2])
        safetensors.numpy.save_file(part, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    pattern = PRE_TOKENIZERS[pre_tokenizer].patterns[0]
    split = {"type": "Split", "pattern": {"Regex": pattern.replace(r"[\p{L}]", r"\p{L}")}}
    tokenizer = {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]},
        "added_tokens": [],
        "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    }
    for name, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": {}}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text("hello")


@pytest.mark.parametrize("family", ["qwen3", "qwen35", "qwen35 without its head"])
def test_conversion_gives_the_model_back(cpu, tmp_path, family):
    if family == "qwen3":
        path, pre_tokenizer = write_llama(tmp_path / "model.gguf", "qwen3", tied=True, **SIZES), "qwen2"
        config = CONFIG | {"model_type": "qwen3", "tie_word_embeddings": True}
    else:
        head = "inside" if family == "qwen35" else "none"
        path, pre_tokenizer = write_qwen35(tmp_path / "model.gguf", head=head, **SIZES, **HYBRID), "qwen35"
        config = {"model_type": "qwen3_5", "text_config": CONFIG | HYBRID_CONFIG}
    model, target = open_gguf(path), tmp_path / "converted.gguf"
    write_checkpoint(tmp_path, model, config, pre_tokenizer)
    convert(tmp_path, target, "name")

    converted = open_gguf(target)
    assert converted.tensors.keys() == model.tensors.keys()
    for name, tensor in model.tensors.items():
        np.testing.assert_allclose(converted.tensors[name].floats(), tensor.floats(), atol=3e-3, err_msg=name)
    ours, theirs = (file.metadata.scoped(model.architecture) for file in (converted, model))
    for key in set(theirs.keys()) - {"full_attention_interval", "rope.dimension_sections"}:
        assert np.array_equal(ours.value(key), theirs.value(key)), key
    text = converted.metadata.scoped("tokenizer")
    assert (text.string("ggml.pre"), text.string("chat_template")) == (pre_tokenizer, "hello")
    assert bool(load(cpu, target).mtp) == (family == "qwen35")


def test_shards_count_only_when_all_are_there():
    shards = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert weight_files(["model.safetensors.index.json", *shards]) == shards
    assert weight_files(shards[:1]) == []

"""Small random checkpoints that transformers has saved, converted to a model and its tower."""

import json

import numpy as np
import pytest

from hipfire_cli.weights.checksum import record_checksum
from hipfire_cli.weights.convert import convert, is_converted, may_lack_tower, tower_path
from hipfire_cli.weights.gguf_file import open_gguf
from tests.hub.test_convert import TOKENIZER
from tests.support import gguf_edit
from tests.weights.test_convert_qwen import CONFIG, HYBRID_CONFIG

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VISION = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}


def converted(model, folder):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.uniform_(-1, 1)
    model.save_pretrained(folder)
    for name, content in {"tokenizer": TOKENIZER, "tokenizer_config": {}}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    convert(folder, target := folder / "model.gguf", "name")
    return target


def assert_holds(tower, layers, others):
    expected = others | {
        f"{name}.{part}": getattr(layer, part)
        for name, layer in layers.items()
        for part in ("weight", "bias")
    }
    assert tower.tensors.keys() == expected.keys()
    for name, values in expected.items():
        tensor, is_matrix = tower.tensors[name], values.ndim == 2 and "embd" not in name
        assert tensor.type.name == (("F16" if values.shape[1] % 32 else "Q8_0") if is_matrix else "F32"), name
        assert tensor.shape == values.shape
        np.testing.assert_allclose(tensor.floats(), values.detach(), atol=5e-3 * is_matrix, err_msg=name)


def test_smolvlm(tmp_path):
    vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    config = transformers.Idefics3Config(text_config=dict(CONFIG), vision_config=vision, pad_token_id=0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    target, siglip = converted(model, tmp_path), model.model.vision_model
    tower, block = open_gguf(tower_path(target)), siglip.encoder.layers[0]
    layers = {
        "v.patch_embd": siglip.embeddings.patch_embedding, "v.post_ln": siglip.post_layernorm,
        "v.blk.0.ln1": block.layer_norm1, "v.blk.0.ln2": block.layer_norm2,
        "v.blk.0.ffn_up": block.mlp.fc1, "v.blk.0.ffn_down": block.mlp.fc2,
        **{f"v.blk.0.attn_{x}": getattr(block.self_attn, f"{x}_proj") for x in ("q", "k", "v", "out")},
    }  # fmt: skip
    others = {
        "v.position_embd.weight": siglip.embeddings.position_embedding.weight,
        "mm.model.fc.weight": model.model.connector.modality_projection.proj.weight,
    }
    assert_holds(tower, layers, others)
    assert tower.metadata.string("clip.projector_type") == "idefics3"
    output = open_gguf(target).tensors["output.weight"].floats()
    np.testing.assert_allclose(output, model.lm_head.weight.detach(), atol=5e-3)


def test_qwen_and_a_conversion_of_it_from_before_towers(tmp_path):
    vision = VISION | {"depth": 1, "num_heads": 2, "num_position_embeddings": 9, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=CONFIG | HYBRID_CONFIG, vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    target, visual = converted(model, tmp_path), model.model.visual

    keys, tensors = gguf_edit.read(target)
    del keys["hipfire.has_tower"]
    gguf_edit.write(tmp_path / "old", keys, tensors).replace(target)
    record_checksum(target, target)
    tower_path(target).unlink()
    old = target.read_bytes()
    assert is_converted(target) and may_lack_tower(target)
    convert(tmp_path, target, "name")
    assert target.read_bytes() == old and not may_lack_tower(target)

    tower, block, patches = open_gguf(tower_path(target)), visual.blocks[0], visual.patch_embed.proj
    layers = {
        "v.blk.0.ln1": block.norm1, "v.blk.0.attn_qkv": block.attn.qkv, "v.blk.0.attn_out": block.attn.proj,
        "v.blk.0.ln2": block.norm2, "v.blk.0.ffn_up": block.mlp.linear_fc1,
        "v.blk.0.ffn_down": block.mlp.linear_fc2, "v.post_ln": visual.merger.norm,
        "mm.0": visual.merger.linear_fc1, "mm.2": visual.merger.linear_fc2,
    }  # fmt: skip
    others = {
        "v.patch_embd.weight": patches.weight[:, :, 0],
        "v.patch_embd.weight.1": patches.weight[:, :, 1],
        "v.patch_embd.bias": patches.bias,
        "v.position_embd.weight": visual.pos_embed.weight,
    }
    assert_holds(tower, layers, others)
    sizes = tower.metadata.scoped("clip.vision")
    assert [sizes.integer(key) for key in ("image_size", "projection_dim", "spatial_merge_size")] == [
        12,
        64,
        2,
    ]

"""Small random models with a vision tower, which transformers runs, and their two GGUF files."""

import io
import re
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from hipfire_cli.weights.tensor import F32
from tests.support import gguf_edit
from tests.support import transformers_models as text_models
from tests.support.random_metadata import flash_next_keys, hybrid_keys, model_metadata, tokenizer_keys
from tests.support.random_models import FlashNext, Qwen35, write_flash_next
from tests.support.transformers_models import FULL, SLIDING, VOCABULARY, libraries, randomised

QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
MARKUP = [*re.findall("<.*?>", QWEN), "<|image>", "<|image|>", "<image|>", "<image>", "<global-img>"]
MARKUP += ["<fake_token_around_image>", *(f"<row_{y}_col_{x}>" for y in (1, 2) for x in (1, 2))]
IDS = {token: VOCABULARY - len(MARKUP) + at for at, token in enumerate(MARKUP)}
GEMMA_TOKENS, TILE = 12, 64
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_HYBRID = {"hidden": 64, "layers": 2, "attention_interval": 2, "heads": 2, "kv_heads": 1, "rope_base": 100}
_HYBRID |= {"delta_key_heads": 1, "delta_value_heads": 2, "delta_head_size": 64, "rope_dimensions": 16}
_FLASH_NEXT = FlashNext(
    **_HYBRID, experts=2, expert_width=32, shared_width=32, streams=2, indexer_head_size=64,
    indexer_budget=16, ple_layers=(0,), ple_heads_per_ngram=1,
)  # fmt: skip

# Patterns of transformers' names, and what each becomes, in turn.
_TEXT_NAMES = {
    r"^(model\.)?(language_model\.)?": "", r"layers\.": "blk.", "embed_tokens": "token_embd",
    "lm_head": "output", r"^norm\.": "output_norm.", "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm", r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate", r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.in_proj_a": "ssm_alpha", r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias", r"linear_attn\.out_proj": "ssm_out", r"linear_attn\.": "ssm_",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm", r"self_attn\.indexer": "indexer",
    r"self_attn\.o_proj": "attn_output", r"self_attn\.(.)_proj": r"attn_\1", r"self_attn\.": "attn_",
    r"mlp\.gate\.": "ffn_gate_inp.", r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps.weight", r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.(\w+)_proj": r"ffn_\1", r".*\.ngram_embedding": "per_layer_token_embd",
    r"ple\.(\w+)_proj": r"ple_\1", r"ple\.": "ple_", r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_", r"hyper_connection_mixer\.": "output_hc_", "_hc_norm": "_norm",
    "_input_mix_weight": "", "block_inject_weight": "inject",
}  # fmt: skip
_TOWER_NAMES = {
    r"^model\.(visual|vision_model|vision_tower|embed_vision|connector)\.": "",
    r"\.linear\.weight": ".weight", r"^(blocks|encoder\.layers)": "v.blk",
    r"merger\.norm|post_layernorm": "v.post_ln", r"merger\.linear_fc1": "mm.0", r"merger\.linear_fc2": "mm.2",
    r"\.(layer_)?norm(\d)": r".ln\2", "input_layernorm": "ln1", "pre_feedforward_layernorm": "ln2",
    "post_attention_layernorm": "attn_post_norm", "post_feedforward_layernorm": "ffn_post_norm",
    r"attn\.proj|self_attn\.o(ut)?_proj": "attn_out", r"(self_)?attn\.(qkv|._norm|.)(_proj)?": r"attn_\2",
    r"mlp\.(linear_)?fc1": "ffn_up", r"mlp\.(linear_)?fc2": "ffn_down", r"mlp\.(\w+)_proj": r"ffn_\1",
    "^std_": "v.std_",
    r"patch_embed\.proj|embeddings\.patch_embedding|patch_embedder\.input_proj|patch_dense": "v.patch_embd",
    r"^(pos_embed|embeddings\.position_embed|patch_embedder\.position_embed).*": "v.position_embd.weight",
    r"modality_projection\.proj": "mm.model.fc", r".*embedding_projection": "mm.input_projection",
    "patch_ln": "v.patch_norm.", "pos_norm": "v.patch_norm.3",
}  # fmt: skip


class Seeing(NamedTuple):
    """A model of transformers', and the metadata and tensors of its two files."""

    model: object
    text: tuple[dict, dict]
    tower: tuple[dict, dict]
    flags: dict

    def write(self, folder, matrix_type=F32):
        """Returns the model's path. Its tower lies beside it."""
        keys, tensors = self.tower
        whole = {name for name, x in tensors.items() if x.ndim == 2 and "_embd" not in name}
        typed = {name for name in whole if tensors[name].shape[1] % matrix_type.block_weights == 0}
        packed = {
            name: gguf_edit.pack(x, matrix_type if name in typed else F32) for name, x in tensors.items()
        }
        gguf_edit.write(folder / "mmproj-model.gguf", keys, packed)
        return gguf_edit.write(folder / "model.gguf", *self.text)


def picture(height, width, seed=0, kind="PNG"):
    """A file of coloured squares and noise."""
    random = np.random.default_rng(seed)
    squares = random.integers(0, 200, (height, width, 3))[np.arange(height) // 23][:, np.arange(width) // 17]
    file = io.BytesIO()
    Image.fromarray((squares + random.integers(0, 56, squares.shape)).astype(np.uint8)).save(file, kind)
    return file.getvalue()


def text_keys(placeholder):
    keys = tokenizer_keys(VOCABULARY - len(MARKUP))
    keys["tokenizer.ggml.tokens"] += MARKUP
    keys["tokenizer.ggml.token_type"] += [3] * len(MARKUP)
    return keys | {"tokenizer.chat_template": _TEMPLATE.replace("PICTURE", placeholder)}


def _renamed(name, patterns):
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name


def _is_tower(name):
    return re.match(r"model\.(visual|vision_|embed_vision|connector)", name)


def _tower(model, kind, width, **keys):
    state = model.state_dict().items()
    tensors = {_renamed(name, _TOWER_NAMES): np.atleast_1d(x.numpy()) for name, x in state if _is_tower(name)}
    keys = _PIXELS | {"patch_size": 16, "attention.layer_norm_epsilon": 1e-6, "projection_dim": width} | keys
    clip = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": kind}
    return clip | {f"clip.vision.{key}": value for key, value in keys.items()}, tensors


def _blocks(width, ffn_width):
    return {
        "embedding_length": width,
        "feed_forward_length": ffn_width,
        "block_count": 2,
        "attention.head_count": 2,
    }


def _qwen(flash_next):
    _, transformers = libraries()
    s = _FLASH_NEXT if flash_next else Qwen35(**_HYBRID, feed_forward=96)
    rope = {"rope_type": "default", "rope_theta": s.rope_base, "partial_rotary_factor": 0.25}
    text = {
        "vocab_size": VOCABULARY, "hidden_size": s.hidden, "num_hidden_layers": 2, "head_dim": 64,
        "num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
        "use_cache": False, "layer_types": ["linear_attention", "indexed_attention" if flash_next else FULL],
        "rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    } | ({
        "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "hc_count": 2,
        "hc_lowrank": 32, "shared_expert_intermediate_size": 32, "indexer_kv_heads": 1,
        "indexer_head_dim": 64, "indexer_n_heads": 8, "indexer_compress_ratio": 4, "indexer_budget": 16,
        "output_gate_type": "sigmoid", "ple_layer_ids": [1], "heads_per_ngram": 1,
        "ngram_vocab_size_base": 100, "split_ngram_parts": 2, "eos_token_id": 1,
    } if flash_next else {"intermediate_size": 96})  # fmt: skip
    vision = {"depth": 2, "hidden_size": 144, "intermediate_size": 80, "num_heads": 2}
    vision |= {"out_hidden_size": s.hidden, "num_position_embeddings": 25}
    config = transformers.AutoConfig.for_model(
        "qwen4_exp" if flash_next else "qwen3_5", text_config=text, vision_config=vision,
        image_token_id=IDS["<|image_pad|>"], vision_start_token_id=IDS["<|vision_start|>"],
    )  # fmt: skip
    model = _built(config)
    keys, tensors = (flash_next_keys if flash_next else hybrid_keys)(s, [False, True]), {}
    for name, x in model.state_dict().items():
        own, x = _renamed(name, _TEXT_NAMES), x.numpy()
        if x.dtype == np.int64:
            keys[f"ple.{name.rpartition('.')[2].replace('ngram_heads', 'head')}"] = x.astype(np.uint64)
        elif "index_qk" in own:
            for part, rows in zip("qk", np.split(x, [-64]), strict=True):
                tensors[own.replace("index_qk", part)] = rows
        elif not _is_tower(name):
            is_offset = "norm" in own and "ssm_norm" not in own
            tensors[own] = -np.exp(x) if own.endswith("ssm_a") else x + is_offset
    keys |= {"ple.eos_token_id": 1, "attention.indexer.head_count": 8} if flash_next else {}
    metadata = model_metadata("qwen4exp" if flash_next else "qwen35", s, keys) | text_keys(QWEN)
    tower = _tower(
        model, "qwen3vl_merger", s.hidden, **_blocks(144, 80), image_size=80, image_min_pixels=4096
    )
    kernel = tower[1]["v.patch_embd.weight"]
    tower[1].update({"v.patch_embd.weight": kernel[:, :, 0], "v.patch_embd.weight.1": kernel[:, :, 1]})
    return Seeing(model, (metadata, {name: gguf_edit.pack(x) for name, x in tensors.items()}), tower, {})


def _built(config):
    """With random weights, of which every kind matters."""
    torch, transformers = libraries()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    integers = {name: x.clone() for name, x in model.state_dict().items() if not x.is_floating_point()}
    for name, x in (state := randomised(model).state_dict()).items():
        if name in integers:
            x.copy_(integers[name])
        elif name.endswith(("_min", "_max")):
            x.copy_(x * (-1.5 if name.endswith("_min") else 1.5))
        elif name.endswith("bias"):
            x *= 0.2
        elif x.ndim > 3:
            x *= (x.shape[-1] / x[0].numel()) ** 0.5
        elif re.search("pos_embed|position_embed", name):
            x *= 0.5 * x.shape[-1] ** 0.5
        elif re.search(r"qwen.*language_model.*(?<!linear_attn\.)norm", config.model_type + name):
            x -= 1  # These are stored as their distance from 1.
    assert all(map(torch.all, map(torch.isfinite, state.values())))
    return model


def _around(text, config, placeholder, folder):
    """A model with the weights of `text`, and what its file holds."""
    model = _built(config)
    inner = model.model.text_model if config.model_type == "idefics3" else model.model.language_model
    inner.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    keys, tensors = gguf_edit.read(text_models.write(text, folder / f"{config.model_type}{id(text)}.gguf"))
    return model, (keys | text_keys(placeholder), tensors)


def _smolvlm(folder):
    text, sizes = (
        text_models.build("llama"),
        {"hidden_size": 64, "intermediate_size": 112, "image_size": TILE},
    )
    config = libraries()[1].Idefics3Config(
        text_config=text.config.to_dict(), scale_factor=2, image_token_id=IDS["<image>"], pad_token_id=0,
        vision_config=sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 16},
    )  # fmt: skip
    model, files = _around(text, config, "<image>", folder)
    keys = {"image_size": TILE, "preproc_image_size": 2 * TILE, "projector.scale_factor": 2}
    return Seeing(model, files, _tower(model, "idefics3", 64, **_blocks(64, 112), **keys), {})


def _gemma(folder, size):
    transformers, small, unified = libraries()[1], size == "e2b", size == "12b"
    own = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 24}
    layer_inputs = {"hidden_size": 1536, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512}
    own |= layer_inputs if small else {"use_bidirectional_attention": "vision"}
    text = text_models.build("gemma4_text", **own)
    settings = {key: value for key, value in text.config.to_dict().items() if key != "model_type"}
    vision = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 24}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 64}
    vision |= {"use_clipped_linears": small, "standardize": not small}
    if unified:
        vision = {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 64}
    config = (transformers.Gemma4UnifiedConfig if unified else transformers.Gemma4Config)(
        text_config=settings, vision_config=vision, image_token_id=IDS["<|image|>"]
    )
    model, files = _around(text, config, "<|image|>", folder)
    sizes = {"embedding_length": 48} if unified else _blocks(48, 80)
    sizes |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    keys, tensors = _tower(model, "gemma4uv" if unified else "gemma4v", text.config.hidden_size, **sizes)
    side = 48 if unified else 16
    for name, x in tensors.items():
        if x.shape[-1] == 3 * side**2:  # Channels come first in the file.
            tensors[name] = x.reshape(-1, side**2, 3).swapaxes(1, 2).reshape(x.shape)
    if unified:
        tensors["v.position_embd.weight"] = tensors["v.position_embd.weight"].swapaxes(0, 1)
    return Seeing(model, files, (keys, tensors), {"image_max_tokens": GEMMA_TOKENS})


KINDS = ("flash-next", "qwen3.5", "smolvlm", "gemma 31b", "gemma e2b", "gemma 12b")


@cache
def seeing(kind, folder):
    """`folder` must last as long as the result."""
    if kind.startswith("gemma"):
        return _gemma(folder, kind.split()[1])
    return _smolvlm(folder) if kind == "smolvlm" else _qwen(kind == "flash-next")


def logits_of(model, ids, files):
    """By transformers, from the pictures' files on."""
    torch, transformers = libraries()
    kind, ids = model.config.model_type, torch.tensor([ids])
    images = [Image.open(io.BytesIO(file)) for file in files]
    inputs = {"mm_token_type_ids": (ids == model.config.image_token_id).long()}
    if kind == "idefics3":
        sizes = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
        inputs = transformers.Idefics3ImageProcessorPil(**sizes, **_PIXELS)([images], return_tensors="pt")
    elif "qwen" in kind:
        sizes = {"size": {"shortest_edge": 4096, "longest_edge": 1 << 22}, "patch_size": 16}
        inputs |= transformers.Qwen2VLImageProcessorPil(**sizes, **_PIXELS)(images, return_tensors="pt")
    else:
        sizes = {"patch_size": 48, "pooling_kernel_size": 1} if "unified" in kind else {}
        processor = transformers.Gemma4ImageProcessorPil
        with patch(f"{processor.__module__}._SUPPORTED_SOFT_TOKENS", [GEMMA_TOKENS]):
            found = processor(max_soft_tokens=GEMMA_TOKENS, **sizes)(images, return_tensors="pt")
        if "unified" in kind:  # Its forward has another mask than its generate, which is the one to follow.
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config, torch.zeros(*ids.shape, 1), None, None, None, is_first_iteration=True, **inputs
            )
        inputs |= {name: found[name] for name in ("pixel_values", "image_position_ids")}
    return model(ids, **inputs).logits[0].numpy()


def with_a_head(model, folder, write=write_flash_next, **sizes):
    """A random model with an MTP head inside, and the tower of `model`. Returns its path."""
    own = {key: value for key, value in _HYBRID.items() if key != "rope_base"} | {"head": "inside"}
    path = write(model.write(folder), **own | sizes)
    return gguf_edit.rewrite(path, path, text_keys(QWEN))

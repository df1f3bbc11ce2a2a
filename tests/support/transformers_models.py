"""Small random models that transformers builds and runs, and their GGUF files in the converter's form."""

import re

import numpy as np
import pytest

from hipfire_cli.weights.tensor import F32
from tests.support import gguf_edit
from tests.support.random_metadata import tokenizer_keys

VOCABULARY = 512
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "max_position_embeddings": 1024,
}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SLIDING, FULL = "sliding_attention", "full_attention"
_GEMMA = {"sliding_window": 8, "global_head_dim": 128, "layer_types": [SLIDING, FULL]}
_GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    **{
        f"{owner}experts.{part}_proj": f"ffn_{part}_exps"
        for owner in ("", "mlp.", "block_sparse_moe.")
        for part in ("gate_up", "down")
    },
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    "layer_scalar": "layer_output_scale",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{f"{when}_projection": f"nextn.{when}_projection" for when in ("pre", "post")},
    "masked_embedding.centroids": "masked_embd_centroids",
    "masked_embedding.token_ordering": "masked_embd_ordering",
}
_ARCHITECTURES = {"gemma4_text": "gemma4", "gemma4_assistant": "gemma4-assistant", "qwen3_moe": "qwen3moe"}
_LLAMAS = ("llama", "granite", "granitemoe", "smollm3")


def libraries():
    """They take seconds to import, which a run that selects only other tests need not wait for."""
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


def build(kind, **changes):
    _, transformers = libraries()
    own = _GEMMA | {"final_logit_softcapping": 6.0} if kind == "gemma4_text" else {}
    config = transformers.AutoConfig.for_model(kind, **_SIZES | own | changes)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def build_assistant(trunk, text=(), **changes):
    _, transformers = libraries()
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "hidden_size": 32}
    layers |= {"global_head_dim": trunk.model.layers[-1].self_attn.head_dim, "num_attention_heads": 4}
    config = transformers.Gemma4AssistantConfig(
        text_config=_SIZES | _GEMMA | layers | dict(text),
        backbone_hidden_size=trunk.config.hidden_size,
        **changes,
    )
    return randomised(transformers.Gemma4AssistantForCausalLM(config))


def randomised(model):
    """So that every tensor matters. Gemma's scores have no scale, so its queries are made small."""
    torch, _ = libraries()
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=random)
        if "ordering" in name:
            values = values.argsort()
        elif tensor.ndim > 1:
            values *= (
                2 if re.search(r"embed_tokens\.|lm_head|router|mlp\.gate\.", name) else 1
            ) / tensor.shape[-1] ** 0.5
        elif not name.endswith("bias"):
            values = (1 + 0.2 * values) * (
                0.15 if "q_norm" in name and "gemma" in model.config.model_type else 1
            )
        tensor.copy_(values)
    return model.eval().requires_grad_(False)


def logits_of(model, ids):
    torch, _ = libraries()
    return model(torch.tensor([ids])).logits[0].numpy()


def assistant_logits(trunk, assistant, ids, drafts):
    """After the last of `ids`, and then after each draft. A sliding layer's own key is missing."""
    torch, _ = libraries()
    read = trunk.model(torch.tensor([ids[:-1]]), return_shared_kv_states=True)
    shared, hidden, rows = dict(read.shared_kv_states), read.last_hidden_state[:, -1:], []
    shared[SLIDING] = [part[:, :, 1 - trunk.config.sliding_window :] for part in shared[SLIDING]]
    for token in ids[-1], *drafts:
        joined = torch.cat([trunk.model.embed_tokens(torch.tensor([[token]])), hidden], -1)
        step = assistant(
            inputs_embeds=joined, position_ids=torch.tensor([[len(ids) - 1]]), shared_kv_states=shared
        )
        hidden = step.last_hidden_state
        rows.append(step.logits[0, 0].numpy())
    return rows


def write(model, path, matrix_type=F32):
    kind, config = model.config.model_type, model.config.get_text_config()
    architecture, is_gemma = _ARCHITECTURES.get(kind, kind), "gemma" in kind
    names, tensors = _GEMMA_NAMES if is_gemma else _NAMES, {}
    for name, tensor in model.state_dict().items():
        layer, part, end = re.fullmatch(
            r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name
        ).groups()
        if part != "lm_head" or not model.config.tie_word_embeddings:
            own = (
                f"blk.{layer}." * bool(layer)
                + names[part]
                + (end or ".weight" * (".scale" not in names[part]))
            )
            is_matrix = tensor.ndim > 1 and "gate_inp" not in own
            parts = _llama_parts(own, tensor.numpy(), config) if kind in _LLAMAS else {own: tensor.numpy()}
            for each, values in parts.items():
                tensors[each] = gguf_edit.pack(values, matrix_type if is_matrix else F32)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    if getattr(config, "num_experts", None):
        used = config.top_k_experts if is_gemma else config.num_experts_per_tok
        keys |= {"expert_count": config.num_experts, "expert_used_count": used}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    if is_gemma:
        keys |= _gemma_keys(model, config)
        pairs = keys["attention.key_length"] // 2
        tensors["rope_freqs.weight"] = gguf_edit.pack(np.where(np.arange(pairs) < pairs // 4, 1, 1e30))
    else:
        keys |= _plain_keys(config)
    keys = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return gguf_edit.write(
        path, {"general.architecture": architecture, **keys, **tokenizer_keys(VOCABULARY)}, tensors
    )


def _llama_parts(name, values, config):
    """RoPE's pairs become neighbours, and the experts' gate and up are taken apart."""
    if re.search(r"attn_[qk]\.", name):
        order = np.arange(config.head_dim).reshape(2, -1).T.ravel()
        return {name: values.reshape(-1, config.head_dim, config.hidden_size)[:, order].reshape(values.shape)}
    if "gate_up" in name:
        gate, up = np.split(values, 2, axis=1)
        return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    return {name: values}


def _plain_keys(config):
    rope = config.rope_parameters
    own = {}
    if config.model_type == "smollm3":
        own = {"attention.rope_pattern": [bool(flag) for flag in config.no_rope_layers]}
    if config.model_type.startswith("granite"):
        own = {
            "embedding_scale": config.embedding_multiplier,
            "attention.scale": config.attention_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": config.logits_scaling,
        }
    if config.model_type == "granitemoe":
        own |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    return own | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": "yarn" if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def _gemma_keys(model, config):
    layers = [layer.self_attn for layer in model.model.layers]
    return {
        "feed_forward_length": [getattr(layer.mlp, "intermediate_size", 1) for layer in model.model.layers],
        "attention.head_count_kv": [
            config.num_attention_heads // layer.num_key_value_groups for layer in layers
        ],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "embedding_length_out": getattr(model.config, "backbone_hidden_size", None),
        "centroid_top_k": getattr(model.config, "centroid_intermediate_top_k", None),
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }

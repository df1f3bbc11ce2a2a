"""Gemma 4 and its assistant, Qwen2, Qwen3 with experts, Granite and SmolLM3, against transformers."""

import random
from functools import cache

import numpy as np
import pytest

from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.errors import ModelError
from hipfire_cli.runtime.feed import Span
from hipfire_cli.sampling import Sampler
from tests.support import gguf_edit
from tests.support.accuracy import logit_errors
from tests.support.engines import shared_engines
from tests.support.passes import load, score
from tests.support.transformers_models import (
    FULL,
    SLIDING,
    assistant_logits,
    build,
    build_assistant,
    logits_of,
    write,
)

# Rounding gives up to 0.002 with float weights, and the planted mistakes 0.016 or more.
LIMIT = 0.01
IDS = np.random.default_rng(3).integers(0, 500, 27).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 32}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
SHARING = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.0625}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 1.5}
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
MODELS = {
    "gemma dense": ("gemma4_text", KEYS_AS_VALUES | {"global_head_dim": 512}),
    "gemma experts": (
        "gemma4_text",
        KEYS_AS_VALUES | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    ),
    "gemma sharing": ("gemma4_text", SHARING | LAYER_INPUTS | {"use_double_wide_mlp": True}),
    "qwen2": ("qwen2", {"hidden_size": 128, "rope_parameters": YARN}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"num_experts_per_tok": 2, "norm_topk_prob": True}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "smollm3": ("smollm3", SMOLLM3),
    "smollm3 with other layers": ("smollm3", SMOLLM3 | {"no_rope_layers": [0, 1, 0, 1]}),
}
CENTROIDS = {"use_ordered_embeddings": True, "num_centroids": 32, "centroid_intermediate_top_k": 4}


@cache
def model_of(name):
    kind, changes = MODELS[name]
    return build(kind, **changes)


def error(logits, name, ids=IDS):
    """The median, since a near-tie between experts that falls the other way moves a single row."""
    return np.median(logit_errors(logits, logits_of(model_of(name), ids))[len(ids) // 2 :])


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_and_rows_are_exact(backend, tmp_path, name):
    model = load(backend, write(model_of(name), tmp_path / "model.gguf"), context=64)
    prefill, three, wide = (score(model, IDS, rows)[0] for rows in (None, 3, 13))
    assert error(prefill, name) < LIMIT and error(three, name) < LIMIT
    assert wide.tobytes() == three.tobytes()


@pytest.mark.parametrize("name", ["gemma dense", "gemma sharing"])
def test_windows_wrap_around_and_their_memory_does_not_grow(cpu, tmp_path, name):
    model, ids = load(cpu, write(model_of(name), tmp_path / "model.gguf")), (IDS * 23)[:600]
    layout, full_head = model.runner.network.layout, model_of(name).model.layers[-1].self_attn.head_dim
    assert layout.position_bytes == 2 * 2 * full_head
    for rows in None, 16:
        assert logit_errors(score(model, ids, rows)[0], logits_of(model_of(name), ids)).max() < LIMIT


@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "f16")], ids=" ".join)
def test_an_8_bit_cache_is_smaller_close_and_exact(backend, tmp_path, types):
    path = write(model_of("gemma sharing"), tmp_path / "model.gguf")
    small, usual = (
        load(backend, path, context=64, cache_type_k=types[0], cache_type_v=types[1]),
        load(backend, path, context=64),
    )
    three, wide = (score(small, IDS, rows)[0] for rows in (3, 13))
    assert error(three, "gemma sharing") < 3 * LIMIT and wide.tobytes() == three.tobytes()
    sizes = [each.runner.network.layout.position_bytes for each in (small, usual)]
    assert sizes[0] / sizes[1] == sum(34 if type_ == "q8_0" else 64 for type_ in types) / 128


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("gemma dense", {"gemma4.attention.sliding_window": 9}, {}),
        ("gemma dense", {"gemma4.final_logit_softcapping": None}, {}),
        ("gemma dense", {"gemma4.rope.freq_base_swa": 1e6}, {}),
        ("gemma dense", {}, {"rope_freqs.weight": None}),
        ("gemma dense", {}, {"blk.0.layer_output_scale.weight": None}),
        ("gemma experts", {}, {"blk.0.ffn_down_exps.scale": np.ones_like}),
        ("gemma experts", {}, {"blk.0.ffn_gate_inp.scale": np.ones_like}),
        ("gemma sharing", {}, {"per_layer_proj_norm.weight": np.ones_like}),
        ("qwen2", {"qwen2.rope.scaling.type": "linear"}, {}),
        ("qwen2", {"qwen2.rope.scaling.yarn_attn_factor": 1.0}, {}),
        ("qwen2", {}, {"blk.0.attn_k.bias": np.zeros_like}),
        ("qwen3moe", {"qwen3moe.expert_used_count": 3}, {}),
        *(
            (name, {f"{name}.{key}": None}, {})
            for name in ("granite", "granitemoe")
            for key in ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")
        ),
        ("granitemoe", {"granitemoe.expert_used_count": 3}, {}),
        ("smollm3", {"smollm3.attention.rope_pattern": [True] * 4}, {}),
        ("smollm3 with other layers", {"smollm3.attention.rope_pattern": None}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_a_planted_mistake_exceeds_the_limit(cpu, tmp_path, name, keys, tensors):
    path = write(model_of(name), tmp_path / "model.gguf")
    assert error(score(load(cpu, gguf_edit.rewrite(path, path, keys, tensors)), IDS)[0], name) > LIMIT


def test_smollm3_without_a_pattern_leaves_out_every_fourth_layer(cpu, tmp_path):
    path = write(model_of("smollm3"), tmp_path / "model.gguf")
    gguf_edit.rewrite(path, path, {"smollm3.attention.rope_pattern": None})
    assert error(score(load(cpu, path), IDS)[0], "smollm3") < LIMIT


@pytest.mark.parametrize(
    ("name", "key", "harmless", "refused"),
    [
        ("granite", "rope.scaling.finetuned", True, False),
        ("granite", "attention.rope_pattern", [True, True], [True, False]),
        ("granite", "logit_scale", 0.0, -2.0),
        ("granitemoe", "rope.scaling.finetuned", True, False),
        ("granitemoe", "expert_shared_feed_forward_length", 0, 64),
        ("smollm3", "attention.rope_pattern", [True] * 4, [True] * 3),
        ("smollm3", "attention.scale", 0.125, 0.25),
        *(("smollm3", f"{part}_scale", 1.0, 2.0) for part in ("embedding", "residual", "logit")),
    ],
)
def test_a_key_that_the_family_cannot_apply_is_refused(cpu, tmp_path, name, key, harmless, refused):
    path = write(model_of(name), tmp_path / "model.gguf")
    load(cpu, gguf_edit.rewrite(path, path, {f"{name}.{key}": harmless}))
    with pytest.raises(ModelError, match=f"{name}.{key}.* is not supported"):
        load(cpu, gguf_edit.rewrite(path, path, {f"{name}.{key}": refused}))


class Watching(Verifier):
    def begin(self, position):
        super().begin(position)
        self.seen = []

    def draft(self, candidates):
        self.seen.append(candidates)
        return super().draft(candidates)


def assistant_error(engine, trunk, assistant):
    """After a prefill, and after a window of which only a part was kept."""
    runner, drafter, sequence = (
        engine.loaded.runner,
        engine.loaded.speculator.drafter,
        engine.scheduler.claim(),
    )
    watching, errors = Watching(Sampler(1.0, 8), random.Random(3).random), []
    sequence.rewind(0)
    runner.prefill(Span(sequence, IDS[:20]))
    for token in IDS[20:22]:
        sequence.tokens.append(token)
        watching.begin(len(sequence.tokens))
        drafts = [draft.token for draft in drafter.propose(sequence, 3, watching)]
        for row, got in zip(
            assistant_logits(trunk, assistant, sequence.tokens, drafts[:2]), watching.seen, strict=True
        ):
            errors += np.abs(row[got.ids] - got.logits).max(), row.max() - row[got.ids].max()
        runner.logits(Span(sequence, [token, *drafts]))
        sequence.commit(2)
    return max(errors)


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
@pytest.mark.parametrize(
    ("name", "head"), [("gemma dense", {}), ("gemma sharing", CENTROIDS)], ids=["whole", "centroids"]
)
def test_the_assistant_s_drafts_match(device, tmp_path, name, head, form):
    trunk = model_of(name)
    assistant, path = build_assistant(trunk, **head), write(trunk, tmp_path / "model.gguf")
    if form == "gguf":
        write(assistant, tmp_path / "mtp-model.gguf")
    else:
        assistant.save_pretrained(tmp_path / "assistant")
    with shared_engines(tmp_path) as open_engine:
        engine = open_engine(
            path, device, tmp_path / "assistant" if form == "safetensors" else None, context=64
        )
        # Logits have a spread of 2, and safetensors become Q8_0.
        assert assistant_error(engine, trunk, assistant) < (0.03 if form == "gguf" else 0.4)
        mistaken = build_assistant(trunk, {"rope_parameters": dict.fromkeys((SLIDING, FULL), YARN)}, **head)
        assert device != "cpu" or assistant_error(engine, trunk, mistaken) > 0.8

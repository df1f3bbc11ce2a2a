"""A key that changes the result is applied or refused, and `show` finds whatever `run` would refuse."""

import numpy as np
import pytest

from hipfire_cli.engine import Engine, Options
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.gguf_header import LazyStrings
from tests.support import gguf_edit
from tests.support.random_models import write_llama


@pytest.fixture
def model(tmp_path):
    """Writes a llama with more keys. Those of no other family are taken as the architecture's."""
    plain = write_llama(tmp_path / "plain.gguf")

    def write(keys):
        named = {
            key if key.startswith(("general.", "tokenizer.")) else f"llama.{key}": keys[key] for key in keys
        }
        return gguf_edit.rewrite(plain, tmp_path / "m.gguf", named)

    return write


def test_a_rope_factor_without_a_type_is_linear(hipfire, model):
    def perplexity(keys):
        return hipfire("score", "-m", model(keys), "--json", stdin=b"one text, of some length").json[
            "perplexity"
        ]

    linear, unscaled = perplexity({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}), perplexity({})
    assert linear != unscaled
    for key in ("rope.scaling.factor", "rope.scale_linear", "rope.scale"):
        assert (perplexity({key: 4.0}), perplexity({key: 0.0})) == (linear, unscaled)
    assert perplexity({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}) == unscaled


@pytest.mark.parametrize(
    ("key", "harmless", "refused"),
    [
        ("attention.causal", True, False),
        ("attention.max_alibi_bias", 0.0, 8.0),
        ("attention.clamp_kqv", 0.0, 8.0),
        ("attention.scale", 0.125, 0.25),
        ("attention.sliding_window", 4096, 512),
        ("attention.rope_pattern", [True, True], [True, False]),
        ("use_parallel_residual", False, True),
        ("tensor_data_layout", "Meta AI original pth", "transposed"),
        ("hidden_activation", "silu", "gelu"),
        ("logit_scale", 1.0, 0.0625),
        ("final_logit_softcapping", 0.0, 30.0),
        ("expert_gating_func", 1, 2),
        ("expert_weights_scale", 1.0, 2.5),
        ("swiglu_clamp_exp", [0.0, 0.0], [0.0, 7.0]),
        ("rope.dimension_sections", [11, 11, 10, 0], [8, 8, 8, 8]),
        ("residual_scale", 1.0, ["a"]),
        ("general.sampling.temp", 0.5, "warm"),
    ],
)
def test_a_key_that_nothing_applies_must_change_nothing(hipfire, model, key, harmless, refused):
    assert hipfire("run", "-m", model({key: harmless}), "-n", 1, "a").status == 0
    message = hipfire("run", "-m", model({key: refused}), "--json", "a").json["error"]["message"]
    assert key in message and hipfire("show", model({key: refused}), "--json").json["problem"] == message


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.model": "rwkv"},
        {"tokenizer.ggml.pre": "unheard-of"},
        {"tokenizer.ggml.eos_token_id": 9999},
        {"tokenizer.ggml.tokens": ["a"]},
        {"tokenizer.chat_template": "{% if %}"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_show_finds_faults_of_the_text(hipfire, model, keys):
    message = hipfire("run", "-m", model(keys), "--json", "a").json["error"]["message"]
    assert hipfire("show", model(keys), "--json").json["problem"] == message


def test_show_finds_a_draft_model_with_another_vocabulary(hipfire, model):
    assert "vocabularies differ" in hipfire("show", "--draft", model({}), "--json").json["problem"]


@pytest.mark.parametrize(
    ("count", "cause"), [(4_000_000, "the limit is 2,097,152"), (100_000, "has 512 rows")]
)
def test_a_huge_vocabulary_is_refused_before_it_is_read(hipfire, model, monkeypatch, count, cause):
    path = model({"tokenizer.ggml.tokens": [""] * count, "tokenizer.ggml.token_type": np.ones(count, "i4")})
    monkeypatch.setattr(Tokenizer, "from_metadata", None)
    monkeypatch.setattr(LazyStrings, "__call__", None)
    assert cause in hipfire("run", "-m", path, "a").err
    shown = hipfire("show", path)
    assert cause in shown.out + shown.err


def test_the_file_s_penalty_is_applied(hipfire, model):
    def ids(path, *flags):
        return hipfire("run", "-m", path, "--seed", 1, "-n", 60, "--ignore-eos", "--json", *flags, "a").json[
            "token_ids"
        ]

    path = model({"general.sampling.penalty_repeat": 1.25, "general.sampling.penalty_last_n": -1})
    assert ids(path) == ids(path, "--repeat-penalty", 1.25) != ids(path, "--repeat-penalty", 1)
    with Engine(model({"general.sampling.penalty_last_n": 7}), context=64) as engine:
        assert engine.request("a", Options()).sampler.penalties.window == 7


def test_advice_that_cannot_be_followed_gets_a_note(hipfire, model):
    advice = {"mirostat": 2, "xtc_probability": 0.5, "sequence": "xtc;top_k", "temp": 5.0}
    outcome = hipfire(
        "run", "-m", model({f"general.sampling.{key}": advice[key] for key in advice}), "-n", 1, "a"
    )
    assert outcome.status == 0 and all(f"= {value}" in outcome.err for value in advice.values())
    assert "recommends" not in hipfire("run", "-m", model({"general.sampling.mirostat": 0}), "-n", 1, "a").err

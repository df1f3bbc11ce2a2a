"""Gemma 4 with all that the other families have: drafters, prefix reuse and shared passes."""

from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.engine import Engine
from hipfire_cli.errors import ModelError
from hipfire_cli.settings import Settings
from tests.families.test_against_transformers import CENTROIDS, model_of
from tests.support import gguf_edit
from tests.support.engines import LONG, answer, bits, catch_up, shared_engines
from tests.support.random_drafters import write_drafter
from tests.support.transformers_models import build_assistant, write

RAW = replace(LONG, raw=True, think=None, max_tokens=40)
SAMPLED = replace(RAW, temperature=1.5, top_k=64, top_p=1, seed=1)


@pytest.fixture
def open_engine(tmp_path):
    with shared_engines(tmp_path) as open_:
        yield open_


def with_assistant(folder, name, **head):
    write(build_assistant(model_of(name), **head), folder / "mtp-model.gguf")
    return write(model_of(name), folder / "model.gguf")


@pytest.mark.parametrize(
    ("name", "head"), [("gemma experts", {}), ("gemma sharing", CENTROIDS)], ids=["whole", "centroids"]
)
def test_the_assistant_gives_ars_ids(open_engine, device, tmp_path, name, head):
    engine = open_engine(with_assistant(tmp_path, name, **head), device, context=128)
    for options in replace(RAW, max_tokens=6), replace(SAMPLED, max_tokens=6 if device == "hip" else 90):
        result = answer(engine, options, mtp_k=2, fixed_depth=True)
        assert result.token_ids == answer(engine, options, spec="off").token_ids
        assert result.speculation.mode == "mtp" and result.speculation.drafted > result.speculation.accepted


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark", "model"])
def test_the_other_drafters_give_ars_ids(open_engine, tmp_path, kind):
    path = write(model_of("gemma sharing"), tmp_path / "model.gguf")
    engine = open_engine(
        path, draft=path if kind == "model" else write_drafter(tmp_path / "drafter", path, kind)
    )
    options = replace(SAMPLED, max_tokens=300)
    result = answer(engine, options, mtp_k=3, fixed_depth=True)
    assert (result.speculation.mode, result.token_ids) == (
        kind,
        answer(engine, options, spec="off").token_ids,
    )
    assert kind != "model" or result.speculation.accepted > 200


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_requests_that_share_passes_and_outgrow_the_context_give_their_own_ids(
    open_engine, device, tmp_path, cache_type
):
    path = with_assistant(tmp_path, "gemma experts")
    engine = open_engine(
        path, device, context=512, parallel=3, cache_type_k=cache_type, cache_type_v=cache_type
    )
    asked = [
        (f"{seed} " * 60, replace(SAMPLED, seed=seed, max_tokens=200, fixed_depth=True)) for seed in range(3)
    ]
    together = [engine.submit(*each) for each in asked]
    assert [each.result().token_ids for each in together] == [
        answer(engine, o, p).token_ids for p, o in asked
    ]


def test_a_conversation_is_reused_past_its_windows_after_another_and_after_a_restart(tmp_path):
    path, options = with_assistant(tmp_path, "gemma sharing"), replace(RAW, max_tokens=5, reuse_prefix=True)
    prompt, settings = "1 2 3 " * 60, Settings(home=tmp_path)
    with Engine(path, device="cpu", settings=settings, cache_dir=tmp_path / "cache") as engine:
        first, _, second = (answer(engine, options, each) for each in (prompt, "4 " * 200, prompt))
    with Engine(path, device="cpu", settings=settings, cache_dir=tmp_path / "cache") as engine:
        third = answer(engine, options, prompt)
    assert first.token_ids == second.token_ids == third.token_ids
    assert min(second.cached_tokens, third.cached_tokens) > 0.9 * first.prompt_tokens
    with Engine(
        path, device="cpu", settings=settings, cache_dir=tmp_path / "cache", cache_type_v="q8_0"
    ) as engine:
        assert answer(engine, options, prompt).cached_tokens == 0


@pytest.mark.parametrize("idle", [False, True], ids=["busy", "idle"])
def test_turns_past_the_windows_have_a_cold_run_s_bits(open_engine, device, tmp_path, idle):
    engine = open_engine(with_assistant(tmp_path, "gemma sharing"), device)
    digits = [token for digit in "0123456789" for token in engine.loaded.tokenizer.encode_within(digit)]
    options = replace(SAMPLED, logprobs=3, logit_bias=dict.fromkeys(digits, 100))  # to be tokenised alike
    prompt, least = "1 2 3 " * 60, 0
    for _ in range(3):
        cold = answer(engine, options, prompt)
        warm = answer(engine, options, prompt, reuse_prefix=True)
        assert bits(warm) == bits(cold) and warm.cached_tokens >= least
        if idle:
            catch_up(engine)
        least = warm.prompt_tokens + (len(warm.token_ids) - 1 if idle else -9)
        prompt += f"{warm.text}\n4 5 6 "


def test_a_suppressed_token_never_comes(open_engine, tmp_path):
    path = write(model_of("gemma dense"), tmp_path / "model.gguf")
    usual = answer(open_engine(path), RAW).token_ids
    keys = {"tokenizer.ggml.suppress_tokens": usual}
    engine = open_engine(gguf_edit.rewrite(path, tmp_path / "suppressed.gguf", keys))
    for options in RAW, replace(SAMPLED, logit_bias={usual[0]: 100}):
        assert not set(answer(engine, options).token_ids) & set(usual)


def test_a_residual_of_a_million_overflows_nothing(open_engine, device, tmp_path):
    path = write(model_of("gemma experts"), tmp_path / "model.gguf")
    loud = {"blk.1.layer_output_scale.weight": lambda scale: scale * 2**20}
    loud |= {
        "blk.0.ffn_up.weight": lambda matrix: matrix * 2**15,
        "blk.0.attn_output.weight": lambda matrix: matrix * 2**15,
    }
    engines = (
        open_engine(each, device, context=64)
        for each in (path, gguf_edit.rewrite(path, tmp_path / "loud.gguf", {}, loud))
    )
    usual, scaled = (
        [each.logprob for each in answer(engine, RAW, max_tokens=3, logprobs=0).logprobs]
        for engine in engines
    )
    assert scaled == pytest.approx(usual, abs=0.01)


def test_ollama_s_copy_gives_the_same_ids_with_a_note(open_engine, tmp_path):
    path, notes = write(model_of("gemma experts"), tmp_path / "model.gguf"), []
    keys, tensors = gguf_edit.read(path)
    renamed = {
        name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"): each
        for name, each in tensors.items()
    }
    senses = dict.fromkeys(
        ("v.blk.0.attn_q.weight", "a.conv.bias", "mm.0.weight"), gguf_edit.pack(np.ones(4))
    )
    copy = gguf_edit.write(tmp_path / "blob", keys, renamed | senses)
    with Engine(copy, device="cpu", settings=Settings(home=tmp_path), note=notes.append) as engine:
        assert answer(engine, RAW).token_ids == answer(open_engine(path), RAW).token_ids
    assert sum("left unread" in note for note in notes) == 1


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        (
            {"gemma4-assistant.embedding_length_out": 128},
            {},
            "embedding_length is 128, but model.gguf has 64",
        ),
        ({"gemma4-assistant.attention.key_length": 256}, {}, "no other's fit"),
        ({}, {"masked_embd_ordering.weight": np.zeros_like}, "each token once"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(open_engine, tmp_path, keys, tensors, cause):
    path, sidecar = with_assistant(tmp_path, "gemma sharing", **CENTROIDS), tmp_path / "mtp-model.gguf"
    with pytest.raises(ModelError, match=cause):
        open_engine(path, draft=gguf_edit.rewrite(sidecar, sidecar, keys, tensors))

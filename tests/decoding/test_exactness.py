"""Speculation on the built-in model gives what AR gives, on every device."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli.decoding import verification
from hipfire_cli.decoding.loop import Loop
from hipfire_cli.decoding.policy import FixedPolicy
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters import assistant
from hipfire_cli.drafters.drafter import Draft, Drafter
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.engine import Options
from hipfire_cli.sampling import Sampler, host_candidates
from hipfire_cli.settings import MAX_DEPTH
from tests.support import gguf_edit
from tests.support.accuracy import TINY_SIDECAR, golden_ids
from tests.support.engines import LONG, PENALIZED, answer
from tests.support.passes import Reader, decode, prefill
from tests.support.random_models import write_llama


@pytest.mark.parametrize("options", [LONG, PENALIZED], ids=["plain", "penalized"])
def test_greedy_mtp_gives_ars_ids_at_every_depth(open_engine, device, options):
    engine = open_engine(device=device)
    expected = answer(engine, options, spec="off").token_ids
    for depth in range(1, MAX_DEPTH + 1):
        result = answer(engine, options, mtp_k=depth, fixed_depth=True)
        assert result.token_ids == expected
        assert len(result.speculation.acceptance_by_depth) == depth
        assert 0 < result.speculation.accepted < result.speculation.drafted


@pytest.mark.parametrize("state_quant", ["f32", "q8"])
@pytest.mark.parametrize("options", [LONG, replace(LONG, presence_penalty=0.3)], ids=["plain", "penalized"])
def test_greedy_ids_are_ars_with_every_drafter(open_engine, device, options, state_quant):
    switches = {"device": device, "state_quant": state_quant, "ar_floor": False, "ngram_match": 2}
    with_head, with_model = open_engine(**switches), open_engine(draft="flash-next:tiny", **switches)
    expected = answer(with_head, options, spec="off").token_ids
    takeovers, alone = answer(with_head, options), answer(with_head, options, spec="ngram")
    drafted = answer(with_model, options, fixed_depth=True)

    assert takeovers.token_ids == alone.token_ids == drafted.token_ids == expected
    assert 0 < takeovers.speculation.ngram_windows < takeovers.speculation.windows
    assert alone.speculation.mode == "ngram" and alone.speculation.accepted > 0
    assert drafted.speculation.mode == "model"
    assert drafted.speculation.accepted > 0.9 * drafted.speculation.drafted, "it drafts for itself"


def test_a_dense_draft_model_is_rewound_after_rejections(open_engine, device, tmp_path):
    target = write_llama(tmp_path / "target.gguf")
    weaker = gguf_edit.rewrite(
        target, tmp_path / "weaker.gguf", tensors={"blk.1.ffn_down.weight": np.zeros_like}
    )
    engine = open_engine(target, device, draft=weaker)
    result = answer(engine, PENALIZED, fixed_depth=True)
    assert result.token_ids == answer(engine, PENALIZED, spec="off").token_ids
    assert 0 < result.speculation.accepted < result.speculation.drafted


def test_the_q8_state_changes_the_logits(open_engine, device):
    def logits(state_quant):
        model = Reader.of(open_engine(device=device, state_quant=state_quant))
        model.reset()
        return model.logits(golden_ids()[:8].tolist())

    assert 0 < np.abs(logits("q8") - logits("f32")).max() < 1


class Oracle(Drafter):
    """Drafts what AR wrote, but for one wrong token at `wrong_depth`."""

    name = "oracle"

    def __init__(self, truth, wrong_depth):
        self.truth, self.wrong_depth = truth, wrong_depth

    def observe(self, sequence): ...

    def propose(self, sequence, depth, sampler):
        ahead = enumerate(self.truth[len(sequence.tokens) :][:depth], 1)
        return [
            Draft(token, {token: 1.0}) for token in (true ^ (at == self.wrong_depth) for at, true in ahead)
        ]


def test_a_rejection_at_any_depth_leaves_ars_logit_bytes(open_engine, device, monkeypatch):
    runner, prompt = (
        open_engine(device=device, penalty_prepass=False).loaded.runner,
        golden_ids()[:119].tolist(),
    )
    passes = []
    monkeypatch.setattr(
        "hipfire_cli.runtime.runner.host_candidates",
        lambda logits, *rest: passes.append(logits) or host_candidates(logits, *rest),
    )

    def reply(drafter):
        policy = FixedPolicy(MAX_DEPTH if drafter else 0)
        loop = Loop(runner, runner.new_sequence(), Verifier(Sampler(), float), policy, drafter)
        prefill(loop, prompt)
        windows = [(window, passes[-1][: len(window.emitted)].tobytes()) for window in decode(loop, 42)]
        tokens = [token for window, _ in windows for token in window.emitted]
        return tokens, b"".join(rows for _, rows in windows), windows[0][0].accepted

    tokens, logit_bytes, _ = reply(None)
    for depth in range(1, MAX_DEPTH + 1):
        assert reply(Oracle(prompt + tokens, depth)) == (tokens, logit_bytes, depth - 1)


def test_the_prepass_and_the_host_give_the_same_ids_on_24_prompts(open_engine, device):
    on, off = open_engine(device=device), open_engine(device=device, penalty_prepass=False)
    pairs = itertools.product(
        ["read", "write", "close", "copy", "parse", "remove"], ["file", "list", "key", "path"]
    )
    for seed, (verb, noun) in enumerate(pairs):
        options = replace(PENALIZED, temperature=0.8 * (seed % 2), seed=seed, max_tokens=32)
        prompt = f"Write {verb}: {verb.title()} the {noun}."
        assert answer(on, options, prompt).token_ids == answer(off, options, prompt).token_ids


@pytest.mark.parametrize("noise", ["shared", "rejection"])
def test_sampled_mtp_follows_ars_distribution_over_three_tokens(open_engine, device, monkeypatch, noise):
    if noise == "rejection":
        monkeypatch.setattr(
            verification,
            "SeededVerifier",
            lambda sampler, seed: Verifier(sampler, random.Random(seed).random),
        )
    engine, prompt, requests, presence = open_engine(device=device), "if self.", 1000, 0.5
    model, ids = Reader.of(engine), engine.loaded.tokenizer.encode(prompt)

    def next_probabilities(reply):
        model.reset()
        model.prefill(ids[:-1])
        logits = model.logits([ids[-1], *reply])[-1].astype(np.float64)
        logits[list({*ids, *reply})] -= presence
        best = np.argsort(-logits)[:3]
        weights = np.exp((logits[best] - logits.max()) / 1.5)
        return zip(best.tolist(), weights / weights.sum(), strict=True)

    exact = {(): 1.0}
    for _ in range(3):
        exact = {
            (*reply, token): mass * p
            for reply, mass in exact.items()
            for token, p in next_probabilities(reply)
        }

    options = Options(raw=True, temperature=1.5, top_k=3, top_p=1, presence_penalty=presence, max_tokens=3)
    results = [answer(engine, options, prompt, seed=seed, fixed_depth=True) for seed in range(requests)]
    seen = Counter(tuple(result.token_ids) for result in results)
    assert set(seen) <= set(exact)
    assert chisquare([seen[reply] for reply in exact], [requests * p for p in exact.values()]).pvalue > 0.001
    kept = sum(result.speculation.accepted for result in results)
    assert 0.2 < kept / sum(result.speculation.drafted for result in results) < 0.9


def test_most_drafts_are_kept_on_the_sample_prompt(open_engine, device):
    result = answer(open_engine(device=device), mtp_k=3, fixed_depth=True)
    assert result.text.startswith("def close(self):") and result.finish_reason == "stop"
    assert result.speculation.accepted >= result.speculation.drafted / 2


def test_a_presence_penalty_keeps_speculation_on_and_adds_no_pass(open_engine, device, monkeypatch):
    engine = open_engine(device=device, ar_floor=False)
    monkeypatch.setattr(engine.loaded.runner, "logits", None)  # No whole row may come back.
    result = answer(engine, Options(think=False, seed=1, ignore_eos=True, max_tokens=64))
    assert result.settings["presence_penalty"] == 1.5
    assert result.speculation.mode == "mtp" and result.speculation.accepted > 10


@pytest.mark.parametrize("chained", [False, True], ids=["single steps", "chain"])
def test_a_scrambled_head_retires_at_the_first_decision_and_works_no_more(
    open_engine, device, tmp_path, monkeypatch, chained
):
    monkeypatch.setattr(assistant, "HeadDrafter", partial(HeadDrafter, chained=chained))
    shuffle = np.random.default_rng(0).permuted
    scrambled = gguf_edit.rewrite(
        TINY_SIDECAR, tmp_path / "mtp.gguf", tensors={"blk.4.nextn.eh_proj.weight": shuffle}
    )
    engine = open_engine(device=device, draft=scrambled)
    expected = answer(engine, LONG).token_ids
    head, positions = engine.loaded.speculator.drafter.head, []
    for name in ("prefill", "store", "last_candidates", "prepare"):
        real = getattr(head, name)
        setattr(
            head,
            name,
            lambda *args, real=real: positions.append(engine.loaded.pool.latest.position) or real(*args),
        )

    result = answer(engine, LONG)
    speculation = result.speculation
    assert (
        speculation.mtp_retired and result.token_ids == expected == answer(engine, LONG, spec="off").token_ids
    )
    assert speculation.windows - speculation.ar_windows - speculation.ngram_windows == 3
    assert max(positions) == result.prompt_tokens + 2, "the third probe is the head's last work"

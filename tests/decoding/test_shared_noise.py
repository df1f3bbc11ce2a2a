"""With a seed, the text follows from the model and the settings alone, and is still distributed as p."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli import sampling
from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.speculator import Speculator
from hipfire_cli.decoding.verification import SeededVerifier
from hipfire_cli.sampling import Sampler, draw_by_noise, top_candidates
from hipfire_cli.settings import MAX_DEPTH, Settings
from tests.decoding.test_verification import CASES, SIGNIFICANCE
from tests.support.accuracy import TINY
from tests.support.engines import CLOSE, LONG, answer
from tests.support.fake_runner import FakeRunner, fake_mtp
from tests.support.passes import decode, prefill

SEEDED = replace(LONG, temperature=0.9, seed=11, max_tokens=80)
TRIALS = 40_000


@pytest.mark.parametrize("presence", [0, 1.5])
def test_one_seed_gives_one_text_with_every_drafter_and_depth(open_engine, device, presence):
    options, prompt = (
        replace(SEEDED, presence_penalty=presence),
        f"{CLOSE}\ndef close(self):\n    if self.closed:",
    )
    head, model = open_engine(device=device), open_engine(TINY, device, draft=TINY)
    expected = answer(head, options, prompt, spec="off").token_ids
    assert expected != answer(head, options, prompt, spec="off", seed=12).token_ids
    for engine, spec in (head, "mtp"), (head, "ngram"), (model, "model"):
        depths = range(1, MAX_DEPTH + 1) if presence == 0 and spec != "model" else (1, 4, MAX_DEPTH)
        for depth in depths:
            result = answer(engine, options, prompt, spec=spec, mtp_k=depth, fixed_depth=True)
            assert result.token_ids == expected
            assert result.speculation.accepted or (spec, presence) == ("ngram", 1.5)
        assert answer(engine, options, prompt, spec=spec).token_ids == expected
    twin = answer(model, options, prompt, fixed_depth=True).speculation
    assert twin.accepted == twin.drafted, "the drafter has the same noise"


def test_one_seed_gives_one_text_under_any_cost_table(open_engine, device, monkeypatch):
    engine, pick, windows = open_engine(device=device, ar_floor=False), random.Random(0), set()
    expected = answer(engine, SEEDED, spec="off").token_ids
    for per_row in 0, 0.05, 0.2, 0.5, 2:
        rows_ms = tuple(1 + per_row * row * pick.uniform(0.5, 1.5) for row in range(MAX_DEPTH + 1))
        monkeypatch.setattr(engine.loaded.speculator, "table", CostTable(rows_ms, per_row / 4, "calibrated"))
        result = answer(engine, SEEDED, mtp_k=7)
        assert result.token_ids == expected
        windows.add(result.speculation.windows)
    assert len(windows) > 2


@pytest.mark.parametrize("case", CASES)
def test_a_draw_by_noise_follows_p(case):
    p, keys = CASES[case][0], SeededVerifier(Sampler(), 5).upcoming(TRIALS)
    seen = Counter(draw_by_noise(p, key) for key in keys)
    assert (
        chisquare([seen[token] for token in p], [TRIALS * mass for mass in p.values()]).pvalue > SIGNIFICANCE
    )


def fit_to_p(verifier_type):
    """The p-value of the runs of three tokens in speculative replies, from a model that looks at one."""
    model, sampler = FakeRunner(memory=1, context=1000), Sampler(temperature=1.0, top_k=3)
    speculator = Speculator(
        model, fake_mtp(model, noise=1.5), CostTable.generic(0.05), Settings(ar_floor=False)
    )
    strategy, runs, kept = speculator.strategy("auto", None, fixed=False, sampled=True), Counter(), 0
    for seed in range(40):
        loop = speculator.loop(model.new_sequence(), strategy, verifier_type(sampler, seed))
        prefill(loop, [0, 1])
        kept += sum(window.accepted for window in decode(loop, 300))
        tokens = loop.sequence.tokens
        runs.update(zip(tokens, tokens[1:], tokens[2:], strict=False))
    assert kept > 2000
    starts = Counter(run[:2] for run in runs.elements())
    expected = {
        (*start, token): count * mass
        for start, count in starts.items()
        for token, mass in sampler.distribution(top_candidates(model.row(list(start)))).items()
        if count > 100
    }
    seen = np.array([runs[run] for run in expected])
    return chisquare(seen, list(expected.values()), ddof=len({run[:2] for run in expected}) - 1).pvalue


class NoiseByRow(SeededVerifier):
    """The mistake: noise belongs to a window, and not to a position."""

    def _new_key(self, position):
        return super()._new_key(self._position)


def test_speculative_replies_follow_p():
    assert fit_to_p(SeededVerifier) > SIGNIFICANCE


def test_noise_that_rows_share_is_caught():
    assert fit_to_p(NoiseByRow) < SIGNIFICANCE


def test_noise_that_is_not_gumbel_is_caught(monkeypatch):
    real = sampling._token_uniform
    monkeypatch.setattr(sampling, "_token_uniform", lambda *key: np.exp(-real(*key)))
    assert fit_to_p(SeededVerifier) < SIGNIFICANCE


def test_the_noise_of_a_seed_is_fixed():
    """The first value is SplitMix64's published first output from the state 1234567."""
    assert sampling._token_uniform(1234567, 1) == ((6457827717110365317 >> 12) + 0.5) / 2**52
    assert SeededVerifier(Sampler(), 7).upcoming(2) == [6345043477993772, 2064819842468408]

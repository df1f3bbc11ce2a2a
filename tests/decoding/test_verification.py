"""Whatever is drafted, the real `verify` emits tokens distributed as p."""

import random
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli.decoding import verification
from hipfire_cli.decoding.verification import residual, verify
from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.sampling import Penalties, Sampler, penalize, penalize_candidates, top_candidates

TRIALS = 200_000
SIGNIFICANCE = 0.001

_numbers = np.random.default_rng(11)
TARGET = _numbers.normal(0, 1.2, 80).astype(np.float32)
HEAD = TARGET + _numbers.normal(0, 0.7, 80).astype(np.float32)
HISTORY = np.argsort(-TARGET)[[0, 0, 0, 2, 3, 3, 9]].tolist()
PENALTIES = Penalties(repeat=1.2, presence=0.4, frequency=0.15)


def pair(sampler, head=HEAD):
    """p from the target's pool and q from the head's best 8, as the loop makes them."""
    p = sampler.distribution(top_candidates(penalize(TARGET, HISTORY, sampler.penalties)))
    return p, sampler.distribution(penalize_candidates(top_candidates(head, 8), HISTORY, sampler.penalties))


def point_mass(rank):
    p, _ = pair(Sampler(0.25))
    return p, {int(np.argsort(-TARGET)[rank]): 1.0}


CASES = {
    "cool": pair(Sampler(0.4)),
    "hot, whole pool": pair(Sampler(1.6, top_k=0)),
    "top-k": pair(Sampler(1.0, top_k=5)),
    "top-p": pair(Sampler(0.9, top_p=0.7)),
    "min-p": pair(Sampler(1.0, min_p=0.25)),
    "penalties": pair(Sampler(0.7, top_p=0.8, penalties=PENALTIES)),
    "point mass on the likeliest": point_mass(0),
    "point mass outside p": point_mass(40),
    "different support": pair(Sampler(1.0, top_k=8), head=np.where(np.arange(80) % 2, HEAD, HEAD - 9)),
}


def overlap(p, q):
    return sum(min(mass, q.get(token, 0.0)) for token, mass in p.items())


def fit(observed, expected):
    """The chi-squared test's p-value. A token outside the support is a certain failure."""
    if set(observed) - set(expected):
        return 0.0
    return chisquare(
        [observed[key] for key in expected], [TRIALS * mass for mass in expected.values()]
    ).pvalue


def drafts_from(q, stream):
    return stream.choices([Draft(token, q) for token in q], list(q.values()), k=TRIALS)


def first_tokens(p, q):
    stream, rows = random.Random(1), [p, {0: 1.0}]
    return Counter(verify((draft,), rows, stream.random)[0] for draft in drafts_from(q, stream))


@pytest.mark.parametrize("case", CASES)
def test_the_emitted_token_follows_p(case):
    p, q = CASES[case]
    assert fit(first_tokens(p, q), p) > SIGNIFICANCE


CONTROLS = [case for case in CASES if 0.3 <= overlap(*CASES[case]) <= 0.8]


def test_most_cases_overlap_enough_for_the_control():
    assert len(CONTROLS) >= 7
    p, q = CASES["different support"]
    assert set(p) - set(q) and set(q) - set(p)


@pytest.mark.parametrize("case", CONTROLS)
def test_redrawing_from_p_instead_of_the_residual_is_caught(case, monkeypatch):
    monkeypatch.setattr(verification, "residual", lambda p, q: p)
    p, q = CASES[case]
    assert fit(first_tokens(p, q), p) < SIGNIFICANCE


def test_each_later_row_follows_its_own_p():
    (p1, q1), (p2, q2), (p3, _) = CASES["top-k"], CASES["top-p"], CASES["min-p"]
    stream = random.Random(2)
    windows = [
        verify(drafts, (p1, p2, p3), stream.random)
        for drafts in zip(drafts_from(q1, stream), drafts_from(q2, stream), strict=True)
    ]
    for row, p in enumerate((p1, p2, p3)):
        seen = Counter(window[row] for window in windows if len(window) > row)
        assert set(seen) <= set(p)
        assert (
            chisquare([seen[token] for token in p], [seen.total() * p[token] for token in p]).pvalue > 0.001
        )


@pytest.mark.parametrize("draw", [0.0, 0.5, 1 - 2**-53])
def test_greedy_keeps_exactly_the_matching_prefix(draw):
    rows = [{token: 1.0} for token in (5, 6, 7, 8)]

    def window(*tokens):
        return verify([Draft(token, {token: 1.0}) for token in tokens], rows, lambda: draw)

    assert window() == [5]
    assert window(9, 6, 7) == [5]
    assert window(5, 6, 9) == [5, 6, 7]
    assert window(5, 6, 7) == [5, 6, 7, 8]


def test_a_residual_lost_to_rounding_falls_back_to_p():
    p = {1: 0.5, 2: 0.5}
    assert residual(p, {1: 0.5 + 2**-53, 2: 0.5}) == p

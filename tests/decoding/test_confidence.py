"""Drafts that stop early: when they do, and that the output still follows p."""

import random
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli.decoding.confidence import Chances, EarlyStop
from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.loop import read_drafts
from hipfire_cli.decoding.speculator import Speculator
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.sampling import Sampler, top_candidates
from hipfire_cli.settings import Settings
from tests.support.fake_runner import FakeRunner, fake_mtp
from tests.support.passes import decode, prefill

SIGNIFICANCE = 0.001


def after(tries, confidences, acceptance):
    chances, stream = Chances(), random.Random(0)
    for _ in range(tries):
        confidence = stream.choice(confidences)
        chances.record([confidence], stream.random() < acceptance(confidence))
    return chances


def test_an_honest_confidence_is_taken_at_its_word():
    chances = after(100, [0.1, 0.5, 0.95], lambda confidence: confidence)
    assert chances.trusted
    assert [chances.of(0.1), chances.of(0.95)] == pytest.approx([0.1, 0.95], abs=0.05)


@pytest.mark.parametrize(("confidence", "acceptance"), [(1.0, 0.2), (0.1, 0.9)])
def test_a_wrong_confidence_is_corrected(confidence, acceptance):
    chances = after(60, [confidence], lambda _: acceptance)
    assert not chances.trusted and chances.of(confidence) == pytest.approx(acceptance, abs=0.15)


def read(confidences, rows=(1.0, 1.2, 1.4, 1.6), step=0.0, least=0):
    """How many drafts are sent and how many are made. At this rate a row of 0.2 must bring 0.3 tokens."""
    made = []

    def drafter():
        try:
            for confidence in confidences:
                made.append(confidence)
                yield Draft(0, {}, confidence)
        finally:
            made.append("closed")

    proposed = drafter()
    drafts, count = read_drafts(proposed, EarlyStop(Chances(trust=20), rows, step, 1.5, 0.7, least))
    assert made[count:] == ["closed"]
    return len(drafts), count


def test_drafts_go_on_while_they_promise_more_than_their_row_would_earn():
    assert read([0.9, 0.9, 0.9]) == (3, 3)
    assert read([0.6, 0.4, 0.9]) == (1, 2)
    assert read([0.2, 0.9, 0.9]) == (0, 1)
    assert read([0.2, 0.9, 0.9], least=1) == (1, 1)


def test_a_dear_step_counts_only_until_it_has_been_made():
    assert read([0.4, 1.0, 1.0], step=0.3) == (1, 1)


def test_a_dear_row_is_taken_for_the_cheap_ones_after_it():
    assert read([0.9, 0.9, 0.9], rows=(1.0, 1.8, 1.85, 1.9)) == (3, 3)


class PeekingVerifier(Verifier):
    """The mistake: a draft's confidence is q of the token that was drawn."""

    def draft(self, candidates):
        draft = super().draft(candidates)
        return draft._replace(confidence=draft.q[draft.token])


def fit_to_p(verifier_type):
    """The p-value of a long reply's pairs of tokens, from a model that looks at one token."""
    model, sampler = FakeRunner(memory=1, context=20_000), Sampler(temperature=1.0, top_k=3)
    table = CostTable.from_line(10, 4, 0, "calibrated")
    speculator = Speculator(model, fake_mtp(model, noise=1.5), table, Settings(mtp_ngram=False))
    strategy = speculator.strategy("mtp", None, fixed=False, sampled=True)
    verifier, pairs, lengths = verifier_type(sampler, random.Random(0).random), Counter(), Counter()
    for _ in range(40):
        loop = speculator.loop(model.new_sequence(), strategy, verifier, by_table=True)
        prefill(loop, [0, 1])
        lengths.update(len(window.drafts) for window in decode(loop, 400) if window.unsent)
        pairs.update(zip(loop.sequence.tokens[1:], loop.sequence.tokens[2:], strict=False))
    assert lengths[1] > 100 < lengths[2], "drafts must stop early for this to test anything"

    firsts = Counter(first for first, _ in pairs.elements())
    expected = {
        (first, second): count * mass
        for first, count in firsts.items()
        for second, mass in sampler.distribution(top_candidates(model.row([first]))).items()
    }
    assert set(pairs) <= set(expected)
    seen = np.array([pairs[pair] for pair in expected])
    return chisquare(seen, list(expected.values()), ddof=len(firsts) - 1).pvalue


def test_the_output_follows_p_when_drafts_stop_early():
    assert fit_to_p(Verifier) > SIGNIFICANCE


def test_stopping_by_the_token_that_was_drawn_is_caught():
    assert fit_to_p(PeekingVerifier) < SIGNIFICANCE

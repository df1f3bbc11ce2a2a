"""A kind of drafter that the package has never heard of."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.drafter import Draft, Drafter
from hipfire_cli.engine import Engine
from hipfire_cli.sampling import Candidates, Sampler
from hipfire_cli.settings import Settings
from tests.support.engines import LONG, PENALIZED, answer


class NearestNeighbour(Drafter):
    """Finds the earlier position whose residual is most like the latest, and drafts what followed it."""

    name = "neighbour"
    step_cost = 0.01
    taps = (1, 3)

    def __init__(self, target):
        self.target = target

    def states(self, sequence):
        """One for each position, or zeros where it had none to observe."""
        return sequence.derived.setdefault(self, [0] * sequence.position)

    def observe(self, sequence):
        states = self.states(sequence)
        start, layers = len(states), []
        for layer in self.taps:
            rows, first, mask = self.target.tapped(sequence, layer, start)
            layers.append(
                self.target.backend.download(rows)[(first + np.arange(sequence.position - start)) & mask]
            )
        states += [row.ravel() / np.linalg.norm(row) for row in np.concatenate(layers, 1)]

    def propose(self, sequence, depth, sampler):
        self.observe(sequence)
        *earlier, latest = self.states(sequence)
        nearest = int(np.argmax([np.sum(state * latest) for state in earlier]))
        return [Draft(token, {token: 1.0}) for token in sequence.tokens[nearest + 2 :][:depth]]


@pytest.fixture
def engine(device, tmp_path):
    with Engine("flash-next:tiny", device=device, context=1024, settings=Settings(home=tmp_path)) as engine:
        yield engine


@pytest.mark.parametrize("options", [LONG, PENALIZED], ids=["plain", "penalized"])
def test_it_drafts_through_the_engine_and_changes_no_token(engine, options):
    expected = answer(engine, options, spec="off").token_ids
    engine.loaded.speculator.drafter = NearestNeighbour(engine.loaded.runner)
    engine.loaded.pool.latest.followers.clear()  # the head's, which it replaces
    for changes in {"fixed_depth": True, "mtp_k": 12}, {}, {"reuse_prefix": True}:
        result = answer(engine, replace(options, **changes))
        assert result.speculation.mode == "neighbour" and result.speculation.drafted > 0
        if "fixed_depth" in changes:
            assert result.speculation.accepted > 0
        if "reuse_prefix" not in changes:
            assert result.token_ids == expected
    assert answer(engine, options, reuse_prefix=True).cached_tokens > 0


def test_a_tap_is_the_residual_that_enters_its_layer(engine):
    drafter = engine.loaded.speculator.drafter = NearestNeighbour(runner := engine.loaded.runner)
    drafter.taps = (0,)
    answer(engine, max_tokens=20, fixed_depth=True)
    sequence = engine.loaded.pool.latest
    drafter.observe(sequence)
    embedding = engine.loaded.source.model.tensors["token_embd.weight"].floats()
    expected = np.tile(embedding[sequence.tokens[: sequence.position]], runner.network.streams)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(drafter.states(sequence), expected, atol=1e-6)


def test_a_draft_s_confidence_is_its_row_s_whichever_token_is_drawn():
    row = Candidates(np.array([7, 8], np.int32), np.log(np.array([0.6, 0.2], np.float32)))
    for sampler in Sampler(), Sampler(temperature=2):
        drafts = [Verifier(sampler, random.Random(seed).random).draft(row) for seed in range(20)]
        assert {draft.token for draft in drafts} == ({7, 8} if sampler.temperature else {7})
        assert [draft.confidence for draft in drafts] == pytest.approx([0.75] * 20)

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.errors import ModelError
from hipfire_cli.sampling import (
    POOL,
    Candidates,
    Penalties,
    Sampler,
    draw,
    penalize,
    penalize_candidates,
    top_candidates,
)

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
rows_with_ties = st.lists(st.integers(-6, 6), min_size=1, max_size=150).map(lambda row: np.float32(row) / 2)


def of_probabilities(*probabilities):
    return top_candidates(np.log(np.float32(probabilities)))


@quick
@given(rows_with_ties)
def test_candidates_are_sorted_with_ties_to_the_lower_id(row):
    candidates = top_candidates(row)
    assert candidates.ids.tolist() == sorted(range(len(row)), key=lambda token: (-row[token], token))[:POOL]
    assert candidates.logits.tolist() == row[candidates.ids].tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_is_an_error_on_the_host_and_from_a_device(temperature):
    row = np.arange(200, dtype=np.float32)
    row[3] = np.nan
    with pytest.raises(ModelError, match="NaN"):
        top_candidates(row)
    with pytest.raises(ModelError, match="NaN"):
        Sampler(temperature).distribution(Candidates(np.int32([3, 1]), np.float32([np.nan, 1])))


def test_penalties_follow_the_formula_within_the_window():
    row = np.float32([4, -4, 0, 4, 4])
    penalties = Penalties(repeat=2, presence=0.5, frequency=0.25, window=5)
    assert penalize(row, [4, 0, 1, 0, 2, 0], penalties).tolist() == [0.75, -8.75, -0.75, 4, 4]
    assert row.tolist() == [4, -4, 0, 4, 4]


def test_a_window_of_zero_turns_penalties_off():
    assert penalize(np.float32([1, 2]), [0, 1], Penalties(presence=9, window=0)).tolist() == [1, 2]


@quick
@given(rows_with_ties, st.lists(st.integers(0, 149), max_size=40), st.sampled_from([-0.5, 0.0, 1.5]))
def test_penalizing_candidates_equals_penalizing_their_row(row, history, presence):
    history = [token % len(row) for token in history]
    penalties = Penalties(repeat=2, presence=presence, frequency=0.25, window=16)  # No rounding.
    ours = penalize_candidates(top_candidates(row, len(row)), history, penalties)
    whole = top_candidates(penalize(row, history, penalties), len(row))
    assert ours.ids.tolist() == whole.ids.tolist()
    assert ours.logits.tolist() == whole.logits.tolist()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(0), {1: 1}),
        (Sampler(1), {1: 50, 2: 25, 0: 15, 3: 10}),
        (Sampler(0.5), {1: 2500, 2: 625, 0: 225, 3: 100}),
        (Sampler(1, top_k=2), {1: 50, 2: 25}),
        (Sampler(1, top_p=0.76), {1: 50, 2: 25, 0: 15}),
        (Sampler(1, top_p=0), {1: 1}),
        (Sampler(1, min_p=0.29), {1: 50, 2: 25, 0: 15}),
        (Sampler(1, min_p=1), {1: 1}),
        (Sampler(1, min_p=0.29, top_p=0.8), {1: 50, 2: 25}),  # Top-p is of the mass that min-p left.
        (Sampler(1e-30), {1: 1}),
    ],
)
def test_distribution(sampler, expected):
    total = sum(expected.values())
    assert sampler.distribution(of_probabilities(0.15, 0.5, 0.25, 0.1)) == pytest.approx(
        {token: weight / total for token, weight in expected.items()}
    )


def test_top_k_defaults_to_20_and_0_is_the_whole_pool():
    flat = top_candidates(np.zeros(100, np.float32))
    assert list(Sampler(1).distribution(flat)) == list(range(20))
    assert list(Sampler(1, top_k=0).distribution(flat)) == list(range(POOL))


def test_a_masked_token_has_no_mass():
    assert Sampler(1).distribution(top_candidates(np.float32([0, -math.inf]))) == {0: 1.0}


def test_draw_splits_the_unit_interval_by_weight():
    assert [draw({7: 1.0, 3: 3.0}, lambda u=u: u) for u in (0, 0.24, 0.25, 0.999)] == [7, 7, 3, 3]

import pytest

from hipfire_cli.decoding.policy import Acceptance, best_depth


def test_estimates_start_at_the_prior():
    assert Acceptance().expected_tokens(2) == pytest.approx([1, 1.7, 2.19])


def test_drafts_after_a_rejection_are_not_counted():
    acceptance = Acceptance()
    acceptance.record(drafted=3, accepted=1)
    pooled = (1 + 1.4) / (2 + 2)
    a1, a2, a3 = (1 + 4 * pooled) / 5, 4 * pooled / 5, pooled
    assert acceptance.expected_tokens(3)[-1] == pytest.approx(1 + a1 + a1 * a2 + a1 * a2 * a3)


def test_the_best_depth_has_the_most_tokens_per_cost():
    assert best_depth([1, 1.8, 2.2], [1, 1.2, 1.6]) == (1, 1.5)
    assert best_depth([1, 1.5], [1, 1.5]) == (0, 1)
    assert best_depth([1, 1.1, 1.2], [1, 2, 3], least=1)[0] == 1

import pytest

from hipfire_cli.speculation.chooser import Acceptance, best_depth
from hipfire_cli.speculation.ngrams import NgramPool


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


def test_the_pool_proposes_what_last_followed_the_match():
    pool, tokens = NgramPool(match=2, longest=3), [1, 2, 3, 4, 5, 6, 1]
    assert pool.propose(tokens) == []
    tokens += [2]
    assert pool.propose(tokens) == [3, 4, 5]
    tokens += [9, 8, 7, 1, 2]
    assert pool.propose(tokens) == [9, 8, 7]


def test_the_pool_continues_a_cycle_and_copes_with_a_short_prompt():
    assert NgramPool(match=2, longest=5).propose([1, 2, 1, 2]) == [1, 2, 1, 2, 1]
    assert NgramPool(match=5, longest=3).propose([1, 1]) == []

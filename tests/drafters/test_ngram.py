from hipfire_cli.drafters.ngram import NgramDrafter
from tests.support.fake_runner import FakeRunner


def sequence_of(tokens):
    sequence = FakeRunner(can_rewind=True).new_sequence()
    sequence.resume(tokens)
    return sequence


def proposed(drafter, sequence, depth):
    return [draft.token for draft in drafter.propose(sequence, depth, None)]


def test_it_proposes_what_last_followed_the_match():
    drafter, sequence = NgramDrafter(match=2), sequence_of([1, 2, 3, 4, 5, 6, 1])
    assert proposed(drafter, sequence, 3) == []
    sequence.tokens += [2]
    assert proposed(drafter, sequence, 3) == [3, 4, 5]
    sequence.tokens += [9, 8, 7, 1, 2]
    assert proposed(drafter, sequence, 3) == [9, 8, 7]


def test_it_continues_a_cycle_and_copes_with_a_short_prompt():
    assert proposed(NgramDrafter(match=2), sequence_of([1, 2, 1, 2]), 5) == [1, 2, 1, 2, 1]
    assert proposed(NgramDrafter(match=5), sequence_of([1, 1]), 3) == []


def test_it_knows_only_the_sequence_s_present_tokens():
    drafter, sequence = NgramDrafter(match=2), sequence_of([1, 2, 3, 1, 2])
    assert proposed(drafter, sequence, 1) == [3]
    assert proposed(drafter, sequence_of([5, 1, 2]), 1) == []
    sequence.resume([1, 2, 4, 1, 2])
    assert proposed(drafter, sequence, 1) == [4]

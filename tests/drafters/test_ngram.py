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


def test_it_keeps_to_the_longest_match_past_a_later_short_one():
    sequence = sequence_of([7, 8, 1, 2, 3, 4, 5, 0, 1, 2, 9, 2, 3, 6, 7, 8, 1, 2])
    assert proposed(NgramDrafter(match=2), sequence, 4) == [3, 4, 5, 0]


def test_a_longer_match_is_surer():
    text = list(range(100))
    short, long = (NgramDrafter(5).propose(sequence_of(text + text[80 - n : 80]), 15, None) for n in (5, 70))
    assert [draft.token for draft in short] == [draft.token for draft in long] == text[80:95]
    assert short[0].confidence < short[-1].confidence < long[0].confidence == long[-1].confidence < 1

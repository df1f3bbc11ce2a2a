"""Going back: to any position, within a pass, to a checkpoint or to the start."""

import pytest

from hipfire_cli.runtime.feed import Span
from tests.support.accuracy import TINY, TINY_SIDECAR, golden_ids
from tests.support.passes import load

IDS = golden_ids().tolist()


def next_bytes(model):
    """Of the trunk and the head, for the next few tokens."""
    position = model.position
    trunk = model.logits(IDS[position : position + 5]).tobytes()
    model.commit(5)
    return trunk + model.head_logits(IDS[position + 5])[-5:].tobytes()


def read_to(model, end):
    """Through decode passes, whose bits do not depend on where they are cut."""
    while (start := model.position) < end:
        model.logits(IDS[start : min(start + 12, end)])
        model.commit(min(12, end - start))
        model.mtp.observe(model.follow_with(IDS[model.position]))


def prefill_to(model, end):
    model.prefill(IDS[model.position : end])
    model.mtp.observe(model.follow_with(IDS[end]))


@pytest.mark.parametrize(
    ("asked", "reached"), [(200, 160), (155, 155), (150, 150), (149, 138), (138, 138), (137, 30), (29, 0)]
)
def test_a_rewind_goes_to_the_nearest_place_that_it_can_with_its_followers(backend, asked, reached):
    model = load(backend, TINY, TINY_SIDECAR)
    read_to(model, reached)
    expected = next_bytes(model)
    model.reset()
    for end in 30, 138:
        read_to(model, end)
        model.sequence.checkpoint()
    read_to(model, 160)
    assert model.sequence.rewind(asked) == reached == model.mtp.head.follower_of(model.sequence).position
    assert model.sequence.tokens == IDS[: min(asked, 160) + 1]
    assert next_bytes(model) == expected


def test_a_resume_goes_no_further_than_a_follower_that_needs_taps_can(cpu):
    model = load(cpu, TINY, TINY_SIDECAR)
    for end in 40, 100:
        prefill_to(model, end)
        model.sequence.checkpoint()
    prefill_to(model, 150)
    del model.mtp.head.follower_of(model.sequence).checkpoints[1]
    assert model.sequence.resume(IDS[:120]) == 40


def test_a_resume_never_keeps_what_decode_read_and_a_snapshot_remembers_where_that_began(cpu):
    model = load(cpu, TINY, TINY_SIDECAR)
    for read, end in (prefill_to, 40), (prefill_to, 60), (read_to, 80), (prefill_to, 120):
        read(model, end)
        if end != 60:
            model.sequence.checkpoint()
    copy = model.runner.new_sequence()
    model.mtp.observe(copy)
    copy.restore(model.sequence.snapshot())
    for sequence in model.sequence, copy:
        assert (sequence.position, sequence.outline.stops) == (120, (40,))
        assert sequence.resume(IDS[:150]) == sequence.prefilled == 40


def test_a_pass_that_was_interrupted_must_be_rewound(cpu):
    model = load(cpu, TINY)
    model.prefill(IDS[:10])
    model.sequence.begin_pass(1)
    with pytest.raises(ValueError, match="must be rewound"):
        model.runner.logits(Span(model.sequence, [1]))
    assert model.sequence.rewind(10) == 0

"""The loop, drafters, chooser and floor together, on a toy model with a simulated clock."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.speculator import Speculator
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.draft_model import ModelDrafter
from hipfire_cli.sampling import Penalties, Sampler, penalize
from hipfire_cli.settings import MAX_DEPTH, Settings
from tests.support.fake_runner import FakeRunner, fake_mtp
from tests.support.passes import decode, prefill

PROMPT = [(7 * index * index + index) % 20 for index in range(37)]
GREEDY = Sampler()
SAMPLED = Sampler(temperature=1.0)
PENALIZED = Sampler(penalties=Penalties(repeat=1.3, presence=0.7, frequency=0.2, window=6))
DEFAULTS = Settings()


def with_head(settings=DEFAULTS, table=None, model=None, **head):
    model = model or FakeRunner()
    drafter = fake_mtp(model, **head)
    return Speculator(model, drafter, table or CostTable.generic(0.05), settings, model.clock)


def with_draft_model(**small):
    model = FakeRunner()
    drafter = ModelDrafter(FakeRunner(noise=1.0, clock=model.clock, ms=(1, 0.1), **small), model)
    return Speculator(model, drafter, CostTable.generic(drafter.step_cost), DEFAULTS, model.clock)


def run(
    speculator,
    sampler=GREEDY,
    *,
    sequence=None,
    spec="auto",
    k=None,
    fixed=False,
    seed=None,
    prompt=PROMPT,
    limit=120,
    **keywords,
):
    strategy = speculator.strategy(spec, k, fixed=fixed, sampled=sampler.temperature > 0)
    verifier = Verifier(sampler, random.Random(seed or 0).random)
    loop = speculator.loop(
        sequence or speculator.runner.new_sequence(),
        strategy,
        verifier,
        by_table=seed is not None,
        **keywords,
    )
    prefill(loop, prompt)
    speculator.runner.calls.clear()
    return list(decode(loop, limit)), loop.policy.retirement


def ids(windows):
    return [token for window in windows for token in window.emitted]


def sources(windows):
    return [window.source for window in windows]


def plain_greedy(sampler, prompt=PROMPT, limit=120, model=None):
    model, tokens = model or FakeRunner(), list(prompt)
    for _ in range(limit):
        tokens.append(int(np.argmax(penalize(model.row(tokens), tokens, sampler.penalties))))
    return tokens[len(prompt) :]


DRAFTERS = {
    "head": with_head,
    "rewinding model": lambda: with_draft_model(can_rewind=True),
    "recurrent model": with_draft_model,
    "model with a larger vocabulary": lambda: with_draft_model(vocabulary=32, can_rewind=True),
    "model with a smaller vocabulary": lambda: with_draft_model(vocabulary=21),
    "model with a shorter context": lambda: with_draft_model(context=70, can_rewind=True),
}


@pytest.mark.parametrize("sampler", [GREEDY, PENALIZED], ids=["plain", "penalized"])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_greedy_output_is_ars_at_every_depth(drafter, sampler):
    speculator, expected = DRAFTERS[drafter](), plain_greedy(sampler)
    for depth in range(1, MAX_DEPTH + 1):
        windows, _ = run(speculator, sampler, k=depth, fixed=True)
        assert ids(windows) == expected
        assert max(len(window.drafts) for window in windows) == depth
        assert 0 < sum(window.accepted for window in windows) < sum(len(window.drafts) for window in windows)
    assert ids(run(speculator, sampler)[0]) == expected


@pytest.mark.parametrize("can_rewind", [True, False])
def test_a_draft_model_stays_in_step_through_rejections_and_takeovers(can_rewind):
    model, small = FakeRunner(memory=2), FakeRunner(memory=2, noise=1.0, can_rewind=can_rewind, ms=(2, 0))
    speculator = Speculator(model, ModelDrafter(small, model), CostTable.generic(0.2), DEFAULTS)
    sequence = model.new_sequence()
    windows, _ = run(speculator, Sampler(temperature=0.4), sequence=sequence, seed=3, limit=400)
    tokens = PROMPT + ids(windows)
    assert sources(windows).count("ngram") > 5 < sources(windows).count("model")
    verifier = Verifier(GREEDY, random.random)
    assert [draft[:2] for draft in speculator.drafter.propose(sequence, 3, verifier)] == [
        (token, {token: 1.0}) for token in plain_greedy(GREEDY, tokens, 3, small)
    ]
    assert small.follower_of(sequence).tokens[: len(tokens)] == tokens
    assert small.follower_of(sequence).position >= len(tokens)


def test_a_perfect_head_is_always_accepted_under_penalties():
    sampler = Sampler(penalties=Penalties(presence=1.5, frequency=0.3, window=3))
    windows, _ = run(with_head(noise=0.0), sampler, k=7, fixed=True)
    assert [window.accepted for window in windows] == [7] * 15


@pytest.mark.parametrize("limit", range(1, 10))
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:1]], ids=["long", "one token"])
def test_no_window_runs_past_the_limit_or_the_context(prompt, limit):
    speculator = with_head(model=FakeRunner(context=len(prompt) + limit), noise=0.0)
    windows, _ = run(speculator, k=7, fixed=True, prompt=prompt, limit=limit)
    assert ids(windows) == plain_greedy(GREEDY, prompt, limit)


def test_the_pool_takes_over_from_a_weaker_head_and_the_head_keeps_up():
    windows, retirement = run(with_head(model=FakeRunner(memory=1), noise=1.5))
    assert ids(windows) == plain_greedy(GREEDY, model=FakeRunner(memory=1))
    assert sources(windows)[:4] == ["ar", "mtp", "mtp", "mtp"]
    assert len(ids(window for window in windows if window.free)) > 80
    assert retirement is None


def test_a_pool_that_was_never_tried_can_still_prove_cheaper_than_a_perfect_head():
    table = CostTable.from_line(10, 2, 1, "calibrated")
    windows, _ = run(with_head(table=table, model=FakeRunner(memory=1), noise=0.0), seed=1, limit=200)
    assert sources(windows)[4] == "mtp" and sources(windows)[-10:-1] == ["ngram"] * 9


def test_a_takeover_is_declined_when_rows_are_dear():
    model = FakeRunner(memory=1)
    dear = CostTable.from_line(10, 11, 0, "calibrated")
    windows, _ = run(Speculator(model, None, dear, replace(DEFAULTS, ar_floor=False), model.clock))
    assert set(sources(windows)) == {"ar"}


def test_a_useless_head_retires_at_the_first_decision_and_does_no_more_work():
    speculator = with_head(useless=True)
    windows, retirement = run(speculator)
    assert "accepted nothing" in retirement
    assert sources(windows)[:4] == ["ar", "mtp", "mtp", "mtp"] and "mtp" not in sources(windows)[4:]
    calls = speculator.runner.calls
    fourth_pass = [index for index, call in enumerate(calls) if call == "candidates"][3]
    assert set(calls[fourth_pass:]) == {"candidates"}
    assert "mtp" in sources(run(speculator)[0]), "the next request probes again"


def test_the_pool_outlives_retirement():
    windows, retirement = run(with_head(model=FakeRunner(memory=1), useless=True))
    assert retirement and "ngram" in sources(windows)


@pytest.mark.parametrize("known_to", ["clock", "table"])
def test_dear_rows_retire_a_perfect_head_at_the_first_decision(known_to):
    table = CostTable.from_line(10, 15, 0, "calibrated") if known_to == "table" else None
    speculator = with_head(table=table, model=FakeRunner(ms=(10, 15)), noise=0.0)
    windows, retirement = run(speculator, seed=1 if table else None)
    assert "cost more" in retirement
    assert sources(windows).count("mtp") == 3


def test_a_tie_retires():
    windows, retirement = run(with_head(table=CostTable.from_line(8, 8, 0, "calibrated"), noise=0.0), seed=1)
    assert retirement and sources(windows).count("mtp") == 3


@pytest.mark.parametrize("reading", [0.0, math.nan, math.inf])
def test_an_invalid_timing_retires(reading):
    model = FakeRunner()
    speculator = Speculator(model, fake_mtp(model), CostTable.generic(0.1), DEFAULTS, lambda: reading)
    windows, retirement = run(speculator)
    assert "invalid timing" in retirement
    assert ids(windows) == plain_greedy(GREEDY)


def test_one_stall_does_not_retire_a_good_head():
    speculator = with_head(noise=0.5)
    loop = speculator.loop(
        speculator.runner.new_sequence(),
        speculator.strategy("mtp", None, fixed=False, sampled=False),
        Verifier(GREEDY, random.random),
        by_table=False,
    )
    prefill(loop, PROMPT)
    for index, _ in enumerate(decode(loop, 60)):
        speculator.runner.base_ms = 500 if index == 1 else 10
    assert loop.policy.retirement is None


def test_the_clock_cannot_change_a_loop_that_goes_by_the_table():
    quick, slow = (run(with_head(model=FakeRunner(ms=(10, ms))), SAMPLED, seed=5)[0] for ms in (0.1, 50))
    assert ids(quick) == ids(slow) and sources(quick) == sources(slow)
    assert sources(slow).count("mtp") > 20


def test_without_the_floor_a_bad_head_rests_and_is_tried_again():
    speculator = with_head(replace(DEFAULTS, ar_floor=False, mtp_ngram=False), useless=True)
    windows, retirement = run(speculator, limit=300)
    assert retirement is None
    assert sources(windows)[0] == "mtp", "no AR step is timed"
    assert sources(windows).count("ar") > 200
    assert "mtp" in sources(windows)[200:]


def test_switching_off_sampled_speculation_leaves_greedy_alone():
    speculator = with_head(replace(DEFAULTS, mtp_sampled=False))
    assert set(sources(run(speculator, SAMPLED)[0])) == {"ar"}
    assert "mtp" in sources(run(speculator)[0])


def test_switching_off_takeovers():
    speculator = with_head(replace(DEFAULTS, mtp_ngram=False), model=FakeRunner(memory=1))
    assert "ngram" not in sources(run(speculator)[0])
    assert "ngram" in sources(run(speculator, spec="ngram")[0])


def test_an_unsure_draft_is_not_sent_unless_confidence_is_off_or_the_depth_is_fixed():
    windows, _ = run(with_head(noise=1.5), spec="mtp", limit=60)
    assert {len(window.drafts) for window in windows if window.unsent} >= {1, 2}
    for choice in {"confidence": False}, {"fixed": True}:
        windows, _ = run(with_head(noise=1.5), spec="mtp", limit=60, **choice)
        assert not any(window.unsent for window in windows)


def test_a_draft_model_makes_no_draft_after_one_that_is_not_sent():
    speculator = with_draft_model(can_rewind=True)
    windows, _ = run(speculator, spec="model", k=8)
    assert max(window.unsent for window in windows) == 1
    made = sum(len(window.drafts) + window.unsent for window in windows)
    assert speculator.drafter.runner.calls.count("candidates") == made


def test_a_drafter_that_drafts_at_once_is_asked_for_little_more_than_it_sends():
    speculator = with_head(replace(DEFAULTS, mtp_ngram=False), noise=2.0)

    def chained(span, depth, _sampler, _history):
        guesses, steps = [], []
        for candidates in speculator.drafter._one_by_one(span, depth, guesses):
            guesses.append(int(candidates.ids[0]))
            steps.append(candidates)
        return iter(steps)

    speculator.drafter.drafts_at_once, speculator.drafter._chained = True, chained
    windows, _ = run(speculator, k=MAX_DEPTH)
    made = [len(window.drafts) + window.unsent for window in windows]
    assert sum(made) == speculator.runner.calls.count("draft") and 0 < max(made) < 8


def copies(settings=DEFAULTS, model=None, **options):
    """The toy model soon repeats itself for ever."""
    model = model or FakeRunner(memory=1)
    windows, _ = run(Speculator(model, None, CostTable.generic(0), settings, model.clock), **options)
    assert ids(windows) == plain_greedy(GREEDY, model=FakeRunner(memory=1))
    return [len(window.drafts) for window in windows if window.free]


def test_copies_grow_with_the_match():
    lengths = copies()
    assert lengths[0] < max(lengths) == MAX_DEPTH


@pytest.mark.parametrize(
    ("settings", "options", "longest"),
    [
        ({"ngram_max": 3}, {}, 3),
        ({"ngram_max": 6}, {}, 6),
        ({}, {"spec": "ngram", "k": 5}, 5),
        ({}, {"fixed": True}, 3),
    ],
)
def test_a_given_limit_caps_the_copies(settings, options, longest):
    assert max(copies(replace(DEFAULTS, **settings), **options)) == longest


def test_plans_for_long_copies_are_recorded_when_needed_and_their_time_is_not_held_against_them():
    idle, quick, slow = (FakeRunner(memory=1, recording_ms=ms) for ms in (0, 0, 5000))
    run(with_head(model=idle), limit=1)
    assert max(idle.recorded) == 4
    assert copies(model=slow) == copies(model=quick)
    assert slow.backend.compiled > 2


def test_recording_a_plan_is_not_held_against_the_head():
    speculator = with_head(model=FakeRunner(recording_ms=5000), noise=0.5)
    speculator.runner.warm_up = lambda rows: None
    windows, retirement = run(speculator, limit=60)
    assert sum(window.cold for window in windows) > 1 and retirement is None

"""Whole requests against the real policy, with the two published fits as the clock."""

import random
import statistics

import pytest

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.loop import read_drafts
from hipfire_cli.decoding.policy import ArTimings, ClockPrices, FixedPolicy, PricedPolicy, TablePrices
from hipfire_cli.decoding.window import Window
from hipfire_cli.drafters.drafter import Draft

STRIX_HALO = CostTable.from_line(30.5, 6.9, 0.0, "published")
R9700 = CostTable.from_line(30.3, 14.8, 0.0, "published")
TOKENS = 256
REQUESTS = 200
# Each gives a draft's confidence and its real chance, which is `acceptance` on average.
DRAFTERS = {
    "always sure": lambda acceptance, stream: (1.0, acceptance),
    "never sure": lambda acceptance, stream: (0.15, acceptance),
    "sure at random": lambda acceptance, stream: (stream.random(), acceptance),
    "honest": lambda acceptance, stream: (stream.betavariate(acceptance, 1 - acceptance),) * 2,
}


def request_ms(policy, device, acceptance, seed, jitter=0.0, drafter="always sure"):
    stream = random.Random(seed)
    position, total = 0, 0.0
    while position < TOKENS:
        choice = policy.choose(TOKENS - position - 1, ())
        made = [DRAFTERS[drafter](acceptance, stream) for _ in range(choice.depth)]
        drafts, read = read_drafts([Draft(0, {}, confidence) for confidence, _ in made], choice.stop)
        depth, accepted = len(drafts), 0
        while accepted < depth and stream.random() < made[accepted][1]:
            accepted += 1
        ms = device.window_ms(depth)
        seen = ms * stream.lognormvariate(0, jitter) if jitter else ms
        policy.record(Window("", position, [0] * depth, [0] * (accepted + 1), 0, seen, unsent=read - depth))
        position += accepted + 1
        total += ms
    return total


def best_fixed_ms(device, acceptance):
    """The long-run time of the best depth, which spares the fixed choices any cost at the request's end."""
    return min(
        TOKENS * device.window_ms(depth) / sum(acceptance**step for step in range(depth + 1))
        for depth in range(4)
    )


def priced(prices, *, confidence=True):
    return PricedPolicy(prices, deepest=3, free_min=3, floor=True, confidence=confidence)


@pytest.mark.parametrize(("table", "tokens"), [(STRIX_HALO, [1.23, 1.45, 1.68]), (R9700, [1.49, 1.98, 2.47])])
def test_published_fits_give_the_break_even_figures(table, tokens):
    assert [round(table.break_even(depth), 2) for depth in (1, 2, 3)] == tokens


CASES = [
    *(("always sure", confidence, tenths / 10) for confidence in (False, True) for tenths in range(1, 10)),
    *((drafter, True, acceptance) for drafter in list(DRAFTERS)[1:] for acceptance in (0.2, 0.5, 0.8)),
]


@pytest.mark.parametrize("device", [STRIX_HALO, R9700], ids=["strix-halo", "r9700"])
@pytest.mark.parametrize(("drafter", "confidence", "acceptance"), CASES)
def test_seeded_requests_come_close_to_the_best_fixed_choice(device, acceptance, drafter, confidence):
    policies = [priced(TablePrices(device), confidence=confidence) for _ in range(REQUESTS)]
    times = [
        request_ms(policy, device, acceptance, seed, drafter=drafter) for seed, policy in enumerate(policies)
    ]
    over_best = statistics.mean(times) / best_fixed_ms(device, acceptance)
    worst_over_ar = max(times) / request_ms(FixedPolicy(0), device, acceptance, 0)
    retired = statistics.mean(policy.retirement is not None for policy in policies)
    print(f"over best {over_best:.3f}, worst over AR {worst_over_ar:.3f}, retired {retired:.3f}")

    assert over_best <= 1.05
    assert worst_over_ar <= 1.03
    assert retired <= 0.05 or acceptance < 0.7


@pytest.mark.parametrize("acceptance", [0.2, 0.8])
@pytest.mark.parametrize("row_share", [0.03, 0.5, 1.0])
def test_a_noisy_clock_corrects_a_wrong_table(row_share, acceptance):
    device = CostTable.from_line(10.0, 10.0 * row_share, 0.0, "calibrated")
    timings = ArTimings()
    times = [
        request_ms(
            priced(ClockPrices(CostTable.generic(0.1), timings)), device, acceptance, seed, jitter=0.05
        )
        for seed in range(30)
    ]
    # At acceptance 0.2 half of all probes accept nothing, and retiring then forgoes up to a sixth.
    assert statistics.mean(times) / best_fixed_ms(device, acceptance) <= (1.05 if acceptance > 0.5 else 1.12)
    assert max(times) <= 1.03 * TOKENS * device.window_ms(0)


@pytest.mark.parametrize("device", [STRIX_HALO, R9700], ids=["strix-halo", "r9700"])
def test_an_honest_confidence_beats_every_fixed_depth(device):
    times = [
        request_ms(priced(TablePrices(device)), device, 0.6, seed, drafter="honest") for seed in range(30)
    ]
    assert statistics.mean(times) < 0.95 * best_fixed_ms(device, 0.6)

"""Whole requests against the real policy, with the two published fits as the clock."""

import random
import statistics

import pytest

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.policy import ArTimings, ClockPrices, FixedPolicy, PricedPolicy, TablePrices
from hipfire_cli.decoding.window import Window

STRIX_HALO = CostTable.from_line(30.5, 6.9, 0.0, "published")
R9700 = CostTable.from_line(30.3, 14.8, 0.0, "published")
TOKENS = 256
REQUESTS = 200


def request_ms(policy, device, acceptance, seed, jitter=0.0):
    stream = random.Random(seed)
    position, total = 0, 0.0
    while position < TOKENS:
        depth = policy.choose(TOKENS - position - 1, ()).depth
        accepted = 0
        while accepted < depth and stream.random() < acceptance:
            accepted += 1
        ms = device.window_ms(depth)
        seen = ms * stream.lognormvariate(0, jitter) if jitter else ms
        policy.record(Window("mtp" if depth else "ar", position, [0] * depth, [0] * (accepted + 1), 0, seen))
        position += accepted + 1
        total += ms
    return total


def best_fixed_ms(device, acceptance):
    """The long-run time of the best depth, which spares the fixed choices any cost at the request's end."""
    return min(
        TOKENS * device.window_ms(depth) / sum(acceptance**step for step in range(depth + 1))
        for depth in range(4)
    )


def priced(prices, *, floor=True):
    return PricedPolicy(prices, deepest=3, free_min=3, floor=floor)


@pytest.mark.parametrize(("table", "tokens"), [(STRIX_HALO, [1.23, 1.45, 1.68]), (R9700, [1.49, 1.98, 2.47])])
def test_published_fits_give_the_break_even_figures(table, tokens):
    assert [round(table.break_even(depth), 2) for depth in (1, 2, 3)] == tokens


@pytest.mark.parametrize("acceptance", [tenths / 10 for tenths in range(1, 10)])
@pytest.mark.parametrize("device", [STRIX_HALO, R9700], ids=["strix-halo", "r9700"])
def test_seeded_requests_come_close_to_the_best_fixed_choice(device, acceptance):
    policies = [priced(TablePrices(device)) for _ in range(REQUESTS)]
    times = [request_ms(policy, device, acceptance, seed) for seed, policy in enumerate(policies)]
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

"""The choice of context and expert placement, on a made-up model of Flash-Next's proportions."""

import re
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.runtime.memory_plan import USEFUL_CONTEXT, ArenaSize, Needs, Planner
from tests.support.systems import WINDOWS

GB = 10**9
LAYER, LAYERS, DENSE, SCRATCH, PER_TOKEN, TRAINED = 1_500_000_000, 48, 6 * GB, GB, 30_000, 262144
WHOLE = DENSE + LAYERS * LAYER + SCRATCH


def plan(available, host=100 * GB, context=None, layers=None, cache=0, **device):
    def needs(context):
        return Needs(DENSE + LAYERS * LAYER, context * PER_TOKEN, SCRATCH, (LAYER,) * LAYERS)

    planner = Planner(needs, "the card", available, host, cache, **device)
    return planner.plan(context or TRAINED, reducible=context is None, device_layers=layers)


def test_a_model_that_fits_stays_whole():
    whole = plan(100 * GB)
    assert (whole.context, whole.host_experts, whole.placement) == (TRAINED, 0, "device")


def test_the_context_shrinks_before_experts_leave():
    shorter = plan(WHOLE + 40_000 * PER_TOKEN)
    assert (shorter.context, shorter.device_layers) == (39936, LAYERS)


def test_a_small_card_keeps_a_useful_context_and_as_many_layers_as_fit():
    split = plan(31 * GB)
    assert (split.device_layers, split.host_experts, split.placement) == (14, 34 * LAYER, "device-14-layers")
    assert split.scratch == SCRATCH + LAYER and split.context == 49920


def test_a_given_context_or_layer_count_is_obeyed():
    assert plan(31 * GB, context=TRAINED).device_layers == 9
    assert plan(100 * GB, layers=3).device_layers == 3
    assert plan(100 * GB, layers=1000).placement == "device"


GIB = 1 << 30


@pytest.mark.parametrize(
    ("host", "resident", "share"), [(88 * GIB, 0, 0.29), (58 * GIB, 10, 0.11), (52 * GB, 14, 0)]
)
def test_whole_layers_become_a_cache_as_far_as_the_host_has_room(host, resident, share):
    cached, whole_layers = plan(31 * GB, host, cache=None), plan(31 * GB, host)
    assert cached.fits and cached.context == whole_layers.context
    assert (cached.device_layers, round(cached.cached_share, 2)) == (resident, share)
    assert (cached.placement == whole_layers.placement) == (not share)


def test_a_model_that_nearly_fits_pins_no_more_than_an_ample_cache_needs():
    nearly = plan(WHOLE - LAYER, cache=None)
    assert nearly.device_layers > 35 and 2 / 3 <= nearly.cached_share < 0.8
    assert plan(100 * GB, cache=None).placement == "device"


def test_a_given_cache_size_is_obeyed_and_a_given_layer_count_gets_no_cache_of_itself():
    assert (plan(100 * GB, cache=GB).device_layers, plan(100 * GB, cache=GB).expert_cache) == (0, GB)
    assert plan(31 * GB, 60 * GB, cache=GB).device_layers == 8
    assert plan(31 * GB, layers=3, cache=None).expert_cache == 0
    assert plan(31 * GB, layers=3, cache=GB).placement == "device-3-layers-cache-0"
    remedy = re.search(r"--expert-cache (\d+) would fit", plan(31 * GB, cache=40 * GB).refusal)
    assert plan(31 * GB, cache=int(remedy[1]) << 20).fits


def test_unified_memory_overflows_to_the_host_with_no_cache_or_landing():
    halo = partial(plan, cache=None, unified=True, ram_backed=True)
    stock = halo(61 * GIB, 118 * GIB)
    assert stock.fits and stock.host_experts and (stock.expert_cache, stock.scratch) == (0, SCRATCH)
    assert "smaller" in halo(30 * GIB, 58 * GIB).refusal, "both halves are the same RAM"
    assert ("Variable Graphics Memory" if WINDOWS else "ttm.pages_limit") in halo(4 * GIB, 118 * GIB).refusal
    assert ("Adrenalin" if WINDOWS else "BIOS") in plan(60 * GIB, 10 * GIB, cache=None, unified=True).refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"available": 31 * GB, "layers": 20}, "7.5 GB too much: the card has 31.0 GB.*smaller"),
        ({"available": 12 * GB, "context": TRAINED}, r"4.4 GB too much.*-c \d+ would fit"),
        (
            {"available": 31 * GB, "host": 40 * GB},
            "need 51.0 GB, 11.0 GB too much: the host has 40.0 GB.*smaller",
        ),
        ({"available": 8 * GB}, "needs 8.5 GB .6.0 GB of weights., 508 MB too much.*smaller"),
    ],
)
def test_a_refusal_says_by_how_much_and_what_would_fit(arguments, message):
    assert re.search(message, plan(**arguments).refusal)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.integers(0, 100 * GB),
    st.integers(0, 100 * GB),
    st.none() | st.integers(1, 2 * TRAINED),
    st.none() | st.integers(0, LAYERS),
)
def test_a_plan_fits_or_is_refused_with_a_remedy_that_does(available, host, context, layers):
    made = plan(available, host, context, layers)
    assert made.fits == (made.refusal is None)
    cached = plan(available, host, context, layers, cache=None)
    assert (cached.fits, cached.context) == (made.fits, made.context), "the cache costs no model its place"
    if made.fits:
        assert made.context == (context or made.context) and layers in (None, made.device_layers)
        assert made.weights + made.host_experts == DENSE + LAYERS * LAYER
        if layers is None and made.host_experts:
            more = plan(available, host, context or min(made.context, USEFUL_CONTEXT), made.device_layers + 1)
            assert more.refusal
    elif "LAYERS=" in made.refusal:
        assert plan(available, host, context, int(made.refusal.split("=")[1].split()[0])).fits
    elif " -c " in made.refusal:
        assert plan(available, host, int(made.refusal.split(" -c ")[1].split()[0]), layers).fits


ARENA = ArenaSize(2048, 400_000_000, TRAINED)


def chunked(available, arena=ARENA, cache=None, context=None, **device):
    def needs(context):
        experts = (LAYER,) * LAYERS
        return Needs(DENSE + sum(experts), context * PER_TOKEN, SCRATCH, experts, 0, 2048, arena, 512)

    planner = Planner(needs, "the card", available, 100 * GB, cache, **device)
    return planner.plan(context or TRAINED, reducible=context is None, device_layers=None)


@pytest.mark.parametrize(
    ("available", "more", "own", "chunk"),
    [
        (20 * GB, {}, 2048, 32768),
        (12 * GB, {"cache": 2 * GB, "context": 32768}, 2048, 8192),  # 14 slots lend 1.97 GB
        (16 * GB, {"context": 5000}, 2048, 5000),
        (16 * GB, {"cache": 0, "context": 32768}, 2048, 2048),
        (16 * GB, {"arena": ArenaSize(2048, 400_000_000, 2048)}, 2048, 2048),
        (100 * GB, {}, 8192, 8192),
    ],
)
def test_a_chunk_grows_into_what_the_cache_can_lend_or_is_left_over(available, more, own, chunk):
    found = chunked(available, **more)
    assert (found.own_chunk, found.chunk, bool(found.borrowed)) == (own, chunk, chunk > own)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(7 * GB, 110 * GB), st.sampled_from([None, 0, 3 * GB]), st.booleans())
def test_a_longer_chunk_costs_no_context_layer_or_slot(available, cache, unified):
    fixed, grown = (chunked(available, arena, cache, unified=unified) for arena in (None, ARENA))
    sizes = {name: getattr(fixed, name) for name in ("scratch", "chunk", "own_chunk", "borrowed")}
    assert replace(grown, **sizes) == fixed and grown.fits == fixed.fits
    assert grown.borrowed <= grown.expert_cache and grown.chunk >= grown.own_chunk >= 2048
    assert grown.scratch - fixed.scratch == ARENA.bytes_for(grown.own_chunk) - ARENA.nbytes

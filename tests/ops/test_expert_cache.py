"""Experts in host memory: the same bits wherever they are read, and few misses."""

from collections import OrderedDict
from functools import partial

import numpy as np
import pytest

from hipfire_cli.families.loader import Placement
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.residual import Residual

COUNT, USED, WIDTH = 24, 3, 32


def placement_for(rig, slots, merged):
    """For layers whose gate and up are `merged` or not. With None for `slots`, they are resident."""
    if slots is None:
        return Placement(rig.backend)
    layer_bytes = tuple(COUNT * 32 * (24 + (36 if each else 68)) for each in merged)
    return Placement(rig.backend, 0, layer_bytes, (slots + 0.5) / COUNT)


class Layer:
    """Experts whose router reads its logits straight from the input."""

    def __init__(self, rig, slots=None, merged=True, placement=None, index=0):
        self.rig, rig.random = rig, np.random.default_rng(1 + index)
        self.placement, name = placement or placement_for(rig, slots, [merged]), f"layer {index}"
        matrix = partial(rig.matrix, upload=partial(self.placement.upload, name))
        gate, up = (
            matrix("Q4_0", COUNT, 64, WIDTH)[0].halves()
            if merged
            else (matrix("Q8_0", COUNT, 32, WIDTH)[0] for _ in "gu")
        )
        routed = FeedForward(gate, up, matrix("Q5_1", COUNT, WIDTH, 32)[0])
        shared = FeedForward(*(rig.matrix("Q8_0", 32, 32)[0] for _ in range(3)))
        router = [rig.matrix_of("F32", np.eye(WIDTH)[: COUNT + 1])]
        self.experts = Experts(router, routed, shared, USED, self.placement.cache_for(name, routed))

    def record(self, plan, choices):
        x = np.zeros((len(choices), WIDTH))
        np.put_along_axis(x, np.array(choices), np.arange(USED, 0, -1), 1)
        residual = self.rig.upload(np.zeros((len(x), 1, WIDTH)))
        experts_into(plan, self.experts, self.rig.activations(x), Residual.over(plan, residual), None)
        return residual

    def run(self, choices, prefill=False):
        return self.rig.run(lambda plan: self.record(plan, choices), len(choices), prefill)

    def misses(self):
        return self.placement.cache.lookups()[1]


def random_choices(random, rows, weights=0):
    return np.argsort(-random.gumbel(size=(rows, COUNT)) - weights)[:, :USED]


@pytest.mark.parametrize(("slots", "merged"), [(0, True), (1, False), (7, True), (COUNT, False)])
def test_the_bits_are_those_of_resident_experts(rig, slots, merged):
    resident, cached, random = Layer(rig, None, merged), Layer(rig, slots, merged), np.random.default_rng(0)
    # Experts 5 and 6 have more rows in the long prefill than one block takes.
    favourites = 9 * np.isin(np.arange(COUNT), [5, 6])
    passes = (1, False, 0), (70, True, favourites), (4, False, 0), (16, False, 0), (5, True, 0), (2, False, 0)
    for rows, prefill, weights in passes:
        choices = random_choices(random, rows, weights)
        expected = resident.run(choices, prefill)
        assert cached.run(choices, prefill).tobytes() == expected.tobytes() and expected.all()


@pytest.fixture
def on_a_gpu(rig):
    if rig.backend.kind == "cpu":
        pytest.skip("the CPU reads every expert in place")


def test_misses_are_no_more_than_lru_s_as_the_favourites_drift(rig, on_a_gpu):
    layer, random, slots = Layer(rig, 8), np.random.default_rng(0), 8
    recent, misses, distinct = OrderedDict(), 0, set()
    for step in range(36):
        choices = random_choices(random, 1 + step % 2, np.roll(np.linspace(6, -12, COUNT), step // 2))
        layer.run(choices)
        for expert in np.unique(choices):
            misses += recent.pop(expert, True)
            recent[expert] = False
            distinct.add(expert)
            if len(recent) > slots:
                recent.popitem(last=False)
    assert len(distinct) > 2 * slots
    assert len(distinct) <= layer.misses() <= misses


def test_prefill_fills_free_slots_with_its_busiest_and_leaves_decode_s(rig, on_a_gpu):
    layer = Layer(rig, 6)
    layer.run([[0, 1, 2]])
    layer.run([[20, 21, 22], [20, 21, 22], [10, 11, 12], [13, 14, 15]], prefill=True)
    layer.run([[0, 1, 2], [20, 21, 22]])
    assert layer.misses() == 3


@pytest.mark.parametrize("slots", [0, 5])
def test_experts_that_are_sent_ahead_give_the_resident_bits(rig, on_a_gpu, monkeypatch, slots):
    """The layers take turns in one landing, where the second's gate and up reach into the first's down."""
    merged, random = [True, False, True], np.random.default_rng(0)
    resident, cached = (
        [Layer(rig, None, each, placement, index) for index, each in enumerate(merged)]
        for placement in (placement_for(rig, None, merged), placement_for(rig, slots, merged))
    )
    cache, sent, copy = cached[0].placement.cache, [], rig.backend.copy_aside
    monkeypatch.setattr(rig.backend, "copy_aside", lambda *what: (sent.append(what[2]), copy(*what)))

    def run(layers, choices):
        def record(plan):
            return tuple(layer.record(plan, choices) for layer in layers)

        return np.stack(rig.run(record, len(choices), prefill=True))

    # The first pass shows which are likely. The second also chooses some that were not sent.
    favourites = np.isin(np.arange(COUNT), [0, 1, 2, 3, 4, 9, 10, 16, 22, 23])
    for weights in 99 * favourites, 0:
        choices = random_choices(random, 20, weights)
        assert run(cached, choices).tobytes() == run(resident, choices).tobytes()
        if not sent:
            cache.expect(256)
    assert (cache.host_landed.sum(1) == favourites.sum() - slots).all()
    assert sum(sent) == (favourites.sum() - slots) * cache.slot_bytes


def test_room_that_was_lent_is_left_alone_and_then_refilled_with_the_busiest(rig, on_a_gpu):
    layer, resident = Layer(rig, 6), Layer(rig)
    cache, busiest = layer.placement.cache, [[0, 1, 2], [3, 4, 5]]
    layer.run(busiest * 4)
    lent = cache.room[: 2 * cache.slot_bytes + 1]
    cache.lend(lent.nbytes)
    rig.backend.write(np.full(lent.nbytes, 0xFF, np.uint8), lent)
    for choices, prefill in ([*busiest, [6, 7, 8]], True), ([*busiest, [9, 10, 11]], False):
        assert layer.run(choices, prefill).tobytes() == resident.run(choices, prefill).tobytes()
    assert (rig.backend.download(lent) == 0xFF).all()
    cache.refill()
    misses = layer.misses()
    assert layer.run(busiest).tobytes() == resident.run(busiest).tobytes() and layer.misses() == misses


def test_a_cache_starts_from_the_uses_that_another_counted(rig, on_a_gpu):
    first, second, busiest = Layer(rig, 3), Layer(rig, 3), [[7, 11, 23]]
    first.run([*busiest, [0, 1, 7]], prefill=True)
    expected = first.run(busiest)
    uses = first.placement.cache.uses()
    assert uses["layer 0"].tolist() == np.bincount([0, 1, 7, *busiest[0] * 2], minlength=COUNT).tolist()
    second.run([[0, 1, 2]])
    second.placement.cache.start_from(uses)
    assert second.run(busiest).tobytes() == expected.tobytes() and second.misses() == 3


def test_a_pass_that_is_cut_short_before_the_fetch_leaves_the_cache_sound(rig):
    layer = Layer(rig, 3)
    layer.run([[0, 1, 2]])
    plan = rig.plan(1)
    layer.record(plan, [[3, 4, 5]])
    kernels = [launch.kernel for launch in plan.steps[0].launches]
    plan.steps[0] = plan.steps[0]._replace(launches=plan.steps[0].launches[: kernels.index("cache_fetch")])
    plan.compile()()
    for choices in [[3, 4, 5]], [[0, 1, 2]]:
        assert layer.run(choices).tobytes() == Layer(rig).run(choices).tobytes()

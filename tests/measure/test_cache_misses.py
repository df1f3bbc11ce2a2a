"""`scripts/cache_misses.py`: the routing that it records, and the caches that it simulates."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest

from hipfire_cli.engine import Engine
from hipfire_cli.settings import Settings
from scripts.cache_misses import POLICIES, Recorder, as_hipfire, optimum, plain_lru, table, usual_texts
from tests.families.test_against_transformers import model_of
from tests.support.accuracy import TINY
from tests.support.passes import load
from tests.support.transformers_models import libraries, write


def test_the_recorded_routing_is_transformers(cpu, tmp_path):
    torch, _ = libraries()
    model, ids, theirs = model_of("granitemoe"), list(range(24)), []
    routers = [layer.block_sparse_moe.router for layer in model.model.layers]
    hooks = [
        each.register_forward_hook(lambda _, __, out: theirs.append(out[0].tolist())) for each in routers
    ]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    recorder = Recorder(load(cpu, write(model, tmp_path / "model.gguf")).runner, 8)
    recorder.read(ids)
    assert [layer.routing for layer in recorder.layers] == theirs


@pytest.mark.parametrize(
    ("routing", "slots", "ours", "plain"),
    [
        ([[0, 1, 2]] * 3, 2, 5, 9),  # those without a slot evict nothing
        ([[1, 2], [0, 1]], 2, 3, 4),  # one that the token needs stays
        ([[1, 0], [2], [1]], 2, 3, 3),  # of two that are as old, the lower goes
        ([[0], [1], [0], [2], [0], [1]], 2, 4, 4),
    ],
)
def test_the_two_kinds_of_lru(routing, slots, ours, plain):
    assert (as_hipfire(routing, slots), plain_lru(routing, slots)) == (ours, plain)


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_the_optimum_is_the_best_of_all_choices(slots):
    routing = np.random.default_rng(slots).random((30, 7)).argsort()[:, :3].tolist()

    @cache
    def fewest(now, cached):
        if now == len(routing):
            return 0
        there = sorted({*cached, *routing[now]})
        later = min(fewest(now + 1, kept) for kept in combinations(there, min(slots, len(there))))
        return len(there) - len(cached) + later

    assert optimum(routing, slots) == fewest(0, ()) == min(each(routing, slots) for each in POLICIES.values())


def test_a_card_counts_the_misses_that_are_simulated(device, backend, tmp_path):
    if not backend.discrete:
        pytest.skip("only a card with memory of its own has a cache")

    def open_engine(cache_mib):
        settings = Settings(home=tmp_path, expert_cache=cache_mib)
        return Engine(TINY, device=device, context=64, spec="off", settings=settings)

    rows = list(table(open_engine, usual_texts(), 32, [1 / 2]))
    assert len(rows) == 2 and all(row["The device"] == row["hipfire"] for row in rows)

"""The disk tier's decisions, which need no card: its memory plan, its slots, and the price of its misses."""

import random
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.policy import ArTimings, ClockPrices, MissPrices, PricedPolicy, Stalls
from hipfire_cli.decoding.window import Window
from hipfire_cli.loading import placing
from hipfire_cli.loading.files import find_files
from hipfire_cli.ops.disk_tier import Slots
from hipfire_cli.reporter import SILENT
from hipfire_cli.runtime.memory_plan import HOST_RESERVE_BYTES, USEFUL_CONTEXT
from hipfire_cli.settings import Settings
from hipfire_cli.system import machine
from scripts import benchmark_model
from tests.support.systems import WINDOWS

GIB = 1 << 30


@pytest.fixture(scope="module")
def usual_file(tmp_path_factory):
    """Flash-Next's real sizes and types, with a hole for the weights."""
    if WINDOWS:
        pytest.skip("Windows fills a file's holes, which here are 74 GB")
    path, specs = (
        tmp_path_factory.mktemp("hollow") / "flash.gguf",
        list(benchmark_model.tensor_specs(48, 512, "q4")),
    )
    benchmark_model.write_hollow(
        path, "qwen4exp", partial(benchmark_model.add_metadata, layers=48, expert_count=512), specs
    )
    return path


@pytest.fixture
def placed(usual_file, tmp_path, monkeypatch):
    def place(card_gib, ram_gib, *, integrated=False, most_pinned=None, **flags):
        """The desktop takes 1 GiB of the card, and the system 3 GiB of the RAM."""
        real = {"kind": "hip", "name": "card", "target": "gfx1201", "id": "hip:0", "chunk_rows": 2048}
        card = DryRun(SimpleNamespace(**real, discrete=not integrated, is_gpu=True))
        card.ram_backed, card.free_bytes = integrated, lambda: (card_gib - 1) * GIB
        card.most_pinned = lambda: most_pinned
        monkeypatch.setattr(placing, "open_backend", lambda *_, **__: card)
        monkeypatch.setattr(placing, "open_others", lambda *_, **__: [])
        monkeypatch.setattr(machine, "available_memory", lambda: (ram_gib - 3) * GIB)
        files = find_files(Settings(home=tmp_path, model=str(usual_file), **flags), SILENT)
        with ExitStack() as opened:
            target, _, notes = placing.Placer(files, SILENT.note).place(opened)
        return target.plan, " ".join(notes)

    return place


@pytest.mark.parametrize(("card", "ram", "integrated"), [(16, 64, False), (12, 32, False), (32, 64, True)])
def test_the_usual_file_fits_ordinary_machines(placed, card, ram, integrated):
    plan, notes = placed(card, ram, integrated=integrated)
    assert not plan.refusal and plan.disk_experts > 75e9 and "read from disk" in notes
    assert plan.context == USEFUL_CONTEXT and plan.chunk >= 8192 and plan.total <= (card - 1) * GIB
    assert (
        (ram - 10) * GIB < plan.host_experts + plan.total * integrated <= (ram - 5) * GIB - HOST_RESERVE_BYTES
    )
    assert ("head is left out" in notes) == (card == 12)


def test_the_disk_is_used_only_if_nothing_else_fits_or_the_ram_is_limited(placed):
    assert not placed(32, 96)[0].disk_experts and not placed(32, 96, expert_ram=80_000)[0].disk_experts
    limited = placed(32, 96, expert_ram=20_000)[0]
    assert limited.disk_experts and limited.host_experts == 20_000 << 20 and limited.spare == 0
    assert placed(16, 32, expert_ram=1_000_000)[0].host_experts <= 27 * GIB
    assert "too much" in placed(6, 64)[0].refusal


@pytest.mark.parametrize("most", [43 * GIB, GIB], ids=["Windows", "NVIDIA under WSL2"])
def test_what_the_system_will_not_pin_stays_on_disk_unless_the_owner_asks(placed, most):
    plan = placed(32, 96, most_pinned=most)[0]
    assert not plan.refusal and plan.disk_experts and plan.host_experts == most
    assert not placed(32, 96, most_pinned=most, expert_ram=80_000)[0].disk_experts


def test_a_slot_goes_to_what_is_worth_more_unless_its_owner_is_in_use():
    slots, worth = Slots(6, 3), np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.05])
    slots.put(0, 0), slots.put(1, 1)
    assert slots.admit(np.array([5, 3, 4]), worth, busy=[0]) == {4: 2, 3: 1}
    assert slots.lacking(np.arange(6)).tolist() == [1, 2, 3, 4, 5]
    slots.put(4, 2), slots.put(3, 1)
    assert slots.admit(np.array([1]), worth, busy=[], margin=3) == {}


@pytest.mark.parametrize(("stall_ms", "drafts"), [(0.5, True), (40, False)])
def test_drafts_are_priced_with_their_misses(stall_ms, drafts):
    """Four drafts in five are right. A row takes 10 ms alone, and 2 ms as a further one, plus its misses."""
    rng, tokens, spent, depths = random.Random(0), 0, 0.0, []
    prices = MissPrices(ClockPrices(CostTable.generic(0.05), ArTimings()), Stalls())
    policy = PricedPolicy(prices, deepest=3, free_min=3, floor=True, confidence=False)
    while tokens < 400:
        depths.append(depth := policy.choose(15, ()).depth)
        kept = next((at for at in range(depth) if rng.random() > 0.8), depth)
        stall = stall_ms * (depth + 1) * rng.uniform(0.5, 1.5)
        window = Window(
            "mtp", tokens, [0] * depth, [0] * (kept + 1), 0.5 * depth, 10 + 2 * depth + stall, stall_ms=stall
        )
        policy.record(window)
        tokens, spent = tokens + kept + 1, spent + window.ms
    assert (sum(depths) > len(depths)) == drafts and spent / tokens < (10 + stall_ms) * (
        0.7 if drafts else 1.03
    )

"""A card under Windows's driver model: its budgets, what may be pinned, and the watchdog."""

from types import SimpleNamespace

import pytest

from hipfire_cli.backends.amd_memory import AmdMemory, how_to_enlarge
from hipfire_cli.backends.wddm import Wddm
from hipfire_cli.system import graphics, machine
from tests.support.engines import answer, bits, code

GIB, LUID = 1 << 30, bytes([7, 1, 0, 0, 0, 0, 0, 0])


@pytest.fixture
def card(monkeypatch):
    def make(system="windows", kind="hip", integrated=False, **gib):
        sizes = {name: size * GIB for name, size in gib.items()}
        adapters = [graphics.Adapter(luid=1), graphics.Adapter(graphics.AMD, 0x107, **sizes)]
        monkeypatch.setattr(graphics, "system", lambda: system)
        monkeypatch.setattr(graphics, "adapters", lambda: adapters)
        monkeypatch.setattr(machine, "total_memory", lambda: 64 * GIB)
        return Wddm(
            SimpleNamespace(kind=kind, integrated=integrated, luid=lambda: LUID, processors=lambda: 20)
        )

    return make


def test_free_memory_and_pinning_keep_within_the_card_s_own_budgets(card):
    windows = card(dedicated=16, shared=32, own_left=11, host_left=20)
    assert (windows.within_budget(16 * GIB), windows.within_budget(GIB)) == (11 * GIB, GIB)
    assert 16 * GIB < windows.most_pinned() < 20 * GIB
    assert 26 * GIB < card(integrated=True).most_pinned() < 32 * GIB
    assert graphics.has_card(graphics.AMD) and not graphics.has_card(graphics.NVIDIA)


def test_under_wsl_nvidia_pins_little(card):
    assert card("wsl", "cuda").most_pinned() < GIB and card("wsl").most_pinned() is None


@pytest.mark.parametrize(("dedicated", "shared", "ram_backed"), [(96, 16, False), (1, 63, True)])
def test_strix_halo_s_carve_out_is_told_from_its_ram(card, dedicated, shared, ram_backed):
    card(dedicated=dedicated, shared=shared)
    assert AmdMemory("", True, LUID).ram_backed is ram_backed and "Variable Graphics" in how_to_enlarge()


def test_chunks_shrink_with_depth_under_a_watchdog_and_change_no_bit(open_engine, monkeypatch):
    engine, chunks = open_engine(), []
    runner, prompt = engine.loaded.runner, code(engine, 300)
    free, read = bits(answer(engine, prompt=prompt, max_tokens=4, logprobs=4)), runner._read

    def noted(recorded, lane, span, after):
        chunks.append((span.sequence.position, len(span.ids)))
        return read(recorded, lane, span, after)

    monkeypatch.setattr(runner.backend, "most_pairs", 10_000)
    monkeypatch.setattr(runner, "_read", noted)
    assert bits(answer(engine, prompt=prompt, max_tokens=4, logprobs=4)) == free
    assert chunks[0] == (0, 100) and all(rows * (start + rows) <= 10_000 for start, rows in chunks)

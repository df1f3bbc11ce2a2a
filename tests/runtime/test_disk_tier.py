"""Experts that are read from disk give the resident model's bits, whatever is cached and whatever fails."""

import errno
import os
import shutil
import threading
import weakref
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.backends.gpu import GpuBackend
from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ModelError, PinningError, ReadError
from hipfire_cli.ops import disk_tier, expert_reads
from hipfire_cli.runtime import lanes, memory_plan
from hipfire_cli.settings import Settings
from tests.support.engines import bits
from tests.support.random_models import write_flash_next, write_qwen35

USUAL_ROWS, EXPERTS = 16, 24
GREEDY = Options(raw=True, temperature=0, max_tokens=3, ignore_eos=True, logprobs=3, spec="off")
DRAFTED = replace(GREEDY, spec="mtp", fixed_depth=True, mtp_k=2)
SHORT, LONG = (np.random.default_rng(0).integers(0, 256, count).tolist() for count in (5, 36))
SIZES = {"layers": 2, "attention_interval": 2, "experts": EXPERTS, "expert_width": 256, "hidden": 64}
SIZES |= {"delta_key_heads": 1, "delta_value_heads": 2, "delta_head_size": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts take 2.4 MiB, several times the scratch of a chunk."""
    return write_flash_next(
        tmp_path_factory.mktemp("model") / "small.gguf", **SIZES, streams=2, indexer_budget=16
    )


@pytest.fixture
def open_(device, model, tmp_path, monkeypatch):
    """Engines with short chunks, no spare memory for longer ones, and a pause after every layer."""
    if device == "cpu":
        pytest.skip("the CPU reads every expert in place")
    monkeypatch.setattr(GpuBackend, "chunk_rows", USUAL_ROWS)
    monkeypatch.setattr(memory_plan, "CHUNK_SHARE", 0)
    monkeypatch.setattr(lanes, "SLICE_S", 0)
    monkeypatch.setattr(disk_tier, "_SPARE_SHARE", 4)
    with ExitStack() as stack:

        def engine(cache=None, ram=None, path=model, **arguments):
            settings = Settings(home=tmp_path, expert_cache=cache, expert_ram=ram)
            return stack.enter_context(
                Engine(path, device=device, context=64, settings=settings, **arguments)
            )

        yield engine


_RESIDENT = {}


@pytest.fixture
def expected(open_, device):
    if device not in _RESIDENT:
        engine = open_()
        _RESIDENT[device] = {len(ids): answer(engine, ids) for ids in (SHORT, LONG)}
    return lambda ids: _RESIDENT[device][len(ids)]


def answer(engine, ids, options=GREEDY):
    return bits(engine.generate(ids, options).result())


def tier_of(engine):
    """It has a history in which every expert is busy, so that even a short prefill reads ahead."""
    (tier,) = engine.loaded.runner.disk_tiers
    tier.start_from(dict.fromkeys(tier.layers, 50))
    return tier


def nearly_empty(tier):
    tier.slots = 1
    for layer in tier.layers.values():
        layer.keep_only(1)
        layer.in_ram = disk_tier.Slots(EXPERTS, min(len(tier.ram), 1))


@pytest.mark.parametrize(
    ("cache", "ram", "shrunk"), [(1, 0, False), (1, 1, True), (3, 0, False), (1, 2, False)]
)
def test_any_sizes_of_the_caches_give_the_resident_bits(open_, expected, cache, ram, shrunk):
    tier = tier_of(engine := open_(cache, ram))
    if shrunk:
        nearly_empty(tier)
    assert answer(engine, SHORT, DRAFTED) == expected(SHORT)
    result = engine.generate(SHORT, GREEDY).result()
    assert bits(result) == expected(SHORT) and 0 <= result.expert_ram_miss_rate <= result.expert_miss_rate
    assert (
        result.expert_ram_miss_rate > 0 if shrunk or (cache, ram) == (1, 0) else result.expert_miss_rate < 1
    )


def test_a_long_prompt_borrows_the_cache_and_reads_each_expert_once_while_others_run(open_, expected):
    tier = tier_of(engine := open_(1, 1, parallel=2))
    assert engine.loaded.runner.lanes.own.rows < len(LONG) <= engine.loaded.runner.chunk_rows
    reads, start = [], tier.reader.start
    tier.reader.start = lambda matrices, expert, place: (
        reads.append((id(matrices), expert)) or start(matrices, expert, place)
    )
    generation = engine.submit(LONG, GREEDY)
    engine.step()
    assert tier.has_gaps and list(tier.layers.values())[1].reading  # The next layer is on its way.
    assert generation._source.loop.unread and len(set(reads)) == len(reads) > EXPERTS / 2
    other = engine.submit(SHORT, DRAFTED)
    assert [bits(each.result()) for each in (generation, other)] == [expected(LONG), expected(SHORT)]
    assert not tier.has_gaps


@pytest.mark.parametrize("sizes", [{"merged_experts": True}, {"expert_width": 250}], ids=["merged", "padded"])
def test_experts_in_other_forms(open_, tmp_path, sizes):
    path = write_qwen35(tmp_path / "other.gguf", **SIZES | sizes)
    assert answer(engine := open_(1, 0, path), SHORT) == answer(open_(path=path), SHORT) and tier_of(engine)


@pytest.fixture
def disk(monkeypatch):
    """`before` runs in each read of a part of an expert."""

    class Disk:
        before = staticmethod(lambda: None)

    def read_at(file, target, offset, real=expert_reads.read_at):
        Disk.before()
        return real(file, target[:5000], offset)  # A read may always be partial.

    monkeypatch.setattr(expert_reads, "read_at", read_at)
    return Disk


def unreadable():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("steps", [0, 3], ids=["in prefill", "in decode"])
def test_a_read_error_ends_its_request_and_no_other(open_, expected, disk, steps):
    nearly_empty(tier_of(engine := open_(1, 1, parallel=1)))
    failing, waiting = (engine.submit(SHORT, replace(GREEDY, max_tokens=count)) for count in (30, 3))
    for _ in range(steps):
        engine.step()
    assert bool(failing._source.reply.token_ids) == bool(steps)
    disk.before = lambda: failing.done or unreadable()
    engine.step()
    with pytest.raises(ReadError, match=r"could not be read from .*small.gguf: Input/output error"):
        failing.result()
    assert bits(waiting.result()) == expected(SHORT)


def test_a_late_expert_is_waited_for_and_an_interrupt_meanwhile_does_no_harm(
    open_, expected, disk, monkeypatch
):
    engine, gate = open_(1, 1), threading.Event()
    disk.before = gate.wait

    def interrupt(_):
        raise KeyboardInterrupt

    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(expert_reads.Read, "finish", interrupt)
            answer(engine, SHORT)
    finally:
        threading.Timer(0.3, gate.set).start()
    assert answer(engine, SHORT) == expected(SHORT) and gate.is_set()


def test_a_prompt_that_is_cancelled_with_reads_under_way_does_no_harm(open_, expected):
    tier = tier_of(engine := open_(1, 0))
    generation = engine.submit(LONG, GREEDY)
    engine.step()
    assert list(tier.layers.values())[1].reading
    generation.close()
    assert answer(engine, SHORT) == expected(SHORT) and not tier.has_gaps


def test_a_file_that_shrinks_is_an_error_and_one_that_is_replaced_is_not_read(
    open_, expected, model, tmp_path
):
    for file in model.parent.glob("*.gguf"):
        shutil.copy(file, tmp_path)
    engine, path = open_(1, 0, tmp_path / model.name), tmp_path / model.name
    path.rename(kept := tmp_path / "kept")
    path.write_bytes(b"another")
    assert answer(engine, SHORT) == expected(SHORT)
    generation = engine.submit(LONG, GREEDY)
    os.truncate(
        kept, min(matrix.source[1] for layer in tier_of(engine).layers.values() for matrix in layer._matrices)
    )
    with pytest.raises(ModelError, match=r"cut short|changed"):
        generation.result()
    engine.loaded.runner.wait()


@pytest.mark.parametrize("ram", [None, 2], ids=["all were planned", "a cache was planned"])
def test_what_cannot_be_pinned_stays_on_disk(open_, expected, monkeypatch, ram):
    real, pinned, notes = GpuBackend.pin, [], []

    def pin(backend, nbytes, *, read_only=False):
        """Only the experts' memory runs out."""
        if read_only:
            pinned[:] = [(lease, size) for lease, size in pinned if lease()]
            if sum(size for _, size in pinned) + nbytes > (1 << 19 if ram else 1 << 20):
                raise PinningError("out of memory")
        buffer, array = real(backend, nbytes, read_only=read_only)
        pinned.extend([(weakref.ref(buffer.owner), nbytes)] * read_only)
        return buffer, array

    monkeypatch.setattr(GpuBackend, "pin", pin)
    monkeypatch.setattr(disk_tier, "_SLAB_BYTES", 1)
    monkeypatch.setattr(
        memory_plan.Planner, "_fitting", lambda planner, context, *_: _all_moved(planner, context)
    )
    engine = open_(1, ram, note=notes.append)
    assert any("could be pinned" in note for note in notes) and 0 < len(tier_of(engine).ram) < EXPERTS / 2
    assert answer(engine, SHORT) == expected(SHORT)


def _all_moved(planner, context):
    """As on a card that has room for no layer."""
    return plan if (plan := planner._layout(context, 0)).fits else None

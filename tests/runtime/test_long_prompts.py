"""A prompt's bits do not depend on its chunks, their memory, or what runs while they pause."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.gpu import GpuBackend
from hipfire_cli.engine import Engine, Options
from hipfire_cli.ops import expert_cache
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.runtime import lanes, memory_plan
from hipfire_cli.settings import Settings
from tests.families.test_against_transformers import model_of
from tests.support import passes
from tests.support.engines import bits
from tests.support.random_models import sidecar_path, write_flash_next, write_llama, write_qwen35
from tests.support.transformers_models import write

USUAL_ROWS, LONG, SHORT = 16, 56, 5
GREEDY = Options(raw=True, temperature=0, max_tokens=2, ignore_eos=True, logprobs=3, spec="off")
FAMILIES = ["flash", "llama", "qwen35", "gemma experts", "gemma sharing", "granitemoe", "smollm3"]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_have_the_same_bytes_in_chunks_of_any_size(backend, tmp_path, family):
    path, writers = (
        tmp_path / "model.gguf",
        {"flash": write_flash_next, "llama": write_llama, "qwen35": write_qwen35},
    )
    writers.get(family, lambda to: write(model_of(family), to))(path)
    model = passes.load(
        backend, path, sidecar_path(path) if family in ("flash", "qwen35") else None, context=256
    )
    ids = tokens(100 if backend.kind == "hip" else 230)

    def read(rows):
        model.reset()
        trunk, head = [], []
        for first in range(0, len(ids), rows):
            trunk.append(model.runner.prefill_logits(model.span(ids[first : first + rows])))
            head += [model.head_logits([*ids, 0][model.position], prefill=True)] if model.mtp else []
        return np.concatenate(trunk + head)

    whole = read(200)
    assert np.isfinite(whole).all() and whole.std() > 0
    for rows in (19, 45) if backend.kind == "hip" else (1, 19, 45):
        assert read(rows).tobytes() == whole.tobytes()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts take several times the scratch of a chunk."""
    layers = {"layers": 2, "attention_interval": 2, "indexer_budget": 16, "experts": 24, "expert_width": 256}
    sizes = {"hidden": 64, "streams": 2, "delta_key_heads": 1, "delta_value_heads": 2, "delta_head_size": 64}
    return write_flash_next(tmp_path_factory.mktemp("model") / "small.gguf", **layers, **sizes)


@pytest.fixture
def open_(device, model, tmp_path, monkeypatch):
    """Engines with short chunks, no spare memory for longer ones, and a pause after every layer."""
    for backend in CpuBackend, GpuBackend:
        monkeypatch.setattr(backend, "chunk_rows", USUAL_ROWS)
    monkeypatch.setattr(memory_plan, "CHUNK_SHARE", 0)
    monkeypatch.setattr(expert_cache, "_LEAST_TOKENS", USUAL_ROWS)
    monkeypatch.setattr(lanes, "SLICE_S", 0)
    with ExitStack() as stack:

        def engine(cache=None, **arguments):
            settings = Settings(home=tmp_path, expert_cache=cache)
            return stack.enter_context(
                Engine(model, device=device, context=128, settings=settings, **arguments)
            )

        yield engine


@pytest.fixture
def on_a_card(device):
    if device == "cpu":
        pytest.skip("the CPU reads every expert in place")


def submit(engine, ids, reporter=SILENT, **changes):
    engine.reporter = reporter
    return engine.submit(ids, replace(GREEDY, **changes))


def answer(engine, ids, **changes):
    return bits(submit(engine, ids, **changes).result())


def test_a_borrowed_chunk_with_experts_sent_ahead_has_the_resident_bits(open_, on_a_card, monkeypatch):
    expected = answer(open_(), tokens(LONG), spec="mtp", fixed_depth=True, mtp_k=1)
    engine, sent = open_(cache=1), []
    runner, (cache,) = engine.loaded.runner, engine.loaded.runner.expert_caches
    assert runner.lanes.own.rows == USUAL_ROWS < LONG <= runner.chunk_rows
    copy = runner.backend.copy_aside
    monkeypatch.setattr(runner.backend, "copy_aside", lambda *copied: (sent.append(copied), copy(*copied)))
    for _ in range(2):
        assert answer(engine, tokens(LONG), spec="mtp", fixed_depth=True, mtp_k=1) == expected
        tables = cache._read()
        assert not tables.lent.any() and tables.owners.all()
    assert sent


@pytest.mark.parametrize("cache", [None, 1], ids=["resident", "cached"])
def test_other_requests_run_while_a_chunk_has_paused(open_, device, cache):
    if cache and device == "cpu":
        pytest.skip("the CPU reads every expert in place")
    engine = open_(cache, parallel=2, spec="off")
    prompts = tokens(LONG), tokens(SHORT, seed=1)
    alone = [answer(engine, ids) for ids in prompts]
    long = submit(engine, prompts[0])
    engine.step()
    (job,) = engine.scheduler.running
    assert job.loop.paused and job.sequence.position == 0
    short = submit(engine, prompts[1])
    # It gets no further turn, so it is still in the middle of its first chunk.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job.loop, "read", lambda: job.loop.unread)
        assert bits(short.result()) == alone[1] and job.loop.paused
    assert bits(long.result()) == alone[0]


@pytest.mark.parametrize("ending", ["cancelled", "suspended"])
def test_a_chunk_can_be_given_up_at_a_pause(open_, device, ending):
    engine = open_(None if device == "cpu" else 1, spec="off")
    expected = answer(engine, tokens(LONG))
    generation = submit(engine, tokens(LONG))
    engine.step()
    if ending == "cancelled":
        engine.cancel(generation)
        engine.step()
        assert not engine.scheduler.jobs
        generation = submit(engine, tokens(LONG))
    else:
        engine.scheduler.claim()
    assert not engine.loaded.runner.lanes.longest.busy
    assert bits(generation.result()) == expected


def test_progress_moves_within_a_chunk(open_):
    seen = []
    reporter = Reporter(progress=lambda _, done, total: seen.append((done, total)))
    submit(open_(spec="off"), tokens(USUAL_ROWS + 1), reporter).result()
    assert (USUAL_ROWS // 2, USUAL_ROWS) in seen and seen == sorted(seen)


def test_the_cache_starts_from_the_experts_that_were_busiest_last_time(open_, on_a_card, tmp_path):
    def first_misses():
        engine = open_(cache=1, spec="off")
        (cache,) = engine.loaded.runner.expert_caches
        filled, result = cache._read().owners.any(), submit(engine, [7], max_tokens=3).result()
        engine.close()
        return filled, result.expert_miss_rate, bits(result)

    cold = first_misses()
    assert not cold[0] and cold[1] > 0
    assert first_misses() == (True, 0, cold[2])
    (path,) = (tmp_path / "experts").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert first_misses() == cold

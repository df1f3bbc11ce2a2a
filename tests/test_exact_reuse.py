"""One prompt, one set of bits: wherever its start was kept, and however much of a reply was read again."""

import threading
from dataclasses import replace
from queue import SimpleQueue

import pytest

from hipfire_cli.engine import Engine, Options, Result, rereading
from hipfire_cli.engine.worker import Worker
from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import SILENT
from hipfire_cli.settings import Settings
from tests.support.accuracy import TINY
from tests.support.engines import answer, bits, catch_up, code
from tests.support.random_drafters import write_drafter
from tests.support.random_models import write_llama

REPLY, PATIENCE_S = 40, 60
SEEDED = Options(raw=True, temperature=1.0, seed=2, max_tokens=REPLY, ignore_eos=True, logprobs=3)


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr(rereading, "rows_for_a_step", lambda *_: 8)


@pytest.fixture(params=["head", "recurrent", "dense"])
def start(request, device, tmp_path):
    model = write_llama(tmp_path / "llama.gguf") if request.param == "dense" else TINY
    spec = "off" if request.param == "recurrent" else "auto"
    settings = Settings(home=tmp_path)
    return lambda **more: Engine(model, device=device, context=1024, spec=spec, settings=settings, **more)


def submit(engine, ids, **changes):
    """By ids, since a reply's text need not give its tokens again."""
    return engine.submit(ids, replace(SEEDED, **{"reuse_prefix": True} | changes))


def opening(engine):
    """Several of attention's chunks long: within one, the CPU's decode has prefill's bits anyway."""
    return engine.loaded.tokenizer.encode("".join(f"x{line} = {line}\n" for line in range(60)))[:300]


def first_turn(engine, **changes):
    """Returns the length of its prompt, and the next turn's."""
    ids = opening(engine)
    return len(ids), [*ids, *submit(engine, ids, **changes).result().token_ids, *ids[:20]]


def cached_as_cold(engine, ids, **changes):
    warm = submit(engine, ids, **changes).result()
    assert bits(warm) == bits(submit(engine, ids, reuse_prefix=False, **changes).result())
    return warm.cached_tokens


@pytest.mark.parametrize("steps", [0, 2, 100], ids=["busy", "briefly idle", "idle"])
@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_a_next_turn_reuses_what_prefill_read_and_no_more(start, tmp_path, place, steps):
    with start(cache_dir=tmp_path / "cache") as engine:
        prompt, following = first_turn(engine)
        unfinished = [engine.catch_up() for _ in range(steps)][-1:] != [False]
        if place == "host":
            answer(engine, SEEDED, "another", max_tokens=1)
            assert engine.scheduler.pool.prefixes.host_bytes and not engine.catch_up()
        cached = None if place == "disk" else cached_as_cold(engine, following)
    if cached is None:
        with start(cache_dir=tmp_path / "cache") as engine:
            cached = cached_as_cold(engine, following)
    assert unfinished == (steps < 100)
    assert (
        prompt - 9 + 8 * steps <= cached < prompt + 8 * steps if unfinished else cached == prompt + REPLY - 1
    )


@pytest.mark.parametrize("length", [1, 2, 17])
def test_a_short_reply_is_read_again_too(start, length):
    with start() as engine:
        prompt, following = first_turn(engine, max_tokens=length)
        catch_up(engine)
        assert cached_as_cold(engine, following) == prompt + length - 1


@pytest.mark.parametrize("cancelled", [False, True], ids=["running", "cancelled"])
def test_an_unfinished_reply_lends_only_its_prompt(start, cancelled):
    with start(parallel=2) as engine:
        ids = opening(engine)
        expected = submit(engine, ids, max_tokens=200, reuse_prefix=False).result()
        running = submit(engine, ids, max_tokens=200)
        while not running._source.sequence or running._source.sequence.position < len(ids) + 30:
            engine.step()
        if cancelled:
            running.close()
            engine.step()
        assert not engine.catch_up()
        assert (
            len(ids) - 9 <= cached_as_cold(engine, [*ids, *expected.token_ids[:60]], max_tokens=4) < len(ids)
        )
        assert cancelled or bits(running.result()) == bits(expected)


def test_a_suspended_request_goes_on_bit_for_bit_and_its_reply_is_still_not_reused(start):
    with start() as engine:
        ids = opening(engine)
        expected, running = submit(engine, ids, reuse_prefix=False).result(), submit(engine, ids)
        for _ in range(3):
            engine.step()
            engine.scheduler.claim()
            assert running._source.suspended
        assert bits(running.result()) == bits(expected)
        assert len(ids) - 9 <= cached_as_cold(engine, [*ids, *expected.token_ids, *ids]) < len(ids)


@pytest.mark.parametrize("idle", [False, True], ids=["busy", "idle"])
@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "dspark", "model", "dense model"])
def test_a_drafter_s_reused_state_is_a_cold_run_s(device, tmp_path, kind, idle):
    model = write_llama(tmp_path / "llama.gguf") if kind == "dense model" else TINY
    draft = (
        None if kind == "mtp" else model if "model" in kind else write_drafter(tmp_path / "d", model, kind)
    )

    def drafts(ids, reuse):
        """With the confidence and the distribution of each."""
        generation, seen = submit(engine, ids, reuse_prefix=reuse, fixed_depth=True, max_tokens=12), []
        real = generation._source._verifier.draft
        generation._source._verifier.draft = lambda candidates: seen.append(real(candidates)) or seen[-1]
        return generation.result().cached_tokens, seen

    with Engine(model, device=device, draft=draft, context=512, settings=Settings(home=tmp_path)) as engine:
        prompt, following = first_turn(engine, fixed_depth=True)
        if idle:
            catch_up(engine)
        (cached, warm), (_, cold) = drafts(following, True), drafts(following, False)
    assert warm and warm == cold and cached >= (prompt + REPLY - 1 if idle else prompt - 9)


def test_a_reply_ends_without_being_read_again_and_a_cold_one_never_is(open_engine, monkeypatch):
    engine, prefills = open_engine(), []
    real = engine.loaded.runner.read
    monkeypatch.setattr(
        engine.loaded.runner, "read", lambda span, *more: prefills.extend(span.ids) or real(span, *more)
    )
    for reuse in False, True:
        prefills.clear()
        result = answer(engine, SEEDED, code(engine, 50), reuse_prefix=reuse)
        assert len(prefills) == result.prompt_tokens - 1 and engine.catch_up() == reuse


def test_an_idle_worker_gives_way_to_a_request_after_one_step(open_engine, monkeypatch):
    engine, events = open_engine(parallel=2), SimpleQueue()
    worker, scheduler = Worker(engine), engine.scheduler
    first_turn(engine)
    waiting = [engine.prompts.build("another", replace(SEEDED, max_tokens=2))]
    real = scheduler.catch_up

    def catch_up_as_a_request_arrives():
        events.put("step")
        if waiting:
            worker.add(
                waiting.pop(), lambda _, event: isinstance(event, Result) and events.put("answered"), SILENT
            )
        return real()

    monkeypatch.setattr(scheduler, "catch_up", catch_up_as_a_request_arrives)
    (thread := threading.Thread(target=worker.run)).start()
    try:
        assert [events.get(timeout=PATIENCE_S) for _ in range(3)] == ["step", "answered", "step"]
    finally:
        worker.stop()
        thread.join()


def test_what_is_read_again_from_a_changed_file_is_not_kept(tmp_path):
    model = write_llama(tmp_path / "llama.gguf")
    with Engine(
        model, device="cpu", cache_dir=tmp_path / "cache", settings=Settings(home=tmp_path)
    ) as engine:
        first_turn(engine)
        with model.open("ab") as file:
            file.write(b"more")
        assert not engine.catch_up() and not len(engine.scheduler.pool.prefixes)
        with pytest.raises(ModelError):
            answer(engine, SEEDED)


@pytest.mark.parametrize(("rows", "seconds", "wanted"), [(8, 0.005, 80), (400, 0.1, 200), (8, 3.0, 8)])
def test_a_step_is_sized_by_the_time_of_the_last(monkeypatch, rows, seconds, wanted):
    monkeypatch.undo()
    assert rereading.rows_for_a_step(rows, seconds) == wanted

"""Requests that share passes each get the reply that they would get alone."""

import gc
import itertools
import random
import weakref
from dataclasses import replace

import pytest

from hipfire_cli.engine import Options
from hipfire_cli.errors import ContextError, DeviceError, ModelError, UsageError
from hipfire_cli.measure.scoring import score
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import CLOSE, GREEDY, LONG, PENALIZED, answer, code
from tests.support.random_models import write_llama

SEEDED = replace(LONG, temperature=1.0, seed=3)
ENDLESS = replace(LONG, max_tokens=None)
PROMPTS = [f"Write {verb}: {verb.title()} the file." for verb in ("read", "copy", "parse", "remove")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model and its draft model, if any."""
    llama = write_llama(tmp_path_factory.mktemp("llama") / "llama.gguf")
    weaker = gguf_edit.rewrite(
        llama, llama.with_stem("weaker"), tensors={"blk.1.ffn_down.weight": lambda w: 0 * w}
    )
    # Under another name it has not the built-in card's limit on replies.
    tiny = gguf_edit.rewrite(TINY, llama.with_stem("tiny"), {"general.name": "other"})
    return {"head": (tiny, TINY_SIDECAR), "recurrent draft": (tiny, TINY), "dense draft": (llama, weaker)}


@pytest.fixture
def cramp(monkeypatch):
    """Leaves an engine the memory of one whole context, and the states of its other sequences."""

    def cramp(engine):
        pool = engine.scheduler.pool
        whole, empty = (pool.latest.device_bytes(capacity) for capacity in (pool.context, 0))
        monkeypatch.setattr(pool, "budget", whole + (pool.size - 1) * empty)
        return pool

    return cramp


def alone(engine, requests):
    return [engine.generate(*request).result().token_ids for request in requests]


def ids(generations):
    return [generation.result().token_ids for generation in generations]


@pytest.mark.parametrize("kind", ["head", "dense draft"])
def test_eight_mixed_requests_each_give_the_ids_that_they_give_alone(open_engine, device, models, kind):
    model, draft = models[kind]
    engine, single = (open_engine(model, device, draft, context=8192, parallel=count) for count in (8, 1))
    long_prompt = code(open_engine(), 2 * engine.loaded.runner.result_rows + 100)
    long_prompt = long_prompt[: None if kind == "head" else 2 * engine.loaded.runner.result_rows + 100]
    requests = [
        (CLOSE, LONG),
        (PROMPTS[0], replace(SEEDED, mtp_k=7, fixed_depth=True)),
        (PROMPTS[1], replace(PENALIZED, spec="off")),
        (PROMPTS[2] * 3, replace(SEEDED, spec="ngram", presence_penalty=0, seed=4)),
        (long_prompt, replace(SEEDED, max_tokens=40)),
        (PROMPTS[3], replace(PENALIZED, temperature=0.7, seed=5, mtp_k=15, fixed_depth=True)),
    ]
    scheduler, generations = engine.scheduler, []
    doomed = engine.submit(CLOSE, replace(ENDLESS, temperature=1.0))
    for index, request in enumerate(requests):
        generations.append(engine.submit(*request))
        with pytest.raises(ContextError):
            engine.submit(long_prompt * 20)
        for _ in range(index):
            engine.step()
    assert len(scheduler.running) > 4 and doomed.take()
    engine.cancel(doomed)
    while engine.busy:
        engine.step()
    assert all(generation.done for generation in generations)
    assert ids(generations) == alone(single, requests)
    assert generations[4].result().prompt_tokens > 2 * engine.loaded.runner.result_rows * (kind == "head")
    assert generations[1].result().speculation.accepted and scheduler.rows > 3 * scheduler.passes
    with pytest.raises(UsageError, match="no result"):
        doomed.result()


@pytest.mark.parametrize("kind", ["head", "recurrent draft", "dense draft"])
def test_requests_that_together_outgrow_the_context_take_turns_and_none_is_cut(
    open_engine, device, models, cramp, kind
):
    model, draft = models[kind]
    engine, single = (open_engine(model, device, draft, context=600, parallel=count) for count in (4, 1))
    pool, scheduler = cramp(engine), engine.scheduler
    options = ENDLESS, replace(ENDLESS, temperature=1.0, seed=1), replace(PENALIZED, max_tokens=None)
    requests = list(zip(PROMPTS, [*options, replace(options[1], seed=2, fixed_depth=True)], strict=True))
    generations, most_running = [engine.submit(*request) for request in requests], 0
    while engine.busy:
        engine.step()
        most_running = max(most_running, len(scheduler.running))
        assert (
            pool.used_bytes <= pool.budget
            and scheduler.running == list(scheduler.jobs)[: len(scheduler.running)]
        )
    assert most_running == 4 and scheduler.suspensions >= 2
    assert [g.result().prompt_tokens + len(g.result().token_ids) for g in generations] == [600] * 4
    assert ids(generations) == alone(single, requests)


def test_a_device_that_gives_less_than_was_planned_makes_requests_wait(open_engine, monkeypatch):
    engine, requests = open_engine(parallel=3), [(prompt, LONG) for prompt in PROMPTS]
    pool, expected = engine.scheduler.pool, alone(open_engine(), requests)

    def refuse(capacity):
        raise DeviceError("out of memory")

    monkeypatch.setattr(pool, "_new_sequence", refuse)
    assert ids([engine.submit(*request) for request in requests]) == expected


def test_more_requests_than_a_pass_has_rows(open_engine):
    requests = [(CLOSE, replace(SEEDED, seed=seed, max_tokens=12)) for seed in range(20)]
    engine = open_engine(parallel=18)
    assert ids([engine.submit(*request) for request in requests]) == alone(open_engine(), requests)


def test_a_short_request_waits_for_neither_a_long_reply_nor_a_long_prompt(open_engine):
    engine = open_engine(context=8192, parallel=8)
    replying, reading = engine.submit(CLOSE, ENDLESS), engine.submit(code(engine, 1000), GREEDY)
    short = engine.submit(CLOSE, replace(GREEDY, max_tokens=1))
    assert engine.step() == [replying, short] and short.done
    assert engine.step() == [replying] and not reading.take()
    for generation in replying, reading:
        generation.close()
    assert not engine.busy


def test_pieces_are_given_once_whoever_steps(open_engine):
    engine = open_engine(parallel=3)
    first, second = (engine.submit(prompt, GREEDY) for prompt in PROMPTS[:2])
    engine.step()
    texts = ["".join(piece.text for piece in [*each.take(), *each]) for each in (first, second)]
    assert texts == [answer(open_engine(), prompt=prompt).text for prompt in PROMPTS[:2]]
    assert first.take() == [] and first.result().text == texts[0]


def test_generate_and_score_leave_submitted_requests_whole(open_engine):
    engine = open_engine(parallel=3)
    submitted = engine.submit(CLOSE, SEEDED)
    half_read = engine.generate(CLOSE, LONG)
    next(iter(half_read))
    assert score(engine, CLOSE) == score(open_engine(), CLOSE)
    assert answer(engine, max_tokens=5).token_ids == answer(open_engine(), max_tokens=5).token_ids
    assert submitted.result().token_ids == answer(open_engine(), SEEDED).token_ids
    assert half_read.result().token_ids == answer(open_engine(), LONG).token_ids


def test_one_request_s_failure_is_its_own(open_engine):
    def fail(window):
        raise ModelError("NaN")

    engine = open_engine(parallel=3)
    failing = engine.submit(CLOSE, LONG)
    failing._source._on_window = fail
    assert engine.submit(CLOSE, LONG).result().token_ids == answer(open_engine(), LONG).token_ids
    with pytest.raises(ModelError, match="NaN"):
        failing.result()


def test_an_interrupt_after_any_pass_or_copy_leaves_the_engine_sound(open_engine, cramp, monkeypatch):
    engine, options = open_engine(context=300, parallel=3), replace(LONG, reuse_prefix=True, max_tokens=130)
    expected, pool = alone(open_engine(), [(prompt, options) for prompt in PROMPTS]), cramp(engine)
    backend, countdown, pick = engine.loaded.runner.backend, [-1], random.Random(0)

    def interrupting(real):
        def call(*arguments, **keywords):
            done, countdown[0] = real(*arguments, **keywords), countdown[0] - 1
            if countdown[0] == 0:
                raise KeyboardInterrupt
            return done

        return call

    for name in "read", "write", "allocate":
        monkeypatch.setattr(backend, name, interrupting(getattr(backend, name)))
    for _ in range(8):
        countdown[0] = pick.randrange(1, 60)
        generations = [engine.submit(prompt, options) for prompt in PROMPTS]
        with pytest.raises(KeyboardInterrupt):
            ids(generations)
        for generation in generations:
            generation.close()
    assert ids([engine.submit(prompt, options) for prompt in PROMPTS]) == expected and not pool._busy


def test_a_finished_request_is_not_held_by_the_engine(open_engine):
    engine = open_engine(parallel=3)
    generation = engine.submit(CLOSE, replace(GREEDY, max_tokens=3))
    generation.result()
    reference = weakref.ref(generation)
    del generation
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("value", [0, -1, 65, "2", 1.5, True])
def test_parallel_is_checked(open_engine, value):
    with pytest.raises(UsageError, match="--parallel must be a whole number from 1 to 64"):
        open_engine(parallel=value, graphs=False)


def test_drafts_give_way_to_other_requests_when_rows_are_dear(open_engine):
    def drafts_a_window(count):
        engine, options = open_engine(context=8192, parallel=8, ar_floor=False), Options(seed=1, think=False)
        prompts = itertools.islice(itertools.cycle(PROMPTS), count)
        generations = [
            engine.submit(prompt, replace(options, max_tokens=80, ignore_eos=True)) for prompt in prompts
        ]
        speculation = generations[0].result().speculation
        ids(generations)
        return speculation.drafted / speculation.windows

    assert drafts_a_window(1) > 1.5 * drafts_a_window(4) > 0 == drafts_a_window(8)

"""A window's masks, in turn and on threads."""

import threading
from concurrent.futures import wait
from dataclasses import replace
from itertools import count
from random import Random

import numpy as np
import pytest

from hipfire_cli.decoding import mask_writer
from hipfire_cli.decoding.constraint import Constraint, Phase
from hipfire_cli.decoding.mask_writer import MaskWriter
from hipfire_cli.engine import Options
from hipfire_cli.sampling import mask_words
from hipfire_cli.text.grammar import Grammar
from tests.support.engines import CLOSE, GREEDY, answer
from tests.support.schemas import SCHEMAS

WORDS = "( [a-z]+){999}"


@pytest.fixture
def engine(open_engine):
    return open_engine()


@pytest.fixture(autouse=True)
def _workers_are_ready_at_once(monkeypatch):
    real = MaskWriter.writing

    def writing(self, drafts, masks):
        wait(worker.constraint for worker in self._workers)
        return real(self, drafts, masks)

    monkeypatch.setattr(MaskWriter, "writing", writing)
    monkeypatch.setattr(mask_writer, "usable_cores", lambda: 16)


@pytest.fixture
def threads(monkeypatch):
    """Those that have written a mask, bar the test's own."""
    seen, real, own = set(), Constraint._write_mask, threading.current_thread()

    def write_mask(self, mask):
        seen.update({threading.current_thread()} - {own})
        real(self, mask)

    monkeypatch.setattr(Constraint, "_write_mask", write_mask)
    return seen


def constraint_of(engine, phase=Phase.ANSWER, **options):
    request = engine.request("Hi", Options(**options))
    return Constraint(
        engine.loaded.tokenizer, request.template.format.reasoning, request.grammar, phase, budget=3
    )


def masks_of(engine, writer, drafts):
    masks = np.full((len(drafts) + 1, mask_words(engine.loaded.runner.vocabulary)), 2**32 - 1, np.uint32)
    with writer.writing(drafts, masks):
        return masks


def random_reply(engine, constraint, random):
    """Its tokens, and the mask before each, made one row at a time."""
    writer, tokens, masks = MaskWriter(constraint, lambda: 0), [], []
    while len(tokens) < 40 and not set(tokens) & set(engine.loaded.tokenizer.stop_ids):
        masks.append(masks_of(engine, writer, [])[0])
        allowed = np.flatnonzero(np.unpackbits(masks[-1].view(np.uint8), bitorder="little"))
        tokens.append(int(random.choice(allowed[allowed < engine.loaded.runner.vocabulary])))
        constraint.advance(tokens[-1:])
    return tokens, masks


def check_windows(engine, random, seconds, phase=Phase.ANSWER, **options):
    """Each window's masks seem to take that many seconds."""
    tokens, expected = random_reply(engine, constraint_of(engine, phase, **options), random)
    constraint = constraint_of(engine, phase, **options)
    writer = MaskWriter(constraint, count(step=seconds).__next__)
    while (at := len(constraint.emitted)) < len(tokens):
        drafts = tokens[at:-1][: random.randrange(8)]
        assert np.array_equal(masks_of(engine, writer, drafts), expected[at : at + len(drafts) + 1])
        constraint.advance(tokens[at : at + 1 + random.randint(0, len(drafts))])
    return writer


@pytest.mark.parametrize("seconds", [0, 1], ids=["in turn", "on threads"])
@pytest.mark.parametrize("phase", [Phase.OPENING, Phase.REASONING, Phase.GAP, Phase.ANSWER])
def test_a_windows_masks_are_those_of_one_row_at_a_time(engine, threads, phase, seconds):
    random = Random(0)
    for options in [{"regex": WORDS}, *({"json_schema": schema} for schema in SCHEMAS)]:
        check_windows(engine, random, seconds, phase, **options)
    assert bool(threads) == bool(seconds)


def test_rows_after_a_draft_that_leaves_the_grammar_are_left_alone(engine, threads):
    writer = MaskWriter(constraint_of(engine, regex=WORDS), count().__next__)
    word, wrong = engine.loaded.tokenizer.encode(" the")[0], engine.loaded.tokenizer.encode("!")[0]
    in_turn, *_, shared = (masks_of(engine, writer, [word, wrong, word]) for _ in range(4))
    assert threads and np.array_equal(shared, in_turn)
    assert (shared == 2**32 - 1).all(axis=1).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("slow", "cores", "expected"), [("110110", 16, 0), ("011100", 16, 4), ("1111", 2, 2), ("1111", 1, 0)]
)
def test_threads_start_after_three_slow_windows_in_a_row(engine, threads, monkeypatch, slow, cores, expected):
    monkeypatch.setattr(mask_writer, "usable_cores", lambda: cores)
    readings = (reading for seconds in slow for reading in (0, int(seconds)))
    writer = MaskWriter(constraint_of(engine, regex=WORDS), readings.__next__)
    for _ in slow:
        masks_of(engine, writer, engine.loaded.tokenizer.encode(" the") * 7)
    assert len(threads) == expected


@pytest.mark.parametrize("when", ["compiling", "masking"])
def test_a_worker_that_gives_up_changes_no_mask(engine, monkeypatch, when):
    wrong, own = engine.loaded.tokenizer.encode("!")[0], threading.current_thread()
    owner, name = (Grammar, "recompiled") if when == "compiling" else (Constraint, "_write_mask")
    real, broken = getattr(owner, name), []

    def give_up(self, *arguments):
        result = real(self, *arguments)
        if threading.current_thread() is not own:
            broken.append(not (result.start if result else self._matcher).consume_token(wrong))
        return result

    monkeypatch.setattr(owner, name, give_up)
    writer = check_windows(engine, Random(1), 1, regex=WORDS)
    assert len(broken) >= 4 and all(broken) and not writer._workers


def test_a_reply_is_the_same_on_threads_and_they_end_with_it(open_engine, device, threads, monkeypatch):
    engine, options = open_engine(device=device), replace(GREEDY, regex=WORDS, max_tokens=100)
    plain = answer(engine, options, spec="off").token_ids
    monkeypatch.setattr(mask_writer, "_SLOW_SECONDS", -1)
    assert answer(engine, options, fixed_depth=True, mtp_k=5).token_ids == plain
    for thread in threads:
        thread.join(10)
    assert len(threads) == 4 and not any(thread.is_alive() for thread in threads)


def test_requests_that_share_a_pass_each_get_their_own_masks(open_engine, device, threads, monkeypatch):
    engine = open_engine(device=device, parallel=4)
    asked = [replace(GREEDY, regex=regex, max_tokens=40) for regex in (WORDS, None, "[0-9]{999}")]
    alone = [answer(engine, options).token_ids for options in asked]
    monkeypatch.setattr(mask_writer, "_SLOW_SECONDS", -1)
    together = [engine.submit(CLOSE, options) for options in asked]
    assert [generation.result().token_ids for generation in together] == alone and len(threads) >= 2

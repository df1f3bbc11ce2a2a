"""Several live sequences in the passes of one loaded model, each with the bytes that it gets alone."""

import numpy as np
import pytest

from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.sampling import Penalties
from tests.support.accuracy import TINY, TINY_SIDECAR, golden_ids
from tests.support.passes import Reader, load, score
from tests.support.random_models import write_llama

IDS = golden_ids().tolist()
# Their text, prompt length, capacity and penalties. The first is past the indexer's budget, the second
# crosses it, and the third starts from nothing.
CONVERSATIONS = [
    (IDS[:400], 201, 1024, Penalties(1.2, 0.5, 0.1, 24)),
    (IDS[300:], 118, 300, Penalties()),
    (IDS[500:], 0, 100, Penalties(presence=1.5)),
]
# For each pass, the rows that each conversation tries and keeps.
WINDOWS = [
    [(4, 4), (4, 2), (0, 0)],
    [(1, 1), (1, 1), (1, 1)],
    [(9, 3), (7, 7), (0, 0)],
    [(0, 0), (13, 13), (3, 1)],
    [(5, 1), (6, 6), (5, 5)],
    [(16, 16), (0, 0), (0, 0)],
    [(2, 2), (3, 1), (2, 2)],
]
REJECTED = 5


def started(model, text, prompt, capacity, _):
    reader = Reader(model.runner, model.mtp, model.runner.new_sequence(capacity))
    if prompt:
        reader.prefill(text[:prompt])
        if reader.mtp:
            reader.mtp.observe(reader.follow_with(text[prompt]))
    return reader


def converse(model, members, order=list):
    """For each of these conversations, all that its rows gave: logits, candidates and the head's logits."""
    readers = {index: started(model, *CONVERSATIONS[index]) for index in members}
    gave = {index: [] for index in members}

    def share_out(spans, rows):
        for index, span in spans.items():
            gave[index].append(rows[: len(span.ids)].tobytes())
            rows = rows[len(span.ids) :]

    for window in WINDOWS:
        spans = {}
        for index in order(index for index in members if window[index][0]):
            (text, _, _, penalties), (tried, kept) = CONVERSATIONS[index], window[index]
            ids = text[readers[index].position :][:kept] + [REJECTED] * (tried - kept)
            spans[index] = readers[index].span(ids, penalties)
        if not spans:
            continue
        share_out(spans, model.runner.logits(*spans.values()))
        for index, rows in zip(spans, model.runner.candidates(*spans.values()), strict=True):
            gave[index] += [row.ids.tobytes() + row.logits.tobytes() for row in rows]
            readers[index].commit(window[index][1])
            readers[index].follow_with(CONVERSATIONS[index][0][readers[index].position])
        if model.mtp:
            spans = {index: model.mtp.backlog(readers[index].sequence) for index in spans}
            share_out(spans, model.mtp.head.logits(*spans.values()))
            for span in spans.values():
                span.sequence.commit(len(span.ids))
    return gave


@pytest.mark.parametrize("state_quant", ["f32", "q8"])
def test_flash_next_and_its_head(backend, state_quant):
    model = load(backend, TINY, TINY_SIDECAR, state_quant=state_quant)
    alone = {index: converse(model, [index])[index] for index in range(3)}
    assert converse(model, [0, 1]) == {0: alone[0], 1: alone[1]}
    assert converse(model, [0, 1, 2]) == alone
    assert converse(model, [0, 1, 2], lambda members: list(members)[::-1]) == alone


def test_a_dense_model(backend, tmp_path):
    model = load(backend, write_llama(tmp_path / "model.gguf", vocabulary=2048))
    assert converse(model, [0, 1, 2]) == {index: converse(model, [index])[index] for index in range(3)}


def test_sixteen_sequences_of_a_row_each(backend):
    runner = load(backend, TINY).runner
    spans = [Span(runner.new_sequence(32), [IDS[index]]) for index in range(16)]
    for length, span in enumerate(spans, 1):
        runner.prefill(Span(span.sequence, IDS[100 : 100 + length]))
    assert runner.logits(*spans).tobytes() == b"".join(runner.logits(span).tobytes() for span in spans)


def test_the_head_still_drafts_for_a_sequence_after_another_has_been_read(backend):
    model = load(backend, TINY, TINY_SIDECAR)
    first, twin = (started(model, *CONVERSATIONS[0]) for _ in range(2))
    expected = twin.head_candidates(IDS[201], IDS[202:205])
    started(model, *CONVERSATIONS[1])
    for got, wanted in zip(first.head_candidates(IDS[201], IDS[202:205]), expected, strict=True):
        assert (got.ids == wanted.ids).all() and got.logits.tobytes() == wanted.logits.tobytes()


def test_no_prompt_length_records_a_plan(backend, monkeypatch):
    model = load(backend, TINY, TINY_SIDECAR)
    whole = score(model, IDS[:200])[0]
    monkeypatch.setattr(Runner, "_record", None)
    for length in 1, 2, 17, 64, 65, 199:
        model.reset()
        model.prefill(IDS[:length])
        model.mtp.observe(model.follow_with(IDS[length]))
        np.testing.assert_allclose(score(model, IDS[:length])[0], whole[:length], atol=0.02)

"""The trained model against transformers' logits, and the exactness that speculation rests on."""

import numpy as np
import pytest

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.sampling import Penalties, penalize, top_candidates
from tests.support.accuracy import Q8_STATE_ALLOWANCE, TINY, TINY_SIDECAR, assert_within_limits, golden_ids
from tests.support.passes import load, score

IDS = golden_ids().tolist()
PAST_THE_BUDGET = 170  # the indexer starts to choose at 132 tokens


@pytest.fixture(scope="module", params=["f32", "q8"])
def state_quant(request):
    return request.param


@pytest.fixture(scope="module")
def model(backend, state_quant):
    return load(backend, TINY, TINY_SIDECAR, state_quant=state_quant)


@pytest.mark.parametrize("rows", [None, 4])
def test_logits_match_transformers(model, state_quant, rows):
    trunk, head = score(model, IDS, rows)
    allowance = Q8_STATE_ALLOWANCE if state_quant == "q8" else 0
    assert_within_limits(trunk, "trunk", allowance)
    assert_within_limits(head, "mtp", allowance)


def test_a_row_has_the_same_bits_in_a_pass_of_any_size(model):
    alone = [logits.tobytes() for logits in score(model, IDS[:PAST_THE_BUDGET], 1)]
    for rows in range(2, DECODE_ROWS + 1):
        assert [logits.tobytes() for logits in score(model, IDS[:PAST_THE_BUDGET], rows)] == alone


def restart(model):
    model.reset()
    model.prefill(IDS[:121])


@pytest.fixture(scope="module")
def one_by_one(model):
    restart(model)
    rows = []
    for token in IDS[121:PAST_THE_BUDGET]:
        rows.append(model.logits([token]).tobytes())
        model.commit(1)
    return rows


@pytest.mark.parametrize("kept", range(1, DECODE_ROWS))
def test_rejected_rows_leave_no_trace(model, one_by_one, kept):
    restart(model)
    while model.position + kept <= PAST_THE_BUDGET:
        position = model.position
        logits = model.logits(IDS[position : position + kept] + [5] * (DECODE_ROWS - kept))
        assert logits[:kept].tobytes() == b"".join(one_by_one[position - 121 :][:kept])
        model.commit(kept)


@pytest.mark.parametrize("window", [0, 16, 5000])
def test_the_device_s_candidates_are_the_host_s(model, window):
    penalties, history, ids = Penalties(1.2, 1.5, 0.3, window), IDS[:40], IDS[40:45]
    model.reset()
    model.prefill(history)
    rows = model.logits(ids)
    for row, got in enumerate(model.runner.candidates(model.span(ids, penalties))[0]):
        expected = top_candidates(penalize(rows[row], history + ids[: row + 1], penalties))
        assert got.ids.tolist() == expected.ids.tolist()
        assert got.logits.tobytes() == expected.logits.tobytes()


def test_drafts_are_exact_logits_that_nearly_always_include_the_best(model):
    model.reset()
    found = 0
    for start in range(0, 150, 3):
        model.logits(IDS[start : start + 3])
        model.commit(3)
        full = model.head_logits(IDS[start + 3])[-1]
        drafts, _ = model.head_candidates(IDS[start + 3], [7])  # a guess that must not outlive its window
        assert drafts.logits.tolist() == sorted(full[drafts.ids], reverse=True)
        found += drafts.ids[0] == full.argmax()
    assert found >= 49


def test_absorbing_fills_the_head_s_cache_as_a_full_pass_does(model):
    def last_logits(feed):
        model.reset()
        model.prefill(IDS[:140])
        feed(IDS[140])
        model.logits(IDS[140:141])
        model.commit(1)
        return model.head_logits(IDS[141])

    full = last_logits(lambda token: model.head_logits(token, prefill=True))
    score(model, IDS[300:450])
    np.testing.assert_array_equal(
        last_logits(lambda token: model.mtp.observe(model.follow_with(token))), full
    )


def test_passes_refuse_what_the_kernels_cannot_take(cpu):
    model = load(cpu, TINY, TINY_SIDECAR, context=12)
    for ids, cause in ([], "1 to 16"), ([1] * 17, "1 to 16"), ([2048], "token ids"), ([-1], "token ids"):
        with pytest.raises(ValueError, match=cause):
            model.logits(ids)
    model.prefill([1] * 10)
    with pytest.raises(ValueError, match="context of 12"):
        model.logits([1] * 3)
    with pytest.raises(ValueError, match="cannot commit"):
        model.commit(1)
    with pytest.raises(ValueError, match="only one span"):
        model.runner.logits(model.span([1]), model.span([1]))
    with pytest.raises(ValueError, match="another network"):
        model.mtp.head.logits(model.span([1]))
    assert model.sequence.rewind(5) == 0, "a recurrent state cannot go back into a prefill"


def test_taps_that_are_gone_are_refused(cpu):
    model = load(cpu, TINY, TINY_SIDECAR)
    model.prefill(IDS[:40])
    model.prefill(IDS[40:50])
    with pytest.raises(ValueError, match="position 0 is before the first that is tapped, 18"):
        model.mtp.observe(model.follow_with(IDS[50]))

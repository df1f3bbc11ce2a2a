"""The head's list of tokens, and its chain of steps."""

import random
from dataclasses import replace

import pytest

from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.sampling import Penalties, Sampler
from tests.support.accuracy import TINY, TINY_SIDECAR, golden_ids
from tests.support.engines import LONG, answer
from tests.support.passes import load

IDS = golden_ids().tolist()


@pytest.mark.parametrize("listed", [0, 256])
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(0.9, 6, 0.95, 0.01, Penalties(1.1, 0.5, 0.1, 30))])
def test_a_chain_gives_the_drafts_of_single_steps_with_one_wait(backend, monkeypatch, sampler, listed):
    def drafts(chained):
        model, found = load(backend, TINY, TINY_SIDECAR, chained=chained, draft_vocabulary=listed), []
        verifier, waits, wait = Verifier(sampler, random.Random(1).random), [], backend.wait
        for start in range(0, 60, 3):
            model.logits(IDS[start : start + 3])
            model.commit(3)
            verifier.begin(start + 4)
            with monkeypatch.context() as patch:
                patch.setattr(backend, "wait", lambda: waits.append(1) or wait())
                found += model.mtp.propose(model.follow_with(IDS[start + 3]), 6, verifier)
        return found, len(waits)

    (single, many_waits), (chained, waits) = drafts(False), drafts(True)
    assert chained == single and (many_waits, waits) == (120, 20)


def test_a_short_list_learns_the_tokens_of_a_text_as_it_goes_on(backend):
    """The text comes twice. Its rare tokens are beyond the 512 that are listed and the 512 spare entries."""
    text = IDS[:384] * 2
    rare = [at for at, token in enumerate(text) if token >= 1024 and at >= 2]

    def hits(listed):
        model, found = load(backend, TINY, TINY_SIDECAR, draft_vocabulary=listed), []
        for position in range(len(text) - 2):
            model.logits([text[position]])
            model.commit(1)
            found.append(model.head_candidates(text[position + 1])[0].ids.tolist())
        assert all(len(set(best)) == 8 for best in found)
        return [sum(text[at] in found[at - 2] for at in rare if at // 384 == half) for half in (0, 1)]

    (early, late), (whole_early, whole_late) = hits(512), hits(0)
    print(early, whole_early, late, whole_late)
    assert early < 0.8 * whole_early and late >= whole_late > 10


def test_a_short_list_changes_no_token_and_remembers_no_earlier_request(open_engine, device):
    engine = open_engine(device=device, draft_vocabulary=512)
    assert isinstance(engine.loaded.speculator.drafter, HeadDrafter)
    options = replace(LONG, fixed_depth=True)
    first, _, again = (
        answer(engine, options, prompt)
        for prompt in ("Write copy: Copy a list.", "Read", "Write copy: Copy a list.")
    )
    assert first.speculation == again.speculation and first.speculation.accepted > 0
    assert first.token_ids == answer(engine, LONG, "Write copy: Copy a list.", spec="off").token_ids

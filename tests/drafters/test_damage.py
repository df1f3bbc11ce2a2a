"""A drafter whose numbers are not finite is retired and named, and the reply is the model's own."""

from contextlib import ExitStack
from dataclasses import replace
from shutil import copy

import numpy as np
import pytest

from hipfire_cli.engine import Engine
from hipfire_cli.errors import ModelError
from hipfire_cli.measure.calibration import calibrate
from hipfire_cli.settings import Settings
from tests.families.test_against_transformers import CENTROIDS, model_of
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import LONG, answer, code
from tests.support.random_drafters import write_drafter, write_gguf
from tests.support.random_models import write_llama
from tests.support.transformers_models import build_assistant, write

SHORT = replace(LONG, raw=True, think=None, max_tokens=6)
FIXED = replace(SHORT, fixed_depth=True)


def damaged(path, target, part, value=np.nan):
    """A copy with that value in each row of the first tensor that has `part` in its name."""
    name, tensor = next(item for item in gguf_edit.read(path)[1].items() if part in item[0])
    values = tensor.floats().copy()
    values[..., 0] = value
    return gguf_edit.rewrite(path, target, {}, {name: values})


@pytest.fixture
def notes():
    return []


@pytest.fixture
def open_(tmp_path, notes):
    with ExitStack() as stack:

        def open_(model, draft, device="cpu", parallel=1, **switches):
            settings = Settings(home=tmp_path / "home", **switches)
            flags = {"device": device, "draft": draft, "context": 512, "parallel": parallel}
            return stack.enter_context(Engine(model, settings=settings, note=notes.append, **flags))

        yield open_


@pytest.fixture
def head(tmp_path):
    return damaged(TINY_SIDECAR, tmp_path / "mtp-damaged.gguf", "nextn.enorm")


def check_retired(engine, notes, file, *requests):
    for options in requests:
        result = answer(engine, options)
        assert result.token_ids == answer(engine, options, spec="off").token_ids
        assert result.speculation.mtp_retired
    assert sum(str(file) in note for note in notes) == 1


def test_a_nan_in_the_sidecar(open_, notes, device, tmp_path):
    model = copy(TINY, tmp_path)
    sidecar = damaged(TINY_SIDECAR, tmp_path / TINY_SIDECAR.name, "nextn.enorm")
    check_retired(open_(model, None, device), notes, sidecar, SHORT, FIXED)


def test_with_sampling_penalties_constraints_and_reuse(open_, notes, head):
    requests = (
        replace(FIXED, temperature=1.2, seed=3, presence_penalty=0.5),
        replace(FIXED, regex="[a-f ]{30}", ignore_eos=False),
        *[replace(FIXED, reuse_prefix=True, max_tokens=40)] * 2,
    )
    check_retired(open_(TINY, head), notes, head, *requests)


def test_n_grams_carry_on(open_, head):
    speculation = answer(open_(TINY, head), LONG).speculation
    assert speculation.mtp_retired and speculation.ngram_windows


@pytest.mark.parametrize(
    ("kind", "part", "value"),
    [
        ("eagle3", "fc.weight", np.nan),
        ("eagle3", "ffn_norm", 1e30),
        ("dflash", "enc.output_norm", np.nan),
        ("dflash2", "selector_successor", np.inf),
        ("dspark", "markov_w2", np.nan),
        ("dspark", "conf_proj.weight", np.nan),
    ],
)
def test_trained_drafters(open_, notes, device, tmp_path, kind, part, value):
    model = write_llama(tmp_path / "model.gguf")
    sound = write_gguf(tmp_path / "sound.gguf", write_drafter(tmp_path / kind, model, kind))
    file = damaged(sound, tmp_path / "damaged.gguf", part, value)
    check_retired(open_(model, file, device), notes, file, FIXED)


@pytest.mark.parametrize("prepass", [True, False])
def test_a_draft_model(open_, notes, device, tmp_path, prepass):
    model = write_llama(tmp_path / "model.gguf")
    file = damaged(model, tmp_path / "damaged.gguf", "attn_norm")
    check_retired(open_(model, file, device, penalty_prepass=prepass), notes, file, FIXED)


@pytest.mark.parametrize(
    ("name", "form"), [("gemma experts", {}), ("gemma sharing", CENTROIDS)], ids=["whole", "centroids"]
)
def test_gemma_s_assistant(open_, notes, device, tmp_path, name, form):
    model = write(model_of(name), tmp_path / "model.gguf")
    sound = write(build_assistant(model_of(name), **form), tmp_path / "sound.gguf")
    file = damaged(sound, tmp_path / "mtp-model.gguf", "attn_norm")
    check_retired(open_(model, None, device), notes, file, FIXED)


def test_requests_that_share_passes_get_their_own_replies(open_, notes, device, head):
    engine = open_(TINY, head, device, parallel=3)
    asked = [("def ", FIXED), (code(engine, 40), SHORT), ("class ", replace(SHORT, spec="off"))]
    together = [each.result() for each in [engine.submit(*request) for request in asked]]
    assert [result.token_ids for result in together] == [
        answer(engine, options, prompt, spec="off").token_ids for prompt, options in asked
    ]
    assert together[0].speculation.mtp_retired and sum(str(head) in note for note in notes) == 1


def test_drafts_before_the_nan_are_sent_and_later_requests_draft_again(open_, tmp_path):
    """Whether a draft is sent must not depend on its token, or sampled replies would stray from p."""
    model = write_llama(tmp_path / "model.gguf")
    first = answer(open_(model, None), SHORT, "ab", spec="off").token_ids[0]

    def without_first(rows):
        return np.where(np.arange(len(rows))[:, None] == first, np.nan, rows)

    rows = gguf_edit.read(model)[1]["token_embd.weight"].floats()
    file = gguf_edit.rewrite(model, tmp_path / "damaged.gguf", {}, {"token_embd.weight": without_first(rows)})
    engine = open_(model, file)
    hit, clear = (answer(engine, FIXED, prompt).speculation for prompt in ("ab", "xyz"))
    assert (hit.mtp_retired, hit.drafted, hit.accepted) == (True, 1, 1)
    assert not clear.mtp_retired and clear.accepted == clear.drafted > 1


def test_a_sound_head_is_not_blamed_for_the_model_s_nan(open_, notes, tmp_path):
    model = damaged(TINY, tmp_path / "model.gguf", "blk.0.hc_ffn_norm")
    with pytest.raises(ModelError, match="The model produced a NaN"):
        answer(open_(model, TINY_SIDECAR), FIXED)
    assert not any("drafter" in note for note in notes)


def test_calibrating_fails_and_names_the_file(open_, head):
    with pytest.raises(ModelError, match=head.name):
        calibrate(open_(TINY, head))

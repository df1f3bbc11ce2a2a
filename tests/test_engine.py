"""The Python API: requests, where they end, and where their settings come from."""

import math
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from hipfire_cli.drafters import KINDS
from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ContextError, ModelError, UsageError
from hipfire_cli.settings import SPEC, Settings
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import CLOSE, GREEDY, PENALIZED, answer
from tests.support.random_models import write_flash_next, write_llama
from tests.support.scripted_model import write_scripted_model


@pytest.mark.parametrize("options", [GREEDY, Options(think=False, seed=7)], ids=["greedy", "seeded"])
def test_a_request_leaves_nothing_behind(open_engine, device, options):
    engine = open_engine(device=device)
    first = answer(engine, options)
    answer(engine, PENALIZED, "Write split: Split a path into its parts.")
    assert answer(engine, options).token_ids == first.token_ids


@pytest.mark.parametrize("limit", range(1, 10))
def test_a_stop_token_in_mid_window_ends_the_reply_exactly(open_engine, tmp_path, limit):
    script = "123<|im_end|>4567890."
    engine = open_engine(write_scripted_model(tmp_path / "model.gguf", script))
    options = Options(raw=True, temperature=0, max_tokens=limit, spec="ngram", mtp_k=7, fixed_depth=True)
    result = answer(engine, options, script * 2)
    assert (result.text, len(result.token_ids)) == ("123"[:limit], min(limit, 3))
    assert result.finish_reason == ("stop" if limit > 3 else "length")
    assert result.speculation.windows == 1
    assert len(answer(engine, options, script * 2, ignore_eos=True).token_ids) == limit


@pytest.mark.parametrize("stop", ["self.closed", "\n", "I/O op"])
def test_a_stop_string_ends_the_reply_where_ar_does(open_engine, stop):
    engine = open_engine()
    plain, drafted = (
        answer(engine, stop=stop, spec="off"),
        answer(engine, stop=[stop], mtp_k=7, fixed_depth=True),
    )
    assert drafted.text == answer(engine).text.partition(stop)[0]
    assert (drafted.token_ids, drafted.finish_reason) == (plain.token_ids, "stop")


def test_the_context_ends_a_reply_and_refuses_a_longer_prompt(open_engine):
    result = answer(open_engine(context=37), mtp_k=7, fixed_depth=True)
    assert result.finish_reason == "length" and result.prompt_tokens + len(result.token_ids) == 37
    assert result.token_ids == answer(open_engine()).token_ids[: len(result.token_ids)]
    with pytest.raises(ContextError, match=r"has 5\d tokens.* holds 37"):
        open_engine(context=37).generate(CLOSE * 4, GREEDY)


def test_a_one_token_prompt_in_a_two_token_context(open_engine):
    assert len(answer(open_engine(context=2), Options(raw=True, ignore_eos=True), "def").token_ids) == 1


def test_pieces_add_up_to_the_result_and_messages_equal_a_prompt(open_engine):
    generation = open_engine().generate([{"role": "user", "content": CLOSE}], GREEDY)
    pieces = list(generation)
    assert len(pieces) > 10 and {piece.kind for piece in pieces} == {"answer"}
    assert "".join(piece.text for piece in pieces) == generation.result().text == answer(open_engine()).text


def test_a_new_request_leaves_the_one_before_whole(open_engine):
    half_read = open_engine().generate(CLOSE, GREEDY)
    next(iter(half_read))
    assert answer(open_engine()).token_ids == half_read.result().token_ids


def test_a_generation_that_is_dropped_is_cancelled_and_one_that_was_submitted_is_not(open_engine):
    engine = open_engine()
    for _ in engine.generate(CLOSE, GREEDY):
        break
    assert not engine.busy
    engine.submit(CLOSE, GREEDY)
    while engine.busy:
        advanced = engine.step()
    assert advanced[0].result().text == answer(engine).text


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="n_ctx"):
        Engine("flash-next:tiny", n_ctx=5)


def test_a_closed_engine_refuses_work(tmp_path):
    with Engine("flash-next:tiny", device="cpu", settings=Settings(home=tmp_path)) as engine:
        generation = engine.generate(CLOSE)
    with pytest.raises(UsageError, match="closed"):
        generation.result()


def test_settings_come_from_flags_then_environment_card_file_and_defaults(open_engine, tmp_path):
    def effective(engine, *names, **flags):
        settings = answer(engine, Options(max_tokens=1, **flags)).settings
        return [settings[name] for name in names]

    sampler = ("temperature", "top_p", "presence_penalty")
    assert effective(open_engine(), *sampler) == [1.0, 0.95, 0]
    assert effective(open_engine(), *sampler, think=False, top_p=0.5) == [0.7, 0.5, 1.5]
    assert effective(open_engine(), *sampler, think=False, temperature=0) == [0, 0.8, 0]
    assert effective(open_engine(mtp_k=5), "mtp_k") == [5]
    assert effective(open_engine(mtp_k=5), "mtp_k", mtp_k=2) == [2]
    cardless = write_llama(tmp_path / "plain.gguf")
    assert effective(open_engine(cardless), *sampler, "top_k", "seed") == [0.8, 0.95, 0, 20, None]
    advice = {"general.sampling.temp": 0.3, "general.sampling.top_p": 7.0}
    assert effective(open_engine(gguf_edit.rewrite(cardless, tmp_path / "b.gguf", advice)), *sampler) == [
        0.3,
        0.95,
        0,
    ]


def test_a_top_k_beyond_the_pool_is_noted_once(tmp_path):
    notes = []
    with Engine(
        "flash-next:tiny", device="cpu", settings=Settings(home=tmp_path), note=notes.append
    ) as engine:
        assert [answer(engine, top_k=100, max_tokens=1).settings["top_k"] for _ in range(2)] == [64, 64]
    assert len(notes) == 1 and "64" in notes[0]


def test_a_declared_head_that_is_missing(tmp_path):
    whole = write_flash_next(tmp_path / "whole.gguf", head="inside")
    lost = {name: None for name in gguf_edit.read(whole)[1] if name.startswith("blk.4.")}
    headless, notes = gguf_edit.rewrite(whole, tmp_path / "headless.gguf", tensors=lost), []
    with Engine(headless, device="cpu", settings=Settings(home=tmp_path), note=notes.append) as engine:
        assert answer(engine, max_tokens=2).speculation.mode == "ngram"
    assert "declares an MTP head" in notes[0]
    with pytest.raises(ModelError, match="declares an MTP head but does not hold it"):
        Engine(headless, device="cpu", spec="mtp", settings=Settings(home=tmp_path))


def test_a_sidecar_elsewhere_is_named_with_draft(open_engine, tmp_path):
    (tmp_path / "alone").mkdir()
    trunk = shutil.copy(TINY, tmp_path / "alone")
    assert answer(open_engine(trunk)).speculation.mode == "ngram"
    assert answer(open_engine(trunk, draft=TINY_SIDECAR)).speculation.mode == "mtp"


def test_a_draft_model_needs_the_same_vocabulary(open_engine, tmp_path):
    with pytest.raises(ModelError, match="vocabularies differ"):
        open_engine(draft=write_llama(tmp_path / "other.gguf"))


def test_a_vocabulary_that_does_not_match_the_embedding_is_refused(open_engine, tmp_path):
    halved = dict.fromkeys(["token_embd.weight", "output.weight"], lambda rows: rows[:256])
    model = gguf_edit.rewrite(write_llama(tmp_path / "whole.gguf"), tmp_path / "cut.gguf", tensors=halved)
    with pytest.raises(ModelError, match=r"512 tokens.* 256 rows"):
        open_engine(model)


@pytest.mark.parametrize("name", [field.name for field in fields(Options)])
def test_every_option_refuses_a_value_of_the_wrong_type(name):
    for wrong in [{"a": b"1"}, [1], b"a", math.nan, 1 if name in ("stop", "images") else ["a"]]:
        if name != "chat_template_kwargs" or not isinstance(wrong, dict):  # A template takes any values.
            with pytest.raises(UsageError, match=rf"{name.replace('_', '.')}\S* (must|is not JSON)"):
                Options(**{name: wrong})


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no messages"),
        (7, "must be a list"),
        ({"role": "user", "content": "a"}, "must be a list"),
        (["a"], r"messages\[0\] must have a role"),
        ([{"content": "a"}], r"messages\[0\].role must be text, but it is missing"),
        ([{"role": "user", "content": "a"}, {"role": "user"}], r"messages\[1\].content .* missing"),
        ([{"role": "user", "content": 3}], "of type int"),
        (
            [{"role": "user", "content": [{"type": "image_url"}]}],
            r"content\[0\] is a picture, and .* only text",
        ),
        ([{"role": "user", "content": [{"type": "video_url"}]}], "'video_url', but only text"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], r"tool_calls\[0\].function.name"),
    ],
)
def test_bad_messages_are_refused_by_place(open_engine, messages, cause):
    with pytest.raises(UsageError, match=cause):
        open_engine().generate(messages)


@pytest.mark.parametrize(("spec", "named"), [("mtp", "MTP head"), ("model", "draft model")])
def test_a_drafter_that_is_not_loaded_is_refused(open_engine, spec, named):
    with pytest.raises(UsageError, match=named):
        open_engine(spec="off").check(CLOSE, Options(spec=spec))


def test_every_kind_of_drafter_is_a_choice_of_spec():
    assert {*KINDS, "auto", "off", "ngram"} == {*SPEC.choices}


def test_drafts_that_a_constraint_forces_first_do_not_retire_the_drafter(open_engine):
    generation = open_engine().generate(
        CLOSE, Options(think=False, max_tokens=12, regex="def close[a-z ]{99}")
    )
    assert generation.result().speculation.drafted and "clock" not in (generation.retirement or "")


def test_the_manual_s_examples_run(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HIPFIRE_HOME", str(tmp_path))
    page = (Path(__file__).parents[1] / "docs" / "python-api.md").read_text()
    examples = re.findall(r"(?s)```python\n(.*?)```", page)
    assert examples
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out.strip()

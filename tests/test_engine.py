"""The Python API on the built-in model: exactness on every device, then requests and their ends."""

import itertools
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ContextError, ModelError, UsageError
from hipfire_cli.sampling.sampler import Sampler
from hipfire_cli.settings import Settings
from hipfire_cli.speculation.loop import Loop
from hipfire_cli.speculation.policy import FixedPolicy
from hipfire_cli.speculation.verification import Draft, Referee
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR, golden_ids
from tests.support.random_models import write_flash_next, write_llama
from tests.support.scripted_model import write_scripted_model

CLOSE = "Write close: Close the file."
GREEDY = Options(temperature=0, think=False)
LONG = replace(GREEDY, ignore_eos=True, max_tokens=140)  # Past the sparse attention's budget.
PENALIZED = replace(LONG, repeat_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.1, penalty_window=24)


@pytest.fixture(scope="module")
def open_engine(tmp_path_factory):
    """Engines are shared by the tests that ask for the same one. Keywords beyond these are settings."""
    home, engines = tmp_path_factory.mktemp("home"), {}
    with ExitStack() as stack:

        def open_(model="flash-next:tiny", device="cpu", draft=None, context=1024, **switches):
            key = (model, device, draft, context, *switches.items())
            if key not in engines:
                settings = Settings(home=home, **switches)
                engine = Engine(model, device=device, draft=draft, context=context, settings=settings)
                engines[key] = stack.enter_context(engine)
            return engines[key]

        yield open_


def answer(engine, options=GREEDY, prompt=CLOSE, **changes):
    return engine.generate(prompt, replace(options, **changes)).result()


@pytest.mark.parametrize("options", [LONG, PENALIZED], ids=["plain", "penalized"])
def test_greedy_mtp_gives_ars_ids_at_every_depth(open_engine, device, options):
    engine = open_engine(device=device)
    expected = answer(engine, options, spec="off").token_ids
    for depth in range(1, 8):
        result = answer(engine, options, mtp_k=depth, fixed_depth=True)
        assert result.token_ids == expected
        assert len(result.speculation.acceptance_by_depth) == depth
        assert 0 < result.speculation.accepted < result.speculation.drafted


@pytest.mark.parametrize("state_quant", ["f32", "q8"])
@pytest.mark.parametrize("options", [LONG, replace(LONG, presence_penalty=0.3)], ids=["plain", "penalized"])
def test_greedy_ids_are_ars_with_every_drafter(open_engine, device, options, state_quant):
    switches = {"device": device, "state_quant": state_quant, "ar_floor": False, "ngram_match": 2}
    with_head, with_model = open_engine(**switches), open_engine(draft="flash-next:tiny", **switches)
    expected = answer(with_head, options, spec="off").token_ids
    takeovers, alone = answer(with_head, options), answer(with_head, options, spec="ngram")
    drafted = answer(with_model, options, fixed_depth=True)

    assert takeovers.token_ids == alone.token_ids == drafted.token_ids == expected
    assert 0 < takeovers.speculation.ngram_windows < takeovers.speculation.windows
    assert alone.speculation.mode == "ngram" and alone.speculation.accepted > 0
    assert drafted.speculation.mode == "model"
    assert drafted.speculation.accepted > 0.9 * drafted.speculation.drafted, "it drafts for itself"


def test_a_dense_draft_model_is_rewound_after_rejections(open_engine, device, tmp_path):
    target = write_llama(tmp_path / "target.gguf")
    weaker = gguf_edit.rewrite(
        target, tmp_path / "weaker.gguf", tensors={"blk.1.ffn_down.weight": np.zeros_like}
    )
    engine = open_engine(target, device, draft=weaker)
    result = answer(engine, PENALIZED, fixed_depth=True)
    assert result.token_ids == answer(engine, PENALIZED, spec="off").token_ids
    assert 0 < result.speculation.accepted < result.speculation.drafted


def test_the_q8_state_changes_the_logits(open_engine, device):
    def logits(state_quant):
        model = open_engine(device=device, state_quant=state_quant)._runtime.model
        model.reset()
        return model.logits(golden_ids()[:8].tolist())

    assert 0 < np.abs(logits("q8") - logits("f32")).max() < 1


class Oracle:
    """Drafts what AR wrote, but for one wrong token at `wrong_depth`."""

    source = "model"

    def __init__(self, truth, wrong_depth):
        self.truth, self.wrong_depth = truth, wrong_depth

    def reset(self): ...

    def follow(self, tokens, fresh): ...

    def draft(self, tokens, fresh, depth, referee):
        ahead = enumerate(self.truth[len(tokens) :][:depth], 1)
        return [
            Draft(token, {token: 1.0}) for token in (true ^ (at == self.wrong_depth) for at, true in ahead)
        ]


def test_a_rejection_at_any_depth_leaves_ars_logit_bytes(open_engine, device, monkeypatch):
    model, prompt = open_engine(device=device)._runtime.model, golden_ids()[:119].tolist()
    passes, real_logits = [], model.logits
    monkeypatch.setattr(model, "logits", lambda ids: passes.append(real_logits(ids)) or passes[-1])

    def decode(drafter):
        loop = Loop(
            model, Referee(Sampler(), float), FixedPolicy(7 if drafter else 0), drafter, prepass=False
        )
        loop.prefill(prompt)
        windows = [
            (window, passes[-1][: len(window.emitted)].tobytes()) for window in loop.decode(prompt, 42)
        ]
        tokens = [token for window, _ in windows for token in window.emitted]
        return tokens, b"".join(rows for _, rows in windows), windows[0][0].accepted

    tokens, logit_bytes, _ = decode(None)
    for depth in range(1, 8):
        assert decode(Oracle(prompt + tokens, depth)) == (tokens, logit_bytes, depth - 1)


def test_the_prepass_and_the_host_give_the_same_ids_on_24_prompts(open_engine, device):
    on, off = open_engine(device=device), open_engine(device=device, penalty_prepass=False)
    pairs = itertools.product(
        ["read", "write", "close", "copy", "parse", "remove"], ["file", "list", "key", "path"]
    )
    for seed, (verb, noun) in enumerate(pairs):
        options = replace(PENALIZED, temperature=0.8 * (seed % 2), seed=seed, max_tokens=32)
        prompt = f"Write {verb}: {verb.title()} the {noun}."
        assert answer(on, options, prompt).token_ids == answer(off, options, prompt).token_ids


def test_sampled_mtp_follows_ars_distribution_over_three_tokens(open_engine, device):
    engine, prompt, requests, presence = open_engine(device=device), "if self.", 1000, 0.5
    model, ids = engine._runtime.model, engine._runtime.tokenizer.encode(prompt)

    def next_probabilities(reply):
        model.reset()
        model.prefill(ids[:-1])
        logits = model.logits([ids[-1], *reply])[-1].astype(np.float64)
        logits[list({*ids, *reply})] -= presence
        best = np.argsort(-logits)[:3]
        weights = np.exp((logits[best] - logits.max()) / 1.5)
        return zip(best.tolist(), weights / weights.sum(), strict=True)

    exact = {(): 1.0}
    for _ in range(3):
        exact = {
            (*reply, token): mass * p
            for reply, mass in exact.items()
            for token, p in next_probabilities(reply)
        }

    options = Options(raw=True, temperature=1.5, top_k=3, top_p=1, presence_penalty=presence, max_tokens=3)
    results = [answer(engine, options, prompt, seed=seed, fixed_depth=True) for seed in range(requests)]
    seen = Counter(tuple(result.token_ids) for result in results)
    assert set(seen) <= set(exact)
    assert chisquare([seen[reply] for reply in exact], [requests * p for p in exact.values()]).pvalue > 0.001
    kept = sum(result.speculation.accepted for result in results)
    assert 0.2 < kept / sum(result.speculation.drafted for result in results) < 0.9


def test_most_drafts_are_kept_on_the_sample_prompt(open_engine, device):
    result = answer(open_engine(device=device), mtp_k=3, fixed_depth=True)
    assert result.text.startswith("def close(self):") and result.finish_reason == "stop"
    assert result.speculation.accepted >= result.speculation.drafted / 2


def test_a_presence_penalty_keeps_speculation_on_and_adds_no_pass(open_engine, device, monkeypatch):
    engine = open_engine(device=device)
    monkeypatch.setattr(engine._runtime.model, "logits", None)  # No whole row may come back.
    result = answer(engine, Options(think=False, seed=1, ignore_eos=True, max_tokens=64))
    assert result.settings["presence_penalty"] == 1.5
    assert result.speculation.mode == "mtp" and result.speculation.accepted > 10


def test_a_scrambled_head_retires_at_the_first_decision_and_works_no_more(open_engine, device, tmp_path):
    shuffle = np.random.default_rng(0).permuted
    scrambled = gguf_edit.rewrite(
        TINY_SIDECAR, tmp_path / "mtp.gguf", tensors={"blk.4.nextn.eh_proj.weight": shuffle}
    )
    engine = open_engine(device=device, draft=scrambled)
    expected = answer(engine, LONG).token_ids
    head, positions = engine._runtime.model.head, []
    for name in ("absorb", "propose", "extend"):
        real = getattr(head, name)
        setattr(
            head, name, lambda ids, real=real: positions.append(engine._runtime.model.position) or real(ids)
        )

    result = answer(engine, LONG)
    speculation = result.speculation
    assert (
        speculation.mtp_retired and result.token_ids == expected == answer(engine, LONG, spec="off").token_ids
    )
    assert speculation.windows - speculation.ar_windows - speculation.ngram_windows == 3
    assert max(positions) == result.prompt_tokens + 2, "the third probe is the head's last work"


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


def test_a_new_request_ends_the_one_before(open_engine):
    abandoned = open_engine().generate(CLOSE, GREEDY)
    next(iter(abandoned))
    answer(open_engine(), max_tokens=2)
    with pytest.raises(UsageError, match="abandoned"):
        abandoned.result()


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

"""EAGLE-3, DFlash, DFlash 2 and DSpark in the engine: they change no answer, whatever else is on."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli.decoding import verification
from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.drafters import assistant
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.runtime.feed import Span
from hipfire_cli.sampling import Sampler
from hipfire_cli.settings import Settings
from tests.decoding.test_verification import SIGNIFICANCE
from tests.support import random_drafters
from tests.support.accuracy import TINY
from tests.support.engines import CLOSE, LONG, PENALIZED, answer, code
from tests.support.passes import decode, prefill
from tests.support.random_drafters import KINDS, write_drafter
from tests.support.random_models import write_llama, write_qwen35

every_kind = pytest.mark.parametrize("kind", KINDS)
SHORT = replace(LONG, max_tokens=60)


@pytest.fixture(scope="module")
def drafter(tmp_path_factory, open_engine):
    """For the built-in model. It knows only the commonest tokens of its reply, so that some guesses hit."""
    common = [token for token, _ in Counter(answer(open_engine(), LONG).token_ids).most_common(16)]
    return cache(
        lambda kind: write_drafter(tmp_path_factory.mktemp(kind), TINY, kind, drafted=sorted(common), seed=1)
    )


@every_kind
@pytest.mark.parametrize(
    "options",
    [SHORT, replace(PENALIZED, max_tokens=60), replace(SHORT, temperature=0.9, seed=3, presence_penalty=0.5)],
    ids=["greedy", "penalized", "seeded"],
)
def test_ids_equal_plain_decoding_s(open_engine, device, drafter, kind, options):
    engine = open_engine(TINY, device, drafter(kind))
    expected = answer(engine, options, spec="off").token_ids
    results = [answer(engine, options, **how) for how in ({"fixed_depth": True}, {"mtp_k": 2}, {})]
    assert all(result.token_ids == expected for result in results)
    assert results[0].speculation.mode == kind.rstrip("2") and results[0].speculation.drafted > 100
    assert results[0].settings["mtp_k"] == {"eagle3": 3, "dspark": 6}.get(kind, 5)


@every_kind
def test_some_drafts_are_kept_and_the_floor_retires_the_rest(open_engine, drafter, kind, monkeypatch):
    engine = open_engine(TINY, draft=drafter(kind))
    assert answer(engine, LONG, fixed_depth=True).speculation.accepted
    monkeypatch.setattr(engine.loaded.speculator, "table", CostTable.generic(0.5, 2))
    result = answer(engine, LONG)
    assert result.speculation.mtp_retired and result.speculation.ngram_windows


@every_kind
@pytest.mark.parametrize(
    "write", [write_llama, partial(write_qwen35, experts=4, head=None)], ids=["llama", "qwen35moe"]
)
def test_other_families_to_the_end_of_the_context(open_engine, device, tmp_path, kind, write):
    target = write(tmp_path / "model.gguf")
    engine = open_engine(target, device, write_drafter(tmp_path / "drafter", target, kind), context=24)
    for prompt in "a", "one two":
        options = Options(raw=True, temperature=0, ignore_eos=True, fixed_depth=True)
        result = answer(engine, options, prompt)
        assert result.token_ids == answer(engine, options, prompt, spec="off").token_ids
        assert result.speculation.drafted and result.prompt_tokens + len(result.token_ids) == 24


def test_a_chain_of_eagle_steps_drafts_as_single_steps_do(drafter, monkeypatch, tmp_path, device):
    def trace(chained):
        monkeypatch.setattr(assistant, "HeadDrafter", partial(HeadDrafter, chained=chained))
        lines, settings = [], Settings(home=tmp_path)
        with Engine(TINY, device=device, draft=drafter("eagle3"), context=256, settings=settings) as engine:
            engine.trace = lambda line: lines.append(line.split(" ms")[1])
            answer(engine, SHORT, temperature=1.0, seed=1, mtp_k=5, fixed_depth=True)
        return lines

    assert trace(chained=True) == trace(chained=False)


@every_kind
def test_requests_share_passes_and_prefixes(open_engine, device, drafter, kind):
    engine = open_engine(TINY, device, drafter(kind), parallel=3)
    prompts = [CLOSE, code(engine, 300), "Write copy: Copy a list."]
    fixed = replace(SHORT, fixed_depth=True, mtp_k=3)
    alone = [answer(engine, fixed, prompt) for prompt in prompts]
    together = [generation.result() for generation in [engine.submit(prompt, fixed) for prompt in prompts]]
    assert [result.token_ids for result in together] == [result.token_ids for result in alone]
    assert all(result.speculation.drafted for result in together)

    first = answer(engine, fixed, prompts[1], reuse_prefix=True)
    for other in range(3):
        answer(engine, fixed, f"Write {other}", reuse_prefix=True, max_tokens=4, spec="off")
    again = answer(engine, fixed, prompts[1], reuse_prefix=True)
    assert again.cached_tokens > 0.9 * again.prompt_tokens
    assert (again.token_ids, again.speculation) == (first.token_ids, first.speculation)


def fit_to_p(open_engine, tmp_path, kind):
    """The p-value of the tokens that follow one prompt, three at a time, and how many drafts were kept."""
    target, sampler, trials = write_llama(tmp_path / "model.gguf", hidden=32), Sampler(1.0, 3), 1200
    plain = open_engine(target, context=32).loaded
    prompt, sequence = plain.tokenizer.encode("ab"), open_engine(target, context=32).scheduler.claim()
    sequence.rewind(0)
    p = {(): 1.0}
    for _ in range(3):
        rows = {start: list(*plain.runner.candidates(Span(sequence, [*prompt, *start])))[-1] for start in p}
        p = {
            (*start, token): p[start] * mass
            for start in p
            for token, mass in sampler.distribution(rows[start]).items()
        }
    likely = sorted({token for run in p for token in run[:2]})
    folder = write_drafter(tmp_path / "drafter", target, kind, drafted=likely)
    engine = open_engine(target, draft=folder, context=32, ar_floor=False)
    speculator, sequence, seen, kept = engine.loaded.speculator, engine.scheduler.claim(), Counter(), 0
    speculator.table, random = CostTable.from_line(1, 0.05, 0.01, "generic"), np.random.default_rng(0).random
    strategy = speculator.strategy("auto", None, fixed=False, sampled=True)
    for _ in range(trials):
        sequence.rewind(0)
        loop = speculator.loop(sequence, strategy, verification.Verifier(sampler, random))
        prefill(loop, prompt)
        kept += sum(window.accepted for window in decode(loop, 4))
        seen[tuple(sequence.tokens[len(prompt) :][:3])] += 1
    assert seen.keys() <= p.keys()
    return chisquare([seen[run] for run in p], [trials * mass for mass in p.values()]).pvalue, kept


@every_kind
def test_sampled_replies_follow_p(open_engine, tmp_path, kind):
    fit, kept = fit_to_p(open_engine, tmp_path, kind)
    assert fit > SIGNIFICANCE and kept > 100


def test_ignoring_q_is_caught(open_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "residual", lambda p, q: p)
    assert fit_to_p(open_engine, tmp_path, "dspark")[0] < SIGNIFICANCE


@pytest.mark.parametrize(("bias", "depths"), [(6.0, {5, 6}), (-6.0, {1, 2})])
def test_dspark_s_confidence_sets_a_window_s_length(open_engine, drafter, tmp_path, bias, depths):
    config, weights = random_drafters.read(drafter("dspark"))
    weights["confidence_head.proj.weight"] *= 0
    weights["confidence_head.proj.bias"][:] = bias
    engine = open_engine(
        TINY, draft=random_drafters.save(tmp_path, config, weights), ar_floor=False, mtp_ngram=False
    )
    engine.loaded.speculator.table = CostTable.from_line(1, 0.1, 0.001, "generic", 0.1)
    assert len(answer(engine, SHORT, max_tokens=7).speculation.acceptance_by_depth) in depths


def test_a_depth_past_the_block_is_noted_and_another_kind_is_refused(drafter, tmp_path):
    notes, settings = [], Settings(home=tmp_path)
    with Engine(TINY, device="cpu", draft=drafter("dflash"), settings=settings, note=notes.append) as engine:
        assert (
            answer(engine, SHORT, mtp_k=9, spec="dflash").settings["mtp_k"] == 5
            and "holds 5 drafts" in notes[0]
        )
        with pytest.raises(UsageError, match="needs a DSpark drafter"):
            answer(engine, spec="dspark")
    with pytest.raises(UsageError, match="is a DFlash drafter, which --spec eagle3 cannot use"):
        Engine(TINY, draft=drafter("dflash"), spec="eagle3", settings=settings)
    with pytest.raises(ModelError, match="only drafts for a model"):
        Engine(drafter("dflash"), settings=settings)


@every_kind
@pytest.mark.parametrize(
    ("sizes", "complaint"),
    [
        ({"hidden": 96}, "whose width is 128, but this model's is 96"),
        ({"vocabulary": 544}, "whose vocabulary size is 512, but this model's is 544"),
        ({"layers": 2}, "reads layer 2, counted from 0, but this model has 2 layers"),
    ],
)
def test_a_drafter_for_another_model_is_refused_by_the_size_that_differs(
    open_engine, tmp_path, kind, sizes, complaint
):
    folder = write_drafter(tmp_path / "drafter", write_llama(tmp_path / "its.gguf", layers=3), kind)
    with pytest.raises(ModelError, match=complaint):
        open_engine(write_llama(tmp_path / "other.gguf", **{"layers": 3} | sizes), draft=folder)

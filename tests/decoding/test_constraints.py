"""Constrained decoding, budgets, biases and log-probabilities, on the built-in model."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from scipy.stats import chisquare

from hipfire_cli.decoding.constraint import Constraint
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.engine import Options
from hipfire_cli.engine.job import Job
from hipfire_cli.errors import UsageError
from hipfire_cli.measure.scoring import score
from hipfire_cli.runtime.feed import Span
from hipfire_cli.sampling import log_softmax
from tests.decoding.test_verification import SIGNIFICANCE
from tests.support.accuracy import TINY
from tests.support.engines import CLOSE, GREEDY, answer
from tests.support.random_drafters import write_drafter
from tests.support.schemas import SCHEMAS, check_replies
from tests.support.scripted_model import write_phrase_model

SAMPLED = Options(temperature=1.0, think=False, max_tokens=80)


def test_sampled_replies_validate_or_end_with_length(open_engine, device):
    assert check_replies(open_engine(device=device, parallel=4), SAMPLED, 300) > 240


@pytest.mark.parametrize(
    "options",
    [replace(SAMPLED, temperature=0), replace(SAMPLED, seed=5, presence_penalty=1)],
    ids=["greedy", "seeded"],
)
def test_ids_are_the_same_with_speculation_on_and_off(open_engine, device, tmp_path, options):
    engine, kept = open_engine(device=device), Counter()
    others = (
        open_engine(device=device, penalty_prepass=False),
        open_engine(TINY, device, write_drafter(tmp_path, TINY, "dspark")),
    )
    for schema in SCHEMAS:
        asked = replace(options, json_schema=schema, max_tokens=40)
        plain = answer(engine, asked, spec="off")
        assert plain.speculation.drafted == 0
        ways = [
            (engine, {}),
            (engine, {"spec": "ngram"}),
            *((each, {"fixed_depth": True, "mtp_k": 5}) for each in (engine, *others)),
        ]
        for way, (each, how) in enumerate(ways):
            result = answer(each, asked, **how)
            assert result.token_ids == plain.token_ids
            kept[way] += result.speculation.accepted
    assert min(kept.values()) > 100


def test_what_the_grammar_forces_is_drafted_for_nothing(open_engine):
    engine, lines = open_engine(), []
    engine.trace, text = lines.append, "The same words, every time, in one or two passes."
    result = answer(engine, regex=re.escape(text).replace("\\ ", " "), spec="ngram")
    engine.trace = None
    assert result.text == text and result.speculation.accepted == result.speculation.drafted > 10
    assert (
        lines[0].startswith("rule")
        and result.speculation.windows <= 3
        and not result.speculation.ngram_windows
    )


def fit_to_p(engine):
    """Two letters under a mask, by rejection sampling, against the masked distribution of plain passes."""
    loaded, options = (
        engine.loaded,
        Options(
            raw=True,
            temperature=1.5,
            top_k=0,
            top_p=1,
            presence_penalty=0,
            regex="[a-d] [x-z]=",
            fixed_depth=True,
            max_tokens=3,  # so that both of the tokens that are counted can be drafts
        ),
    )
    prompt, sequence, p = loaded.tokenizer.encode("def f(a, b):\n    return "), engine.scheduler.claim(), {}
    sequence.rewind(0)

    def shares(before, spellings):
        row = loaded.runner.logits(Span(sequence, [*prompt, *before]))[-1]
        ids = [token for token in range(len(row)) if loaded.tokenizer.token_bytes(token) in spellings]
        return dict(zip(ids, np.exp(log_softmax(row[ids] / 1.5).astype(float)), strict=True))

    for first, mass in shares([], [b"a", b"b", b"c", b"d"]).items():
        p |= {
            (first, second): mass * then
            for second, then in shares([first], [b" ", b" x", b" y", b" z"]).items()
        }
    request, seen, random = engine.request(prompt, options), Counter(), Random(0)
    for _ in range(1500):
        (result,) = engine.scheduler.run(
            Job(loaded, request, verifier=Verifier(request.sampler, random.random))
        )
        seen[tuple(result.token_ids[:2])] += 1
    assert seen.keys() <= p.keys()
    return chisquare([seen[run] for run in p], 1500 * np.array(list(p.values())) / sum(p.values())).pvalue


def test_rejection_sampling_follows_the_masked_distribution(open_engine):
    assert fit_to_p(open_engine()) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"regex": r"\d{3}-(yes|no)/x"}, r"[0-9]{3}-(yes|no)/x"),
        ({"grammar": 'root ::= item ("," item){1,2}\nitem ::= "cat" | "dog"'}, "(cat|dog)(,(cat|dog)){1,2}"),
        ({"grammar": 'start: "<" /[a-c]{2}/ ">"'}, "<[a-c]{2}>"),
        ({"regex": "ok", "raw": True, "think": None}, "ok"),
    ],
)
def test_regular_expressions_and_grammars(open_engine, changes, pattern):
    assert re.fullmatch(pattern, answer(open_engine(), SAMPLED, **changes).text)


def test_reasoning_is_free_and_the_constraint_starts_at_the_answer(open_engine, tmp_path):
    phrases = ["<think>", "Not JSON.", "</think>", "Prose."]
    template = "{{ messages[0].content }}{# <think> #}"
    engine = open_engine(write_phrase_model(tmp_path / "model.gguf", phrases, template))
    result = answer(engine, GREEDY, think=None, json_schema={"const": [1]})
    assert (result.reasoning, result.text) == ("Not JSON.", "[1]")
    assert answer(engine, GREEDY, json_schema={"const": [1]}).reasoning == ""

    ends_early = open_engine(write_phrase_model(tmp_path / "early.gguf", ["Hm."], "<think>"))
    assert answer(ends_early, GREEDY, regex="a", max_tokens=9).finish_reason == "length"


@pytest.mark.parametrize("spec", ["off", "auto"])
def test_a_budget_ends_the_reasoning(open_engine, device, spec):
    engine, options = open_engine(device=device), Options(temperature=0, think=True, max_tokens=40, spec=spec)
    free = answer(engine, options, logit_bias={2047: -100})
    cut = answer(engine, options, reasoning_budget=7, logit_bias={2047: -100})
    assert free.text == "" != cut.text and cut.token_ids[:7] == free.token_ids[:7]
    assert engine.loaded.tokenizer.decode(cut.token_ids[7:9]) == "\n</think>"
    both = answer(engine, options, reasoning_budget=2, json_schema={"type": "boolean"})
    assert both.reasoning and json.loads(both.text) in (True, False)


def test_a_bias_bans_or_forces_a_token(open_engine, device):
    engine = open_engine(device=device)
    first = answer(engine, max_tokens=1).token_ids[0]
    assert first not in answer(engine, max_tokens=30, logit_bias={first: -100}).token_ids
    assert answer(engine, max_tokens=4, logit_bias={"77": 100}).token_ids == [77] * 4


def test_logprobs_are_those_of_score_whatever_else_shapes_the_reply(open_engine, device, tmp_path):
    engine = open_engine(device=device)
    generation = engine.generate(
        CLOSE, replace(SAMPLED, seed=1, max_tokens=30, logprobs=3, presence_penalty=2, regex="(?s:.{200})")
    )
    streamed, result = [one for piece in generation for one in piece.logprobs], generation.result()
    score(
        engine,
        ids := generation._source.request.prompt.ids + result.token_ids,
        rows=8,
        logits=tmp_path / "logits.npy",
    )
    rows = np.load(tmp_path / "logits.npy")[len(ids) - 31 : -1].astype(float)
    expected = rows - np.log(np.exp(rows).sum(1, keepdims=True))
    assert [one.id for one in result.logprobs] == result.token_ids and streamed == result.logprobs[
        : len(streamed)
    ]
    for one, row in zip(result.logprobs, expected, strict=True):
        assert math.isclose(one.logprob, row[one.id], abs_tol=0.001 if device == "cpu" else 0.1)
        assert [each.logprob for each in one.top] == pytest.approx(
            np.sort(row)[:-4:-1], abs=0.001 if device == "cpu" else 0.1
        )


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (
            {"json_schema": {"type": "array", "uniqueItems": True}},
            "JSON schema cannot be enforced.*uniqueItems",
        ),
        (
            {"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}},
            "cannot be enforced.*not",
        ),
        ({"json_schema": {"$ref": "https://example.invalid/schema.json"}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"json_schema": {"enum": list(range(60_000))}}, "too large"),
        ({"json_schema": False}, "nothing fits it"),
        ({"json_schema": "{"}, "is not JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"regex": "(?=a)b"}, "regular expression cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced.*missing"),
        ({"regex": "a", "grammar": "b"}, "one constraint"),
        ({"regex": "a", "ignore_eos": True}, "cannot go with --regex"),
        ({"logit_bias": {2048: 1}}, "ids end at 2047"),
        ({"logit_bias": {"a": 1}}, "must be a map from token ids"),
        ({"logit_bias": {1: 101}}, "from -100 to 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_before_it_runs(open_engine, changes, complaint):
    with pytest.raises(UsageError, match=complaint):
        open_engine().generate(CLOSE, replace(GREEDY, **changes))


def test_a_grammar_that_gives_up_fails_its_own_request_alone(open_engine, monkeypatch):
    engine, real = open_engine(parallel=4), Constraint._write_mask
    alone = answer(engine, max_tokens=20).token_ids
    monkeypatch.setattr(
        Constraint,
        "_write_mask",
        lambda self, mask: self._matcher.consume_token(5) or real(self, mask),
    )
    failing, other = (
        engine.submit(CLOSE, replace(GREEDY, regex="[xy]+")),
        engine.submit(CLOSE, replace(GREEDY, max_tokens=20)),
    )
    assert other.result().token_ids == alone
    with pytest.raises(UsageError, match="could not be followed"):
        failing.result()

"""Constraints, log-probabilities, biases and budgets from the command line and from a batch."""

import json
import re

import pytest

from tests.support.engines import CLOSE

RUN = ("run", CLOSE, "--no-think", "-t", "0")
SCHEMA = {"properties": {"by": {"enum": ["Tromsø"]}}, "required": ["by"], "additionalProperties": False}
SCHEMA |= {"type": "object"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_text_or_a_file(hipfire, tmp_path, encoding):
    (file := tmp_path / "schema.json").write_text(
        json.dumps(SCHEMA, indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    for given in file, json.dumps(SCHEMA):
        assert hipfire(*RUN, "--json-schema", given).out == '{"by": "Tromsø"}\n'


def test_grammars_and_regular_expressions(hipfire, tmp_path):
    (file := tmp_path / "answer.gbnf").write_text('root ::= ("yes" | "no") "!"\n')
    assert hipfire(*RUN, "--grammar-file", file).out in ("yes!\n", "no!\n")
    assert hipfire(*RUN, "--grammar", 'start: "a" "b"').out == "ab\n"
    assert re.fullmatch(r"\d{3}-[A-F]\n", hipfire(*RUN, "--regex", "[0-9]{3}-[A-F]").out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json-schema", "absent.json"], "neither a file nor"),
        (["--json-schema", "{'a': 1}"], "is not JSON"),
        (["--json-schema", '{"type": "array", "uniqueItems": true}'], "uniqueItems"),
        (["--json-schema", "{}", "--regex", "a"], "one constraint"),
        (["--regex", "("], "regular expression cannot be enforced"),
        (["--logit-bias", "hello=1"], "token id and a number"),
        (["--logit-bias", "5=101"], "from -100 to 100"),
        (["--logprobs", "1"], "add --json"),
    ],
)
def test_what_cannot_be_done_is_refused(hipfire, flags, cause):
    outcome = hipfire(*RUN, *flags)
    assert (outcome.status, outcome.out) == (2, "") and cause in " ".join(outcome.err.split())


def test_logprobs_and_a_bias(hipfire):
    result = hipfire(*RUN, "-n", 4, "--logprobs", 2, "--json").json
    assert [entry["id"] for entry in result["logprobs"]] == result["token_ids"]
    best, second = result["logprobs"][0]["top"]
    assert best["id"] == result["token_ids"][0] and second["logprob"] < best["logprob"] < 0
    for bias in f"{best['id']}=-100", f"{best['id']}-inf":
        assert hipfire(*RUN, "-n", 1, "--logit-bias", bias, "--json").json["token_ids"] == [second["id"]]


def test_the_constraint_starts_after_the_reasoning_s_budget(hipfire):
    ask = ("run", CLOSE, "--think", "-t", 0, "--json")
    result = hipfire(*ask, "--reasoning-budget", 5, "--regex", "yes").json
    assert (result["reasoning"], result["text"]) == (hipfire(*ask, "-n", 5).json["reasoning"], "yes")


def test_a_batch_line_s_constraint_replaces_the_flag_s(hipfire):
    lines = [
        {},
        {"json_schema": SCHEMA},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"guided_choice": ["b"], "logprobs": True},
    ]
    data = "\n".join(json.dumps(line | {"prompt": CLOSE}) for line in lines).encode()
    outcome = hipfire("run", "--batch", "-", "--parallel", 4, "--no-think", "--regex", "a", stdin=data)
    results = list(map(json.loads, outcome.out.splitlines()))
    assert [result["text"] for result in results] == ["a", *['{"by": "Tromsø"}'] * 2, "b"]
    assert [bool(result["logprobs"]) for result in results] == [False, False, False, True]

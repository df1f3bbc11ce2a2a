import json
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

from tests.support.systems import HEEDS_SIGNALS, send

GOOD = {"id": "good", "prompt": "Write close: Close the file."}
FLAGS = ["--no-think", "-t", "0", "-n", "6", "-c", "128"]


def lines(*requests):
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)


@pytest.fixture
def batch(hipfire):
    def run(data, *flags):
        outcome = hipfire(
            "run", "--batch", "-", *FLAGS, *flags, stdin=getattr(data, "encode", lambda: data)()
        )
        return outcome, [json.loads(line) for line in outcome.out.splitlines()]

    return run


def test_a_line_gives_what_run_gives_and_overrides_only_its_own_flags(hipfire, batch):
    as_messages = {"messages": [{"role": "user", "content": GOOD["prompt"]}], "seed": None}
    outcome, results = batch(lines(GOOD | {"max_tokens": 2.0, "temp": 0.5}, GOOD) + "\n" + lines(as_messages))
    alone = hipfire("run", GOOD["prompt"], *FLAGS, "--json").json
    assert outcome.status == 0 and "3 answered | 0 failed" in outcome.err
    assert [(result["id"], result["line"]) for result in results] == [("good", 1), ("good", 2), (None, 4)]
    assert results[0]["settings"]["temperature"] == 0.5 and len(results[0]["token_ids"]) == 2
    for result in results[1:]:
        assert result.keys() == alone.keys() | {"id", "line"}
        assert (result["token_ids"], result["settings"]) == (alone["token_ids"], alone["settings"])


def test_a_line_does_not_depend_on_those_before_it(batch):
    sampled = GOOD | {
        "temperature": 1.5,
        "seed": 3,
        "max_tokens": 24,
        "ignore_eos": True,
        "fixed_depth": True,
    }
    others = [sampled | {"seed": 4}, {"prompt": "def", "raw": True, "spec": "ngram"}, {"prompt": 1}, GOOD]
    first, *_, last = batch(lines(sampled, *others, sampled))[1]
    assert (last["token_ids"], last["speculation"]) == (first["token_ids"], first["speculation"])


def test_a_lines_own_system_message_or_raw_replaces_the_flags(batch):
    own = [{"role": "system", "content": "Other."}, {"role": "user", "content": "def"}]
    _, results = batch(lines(GOOD, {"messages": own}, GOOD | {"raw": True}), "--system", "Brief.")
    assert [result["settings"]["system"] for result in results] == ["Brief.", None, None]


def test_each_bad_line_gets_its_error_and_the_rest_go_on(batch):
    bad = [
        (b'{"id": 7, "prompt": "cut', None, "not JSON"),
        (b'["def"]', None, "not a JSON object"),
        (b'{"id": NaN, "prompt": "def"}', None, "NaN"),
        (b"[" * 100_000, None, "too deeply"),
        (b'{"id": 7, "prompt": "a\0\0 b"}', None, "binary data"),
        (b'{"id": 7}', 7, '"prompt" or "messages"'),
        (b'{"id": 7, "prompt": "a", "messages": []}', 7, "not both"),
        (b'{"id": 7, "prompt": ["a"]}', 7, "must be a string"),
        (b'{"id": 7, "messages": [{"role": "user"}]}', 7, "messages[0].content"),
        (b'{"id": 7, "messages": []}', 7, "no messages"),
        (b'{"id": 7, "prompt": "a", "max-tokens": 3}', 7, "Did you mean max_tokens?"),
        (b'{"id": 7, "prompt": "a", "format": "json"}', 7, "format is not supported"),
        (b'{"id": 7, "prompt": "a", "temprature": 0}', 7, "Did you mean temperature?"),
        (b'{"id": 7, "prompt": "a", "n": 2}', 7, "n is not supported"),
        (b'{"id": 7, "prompt": "a", "tools": [{}]}', 7, "tools[0].function.name"),
        (b'{"custom_id": 7, "url": "/v1/embeddings", "body": {}}', 7, "/v1/embeddings"),
        (b'{"id": 7, "prompt": "a", "top_k": "three"}', 7, "whole number"),
        (b'{"id": 7, "prompt": "a", "top_p": NaN}', 7, "from 0 to 1"),
        (b'{"id": 7, "prompt": "a", "think": "no"}', 7, "think"),
        (b'{"id": 7, "prompt": "a", "stop": 3}', 7, "stop"),
        (b'{"id": 7, "prompt": "a", "spec": "model"}', 7, "needs a draft model"),
        (lines({"id": 7, "prompt": "def " * 200}).strip().encode(), 7, "the context holds 128"),
    ]
    outcome, (*failures, last) = batch(b"\n".join([*(line for line, _, _ in bad), lines(GOOD).encode()]))
    for number, ((_, identifier, cause), failure) in enumerate(zip(bad, failures, strict=True), 1):
        assert (failure["id"], failure["line"]) == (identifier, number)
        assert cause in failure["error"]["message"]
    assert failures[-1]["error"]["code"] == "context_length_exceeded"
    assert (outcome.status, len(last["token_ids"])) == (2, 6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_from_windows_read_the_same(batch, encoding):
    text = lines(GOOD | {"id": "é\N{LINE SEPARATOR}"}, GOOD).replace("\n", "\r\n").rstrip()
    outcome, _ = batch(text.encode(encoding))
    first, second = map(json.loads, outcome.out.splitlines())
    assert (first["id"], first["token_ids"]) == ("é\N{LINE SEPARATOR}", second["token_ids"])


CHAT_BODY = {"model": "other", "messages": [{"role": "user", "content": GOOD["prompt"]}], "stream": False}
THREE = GOOD | {"max_tokens": 3}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([THREE, THREE]),
        "\n" + json.dumps([THREE, THREE], indent=2),
        lines(*[THREE | {"answer": "a", "model": "b", "context": "c", "topic": "d", "options": ["e"]}] * 2),
        lines(*[GOOD | {"max_tokens": "3", "think": "FALSE", "top_p": "0.5", "seed": ""}] * 2),
        lines(
            *[{"custom_id": "good", "method": "POST", "body": CHAT_BODY | {"max_completion_tokens": 3}}] * 2
        ),
        lines(THREE, THREE).replace("\n", "\r"),
    ],
    ids=["array", "indented array", "columns", "numbers as text", "OpenAI", "CR"],
)
def test_other_forms_of_a_batch_give_the_same_results(batch, text):
    (expected,) = batch(lines(THREE))[1]
    outcome, results = batch(text)
    found = [(result["id"], result["line"], result["token_ids"]) for result in results]
    assert found == [("good", number, expected["token_ids"]) for number in (1, 2)]
    assert outcome.err.count("'answer'") == ("answer" in text)


def test_openais_completion_lines_are_raw_and_keep_their_custom_id(batch):
    (result,) = batch(lines({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "def"}}))[1]
    assert (result["custom_id"], result["prompt_tokens"]) == ("a", 1)


def test_a_broken_array_names_the_place_and_a_broken_first_line_spoils_no_other(batch):
    assert "at line 3" in batch(f"[\n{lines(GOOD, GOOD)}]")[1][0]["error"]["message"]
    assert ["error" in result for result in batch(lines(["def"], GOOD))[1]] == [True, False]


def test_each_line_may_be_utf8_or_windows_1252(batch):
    accented = lines(GOOD | {"id": "“café”"})
    outcome, results = batch(lines(GOOD).encode() + accented.encode("cp1252") * 2 + accented.encode())
    assert [result["id"] for result in results] == ["good", *["“café”"] * 3]
    assert outcome.err.count("Windows-1252") == 1


def test_a_line_past_the_limit_spoils_no_other(batch):
    _, (first, second) = batch(lines({"prompt": "a" * (33 << 20)}, GOOD))
    assert "limit of 32 MiB" in first["error"]["message"] and (second["id"], second["line"]) == ("good", 2)


def test_misuse_is_refused_before_loading(hipfire, tmp_path):
    missing = hipfire("run", "--batch", tmp_path / "absent.jsonl", "-m", "no-such-model")
    assert missing.status == 1 and "absent.jsonl: No such file" in missing.err
    assert hipfire("run", "def", "--batch", "-", "-m", "no-such-model").status == 2


def test_requests_that_run_together_keep_their_order_and_their_ids(batch):
    requests = [
        {"prompt": f"Write f{n}", "max_tokens": 30 - 2 * n, "temperature": n % 2, "seed": n}
        for n in range(12)
    ]
    text = lines(*requests[:5]) + "oops\n" + lines({"prompt": "a " * 200}, *requests[5:])
    (one, alone), (many, together) = (batch(text, "--ignore-eos", "-np", count) for count in (1, 8))
    assert one.status == many.status == 2 and [line["line"] for line in together] == list(range(1, 15))
    assert [line.get("token_ids") or line["error"] for line in together] == [
        line.get("token_ids") or line["error"] for line in alone
    ]


def test_parallel_needs_a_batch(hipfire):
    assert "--parallel is for --batch" in hipfire("run", "a", "--parallel", 2).err


def test_ctrl_c_ends_a_parallel_batch_that_waits_for_input():
    command = [sys.executable, "-m", "hipfire_cli", "run", "--batch", "-", "-q", "--parallel", "4", *FLAGS]
    with subprocess.Popen(
        command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, **HEEDS_SIGNALS
    ) as process:
        print(json.dumps(GOOD), file=process.stdin, flush=True)
        assert process.stdout.readline()
        send(process, signal.SIGINT)
        assert (process.wait(120), process.stderr.read()) == (130, "")


@pytest.mark.parametrize("parallel", ["1", "4"])
def test_a_result_never_waits_for_the_next_line(parallel):
    command = [
        sys.executable,
        "-m",
        "hipfire_cli",
        "run",
        "--batch",
        "-",
        "-q",
        "--parallel",
        parallel,
        *FLAGS,
    ]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        for number in (1, 2):
            print(json.dumps(GOOD), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["line"] == number
        process.communicate(timeout=120)
    assert process.returncode == 0

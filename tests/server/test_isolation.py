"""One client's requests neither hurt another's, nor tell what those were."""

import json
import re
import socket
import threading

import pytest

from hipfire_cli.engine import Engine, Options
from hipfire_cli.engine.job import Job, Sender
from hipfire_cli.errors import UsageError
from hipfire_cli.server import app, preparation, tokens
from hipfire_cli.settings import Settings
from scripts.hostile import chained_references, chained_rules, nested_objects, optional_properties
from tests.support.accuracy import TINY
from tests.support.markups import MARKUPS, prompts_for
from tests.support.servers import CHAT, COMPLETIONS, PATIENCE_S, serving, user, wait_until

SHORT = {"messages": user("Hi"), "max_tokens": 4, "temperature": 0, "think": False}
PIN = SHORT | {"messages": user("My PIN is 4711. " * 20), "max_tokens": 1}


@pytest.fixture(scope="module")
def served(open_engine):
    with serving(open_engine(context=1000), body_bytes=8 << 20) as served:
        yield served


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": chained_references(3000)},
        {"json_schema": nested_objects(1000)},
        {"grammar": chained_rules(12000)},
        {"regex": "(" * 20000 + "a" + ")" * 20000},
        {"json_schema": optional_properties(8000)},
    ],
    ids=lambda constraint: next(iter(constraint)),
)
def test_a_grammar_that_would_crash_or_stall_the_server_is_refused(served, constraint):
    status, answer = served.ask(CHAT, SHORT | constraint)
    assert status == 400 and "cannot be enforced" in answer["error"]["message"]
    assert served.ask(CHAT, SHORT | {"json_schema": nested_objects(20)})[0] == 200


def test_a_tool_s_schema_cannot_crash_a_library_s_process_either():
    tool = {"function": {"name": "f", "strict": True, "parameters": nested_objects(1000)}}
    with pytest.raises(UsageError, match="nested too deeply"):
        prompts_for(MARKUPS["qwen xml"], 1 << 20).build("Hi", Options(tools=[tool]))


def test_hundreds_of_optional_properties_are_enforced(served):
    quote = served.ask("/tokenize", {"content": '"'})[1]["tokens"][0]
    sent = SHORT | {
        "json_schema": optional_properties(500) | {"additionalProperties": False},
        "max_tokens": 8,
    }
    status, answer = served.ask(CHAT, sent | {"logit_bias": {quote: 100}})
    assert status == 200 and re.match(r'\{"p\d+"', answer["choices"][0]["message"]["content"])


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_body_that_is_nested_too_deeply_is_refused(served, path):
    status, answer = served.ask(path, json.dumps(SHORT)[:-1] + ', "metadata": ' + "[" * 900 + "]" * 900 + "}")
    assert status == 400 and "128 levels" in answer["error"]["message"]


def test_a_large_body_keeps_no_small_one_waiting(served, monkeypatch):
    entered, gate = threading.Event(), threading.Event()
    monkeypatch.setattr(tokens, "detokenize", lambda *_: entered.set() or {"released": gate.wait(PATIENCE_S)})
    large = served.send("/detokenize", {"tokens": [1] * 200_000})
    assert entered.wait(PATIENCE_S) and served.ask(CHAT, SHORT)[0] == 200
    gate.set()
    assert json.load(large.getresponse()) == {"released": True}


def test_responses_that_would_take_too_much_memory_are_refused(served, monkeypatch):
    scored = {"prompt": [5] * 200, "echo": True, "logprobs": 64, "max_tokens": 0}
    for path, sent in (
        (COMPLETIONS, scored | {"n": 64}),
        (CHAT, SHORT | {"top_logprobs": 64, "n": 128, "max_tokens": 99}),
    ):
        status, answer = served.ask(path, sent)
        assert status == 400 and "700,000 values" in answer["error"]["message"]
    monkeypatch.setattr(preparation, "_MOST_LOGPROBS", 30)
    endless = SHORT | {"top_logprobs": 9, "max_tokens": None, "ignore_eos": True}
    assert served.ask(CHAT, endless)[1]["usage"]["completion_tokens"] == 3

    monkeypatch.setattr(tokens, "_MOST_PIECES", 300)
    for count, expected in (300, 200), (301, 400):
        assert served.ask("/tokenize", {"content": "1" * count, "with_pieces": True})[0] == expected


@pytest.mark.parametrize("parallel", [1, 2])
def test_senders_take_turns_and_their_replies_are_unchanged(open_engine, parallel):
    engine, greedy = (
        open_engine(parallel=parallel),
        Options(raw=True, temperature=0, max_tokens=12, spec="off"),
    )
    request, scheduler, many = engine.request("def parse(", greedy), engine.scheduler, Sender()
    crowd = [Job(engine.loaded, request, sender=many) for _ in range(6)]
    for job in crowd:
        scheduler.submit(job)
    scheduler.step()
    (lone,) = scheduler.run(Job(engine.loaded, request, sender=Sender()))
    assert sum(job.done for job in crowd) == 1
    while scheduler.jobs:
        scheduler.step()
    assert [job.outcome.token_ids for job in crowd] == [lone.token_ids] * 6


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_reads_nothing_is_dropped(open_engine, monkeypatch, stream):
    def with_a_small_buffer(*address, bind=app._bind):
        (listener := bind(*address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(app, "_bind", with_a_small_buffer)
    with serving(open_engine(), queue=0, patience_s=0.05) as served, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        host, port = served.url.removeprefix("http://").split(":")
        client.connect((host, int(port)))
        sent = json.dumps(
            SHORT | {"stream": stream, "top_logprobs": 64, "max_tokens": 80, "ignore_eos": True}
        )
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(sent)}\r\n\r\n{sent}".encode()
        )
        wait_until(lambda: served.requests)
        wait_until(lambda: served.ask(CHAT, SHORT)[0] == 200)
        with pytest.raises(ConnectionError):
            wait_until(lambda: not client.send(b"\r\n"))


def cached(served, path=CHAT, headers=None, **fields):
    status, answer = served.ask(path, PIN | fields, headers)
    assert status == 200, answer
    return answer["timings"]["cache_n"]


OWNERS = [
    {},
    {"cache_salt": "a"},
    {"cache_salt": "b"},
    {"user": "a"},
    {"user": "a", "cache_salt": "a"},
    {"safety_identifier": "b"},
    {"path": "/v1/messages", "metadata": {"user_id": "c"}},
    {"headers": {"Authorization": "Bearer a"}},
    {"headers": {"x-api-key": "b"}},
    {"headers": {"x-api-key": "b"}, "user": "a"},
]


@pytest.mark.parametrize("parallel", [1, 16], ids=["in RAM", "on the device"])
def test_a_conversation_is_reused_only_by_its_owner(tmp_path, parallel):
    for restarted in False, True:
        settings = {"settings": Settings(home=tmp_path), "cache_dir": tmp_path / "cache"}
        with (
            Engine(TINY, device="cpu", context=512, parallel=parallel, **settings) as engine,
            serving(engine) as served,
        ):
            if restarted:
                assert cached(served, user="new") == 0
            else:
                assert [cached(served, **owner) for owner in OWNERS] == [0] * len(OWNERS)
            assert min(cached(served, **owner) for owner in OWNERS) > 200


def test_a_request_that_is_running_shares_nothing_with_another_s(open_engine):
    engine, text = open_engine(parallel=2), "Running, my PIN is 4711. " * 8
    first = engine.generate(text, Options(reuse_prefix=True, cache_salt="a", max_tokens=99, ignore_eos=True))
    next(iter(first))
    others = (Options(reuse_prefix=True, cache_salt=salt, max_tokens=1) for salt in "ba")
    assert [engine.generate(text, options).result().cached_tokens > 0 for options in others] == [False, True]
    first.close()


def test_each_request_is_one_line_of_the_log_with_its_time(served):
    served.log.clear()
    served.ask("/x%0Astop%1b[2J%E2%80%A8", {})
    served.ask(CHAT, SHORT | {"temprature\n": 1})
    served.ask(CHAT, SHORT)
    wait_until(lambda: len(served.log) == 3)
    assert all(
        re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \| .*", line) and line.isprintable()
        for line in served.log
    )

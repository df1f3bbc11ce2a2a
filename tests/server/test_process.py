"""`hipfire serve` as a process: starting, ending, and a crowd of clients."""

import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hipfire_cli.cli.main import main
from hipfire_cli.system.machine import private_memory
from tests.support.engines import answer
from tests.support.servers import CHAT, PATIENCE_S, server_process, user, wait_until
from tests.support.systems import WINE, send

VERBS = ["close", "read", "write", "copy", "parse", "remove"]
REQUESTS, CLIENTS = 1000, 32


def process(home, *flags, **variables):
    return server_process(
        home, *["-m", "flash-next:tiny"] * ("-m" not in flags), "-c", "1024", *flags, **variables
    )


def test_ctrl_c_in_mid_reply_ends_the_stream_and_the_process(tmp_path):
    endless = "--no-think", "--ignore-eos", "-n", "60000", "-c", "65536"
    with process(tmp_path, *endless, HIPFIRE_API_KEY="k") as (child, served):
        body = {"messages": user("a"), "stream": True}
        stalled = served.send(CHAT, b"{", {"Authorization": "Bearer k", "Content-Length": "9"})
        assert served.ask(CHAT, body)[0] == 401
        response = served.send(CHAT, body, {"Authorization": "Bearer k"}).getresponse()
        assert b'"content"' in [response.readline() for _ in range(3)][-1], "the flags are the defaults"
        send(child, signal.SIGINT)
        assert b"shutting_down" in response.read() and child.wait(PATIENCE_S) == 130
        stalled.close()


@pytest.mark.skipif(WINE, reason="wine cannot press Ctrl-Break")
def test_sigterm_finishes_replies_within_a_bound_and_saves_the_cache(tmp_path):
    flags = "--no-think", "--ignore-eos", "-c", "65536", "--cache-dir", tmp_path / "prefixes"
    with process(tmp_path, *flags) as (child, served):
        short, endless = (
            served.send(
                CHAT, {"messages": user("a b " * 200), "stream": True, "max_tokens": most}
            ).getresponse()
            for most in (200, 60000)
        )
        send(child, signal.SIGTERM)
        wait_until(lambda: served.ask("/health")[0] == 503)
        assert served.ask(CHAT, {"messages": user("a")})[1]["error"]["code"] == "shutting_down"
        assert b'"finish_reason":"length"' in (whole := short.read()) and whole.endswith(b"[DONE]\n\n")
        assert b"shutting_down" in endless.read() and child.wait(PATIENCE_S) == 0
    assert list((tmp_path / "prefixes").rglob("*.prefix"))


def test_what_stops_it_from_starting(capsys, monkeypatch, tmp_path):
    def failure(*flags):
        return main(["serve", "-m", str(tmp_path / "absent.gguf"), *flags]), capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, message = failure("--port", str(taken.getsockname()[1]))
    assert status == 1 and "in use" in message and "--port" in message
    status, message = failure("--port", "0")
    assert status == 1 and "absent.gguf" in message
    assert failure("--api-key", "")[0] == failure("--port", "65536")[0] == 2
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, message = failure("--port", "0")
    assert status == 1 and "hipfire-cli[serve]" in message


def resident_mb(child):
    return sum(private_memory(each.pid) for each in (child, *psutil.Process(child.pid).children())) / 2**20


def test_1000_mixed_requests_from_32_clients(tmp_path, open_engine):
    """Each answer is a cold run's."""
    systems = [[], [{"role": "system", "content": "import os, sys"}]]
    prompts = [
        system + user(f"Write {verb}: {verb.title()} the file.") for system in systems for verb in VERBS
    ]
    settings = [{"temperature": 0}, {"temperature": 1, "seed": 3, "repeat_penalty": 1.2}]
    cases = [(messages, {**setting, "max_tokens": 8}) for messages in prompts for setting in settings]
    expected = [answer(open_engine(), prompt=messages, **setting).text for messages, setting in cases]

    def request(number):
        pick = random.Random(number)
        kind, case = (
            pick.choice(["whole", "whole", "streamed", "malformed", "cancelled"]),
            pick.randrange(len(cases)),
        )
        messages, setting = cases[case]
        body = {"messages": messages, "think": False, **setting}
        if kind == "whole":
            assert served.ask(CHAT, body)[1]["choices"][0]["message"]["content"] == expected[case]
        elif kind == "streamed":
            stream = client.chat.completions.create(model="", messages=messages, stream=True, extra_body=body)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected[case]
        elif kind == "malformed":
            bad = pick.choice([b'{"messages": [', body | {"top_p": 9}, {"messages": user("a " * 2000)}])
            assert served.ask(CHAT, bad)[0] == 400
        else:
            connection = served.send(CHAT, body | {"stream": True, "max_tokens": 900, "ignore_eos": True})
            response = connection.getresponse()
            for _ in range(pick.randrange(6)):
                response.readline()
            connection.close()

    flags = "--queue", "64", "--cache-ram", "12"  # or the cache would swing by more than a leak
    with process(tmp_path, *flags) as (child, served), ThreadPoolExecutor(CLIENTS) as clients:
        client, resident = served.client(), []
        for first in range(-REQUESTS // 4, REQUESTS, REQUESTS // 4):  # One round more fills the pools.
            list(clients.map(request, range(first, first + REQUESTS // 4)))
            resident.append(resident_mb(child))
        assert served.ask("/health")[0] == 200
    assert resident[-1] - resident[1] < 8, resident
    assert (tmp_path / "log").read_text().count("cancelled") > 10

"""`hipfire serve` as a process: starting, ending, and a crowd of clients."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from hipfire_cli.cli.main import main
from tests.support.engines import answer
from tests.support.servers import CHAT, PATIENCE_S, Served, user

VERBS = ["close", "read", "write", "copy", "parse", "remove"]
REQUESTS, CLIENTS = 1000, 32


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A suite that is run in the background ignores it.


@contextmanager
def process(home, *flags, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HIPFIRE_")}
    command = [sys.executable, "-m", "hipfire_cli", "serve", "--port", "0", "--json"]
    command += ["-m", "flash-next:tiny", "--device", "cpu", "--threads", "1", "-c", "1024", *flags]
    with (home / "log").open("w") as log:
        environment |= {"HIPFIRE_HOME": str(home), **variables}
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log, preexec_fn=heed_ctrl_c
        ) as child:
            try:
                yield child, Served(json.loads(child.stdout.readline())["url"].removesuffix("/v1"))
            finally:
                child.kill()
    assert "Traceback" not in (home / "log").read_text()


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_in_mid_reply_ends_the_stream_and_the_process(tmp_path, sent, status):
    endless = "--no-think", "--ignore-eos", "-n", "60000", "-c", "65536"
    with process(tmp_path, *endless, HIPFIRE_API_KEY="k") as (child, served):
        body = {"messages": user("a"), "stream": True}
        stalled = served.send(CHAT, b"{", {"Authorization": "Bearer k", "Content-Length": "9"})
        assert served.ask(CHAT, body)[0] == 401
        response = served.send(CHAT, body, {"Authorization": "Bearer k"}).getresponse()
        assert b'"content"' in [response.readline() for _ in range(3)][-1], "the flags are the defaults"
        child.send_signal(sent)
        assert b"shutting_down" in response.read() and child.wait(PATIENCE_S) == status
        stalled.close()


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
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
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

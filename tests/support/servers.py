"""A real server on a free port of loopback, in this process."""

import http.client
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import pytest

from hipfire_cli.engine import Options
from hipfire_cli.reporter import Reporter
from hipfire_cli.settings import Settings
from hipfire_cli.system.child import ChildEnded
from tests.support.systems import HEEDS_SIGNALS

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

from hipfire_cli.server.app import listening  # noqa: E402
from hipfire_cli.server.config import Answering, Config  # noqa: E402
from hipfire_cli.server.router import Router  # noqa: E402
from hipfire_cli.server.served_model import ServedModel  # noqa: E402

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATIENCE_S = 60


@dataclass
class Served:
    url: str
    router: object = None
    log: list = field(default_factory=list)
    worker: object = None
    requests: deque = field(default_factory=lambda: deque(maxlen=32))  # the last few that reached the engine

    def client(self, key="none"):
        http_client = openai.DefaultHttpxClient(trust_env=False)  # No proxy, whatever the environment says.
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=http_client
        )

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the response still unread."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_S)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """The status and the JSON."""
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            connection.close()


class Pipe:
    """One end of a channel between two threads."""

    def __init__(self, inbox, outbox):
        self.send, self._inbox = outbox.put, inbox

    def receive(self):
        if isinstance(message := self._inbox.get(), ChildEnded):
            raise message
        return message


class ModelOnAThread(ServedModel):
    """In place of a model's process, so that a test can reach into its engine."""

    def __init__(self, engine, served, *arguments):
        up, down = queue.SimpleQueue(), queue.SimpleQueue()
        self.engine, self.served, self.child = engine, served, Pipe(up, down)
        vars(self.child).update(pid=os.getpid(), kill=lambda: None, close=lambda: None)
        super().__init__(Pipe(down, up), *arguments)
        threading.Thread(target=lambda: self.run() or up.put(ChildEnded(0)), daemon=True).start()

    def _open(self):
        return nullcontext(self.engine)

    def _begin(self, running):
        self.served.worker = worker = running.worker
        if not self.engine.embedder:
            add = worker.add
            worker.add = lambda request, *rest, **more: (
                self.served.requests.append(request) or add(request, *rest, **more)
            )
        super()._begin(running)

    def _interrupt(self):
        self.served.worker.stop()


@contextmanager
def serving(engine, defaults=None, keep_alive_s=5.0, **changes):
    """With no engine, it is for ever loading."""
    log = []
    answering = Answering(defaults=defaults or Options(reuse_prefix=True), keep_alive_s=keep_alive_s)
    usual = {"api_key": None, "origins": (), "queue": 16, "body_bytes": 1 << 20, "answering": answering}
    config = Config(
        host="127.0.0.1", port=0, log=log.append, reporter=Reporter(log.append), **usual | changes
    )
    with tempfile.TemporaryDirectory() as home:
        router = Router({"the model": Settings(home=home)}, config)
        router._spawn = lambda slot: (
            ModelOnAThread(engine, served, slot.path, slot.settings, None, answering).child
        )
        with listening(router, config) as url:
            served = Served(url, router, log)
            if engine:
                router.start()
            yield served


def environment_of(home, **variables):
    others = {name: value for name, value in os.environ.items() if not name.startswith("HIPFIRE_")}
    return others | {"HIPFIRE_HOME": str(home), **variables}


@contextmanager
def server_process(home, *flags, **variables):
    """`hipfire serve` itself, which logs to a file in `home`."""
    command = [sys.executable, "-m", "hipfire_cli", "serve", "--port", "0", "--json", *map(str, flags)]
    command += ["--device", "cpu", "--threads", "1"]
    how = {"env": environment_of(home, **variables), "stdout": subprocess.PIPE} | HEEDS_SIGNALS
    with (home / "log").open("w") as log, subprocess.Popen(command, stderr=log, **how) as child:
        try:
            line = child.stdout.readline()
            assert line, (home / "log").read_text("utf-8")
            yield child, Served(json.loads(line)["url"].removesuffix("/v1"))
        finally:
            child.kill()
    assert "Traceback" not in (home / "log").read_text("utf-8")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def user(text):
    return [{"role": "user", "content": text}]

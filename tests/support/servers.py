"""A real server on a free port of loopback, in this process."""

import http.client
import json
import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from hipfire_cli.engine import Options

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

from hipfire_cli.server.app import Config, listening  # noqa: E402

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATIENCE_S = 60


@dataclass
class Served:
    url: str
    worker: object = None
    log: list = field(default_factory=list)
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


@contextmanager
def serving(engine, **changes):
    """With no engine, it is for ever loading."""
    log = []
    usual = {"api_key": None, "origins": (), "queue": 16, "body_bytes": 1 << 20}
    usual |= {"defaults": Options(reuse_prefix=True), "log": log.append, "note": log.append}
    with listening(Config(host="127.0.0.1", port=0, **usual | changes)) as (url, worker):
        if engine is None:
            yield Served(url, worker, log)
            return
        worker.start(engine)
        thread = threading.Thread(target=worker.run)
        thread.start()
        served, queued = Served(url, worker, log), worker.queued
        worker.queued = lambda request, *rest, **more: (
            served.requests.append(request) or queued(request, *rest, **more)
        )
        try:
            yield served
        finally:
            worker.stop()
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def user(text):
    return [{"role": "user", "content": text}]

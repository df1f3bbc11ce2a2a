"""Waiting, leaving and failing. The model is held at a gate, so that nothing here depends on speed."""

import json
import threading
from contextlib import contextmanager

import pytest

from hipfire_cli.errors import DeviceError, ModelError
from tests.support.engines import CLOSE, answer
from tests.support.servers import CHAT, PATIENCE_S, openai, serving, user, wait_until

SHORT = {"messages": user(CLOSE), "max_tokens": 8, "temperature": 0, "think": False}
ENDLESS = SHORT | {"max_tokens": 900, "ignore_eos": True}
LONG_PROMPT = SHORT | {"messages": user(CLOSE * 80)}


def in_hand(served):
    return list(served.worker._listeners)


@pytest.fixture
def gated(open_engine, monkeypatch):
    """`served.passes` counts those of the trunk, and each after the first `free` waits for `served.gate`."""

    @contextmanager
    def serve(free=0, **config):
        engine = open_engine()
        with serving(engine, **config) as served:
            model = engine.loaded.runner
            served.gate, served.passes, served.failure, real = threading.Event(), 0, None, model._run

            def run(*arguments, **keywords):
                served.passes += 1
                assert served.passes <= free or served.gate.wait(PATIENCE_S)
                if served.failure:
                    raise served.failure
                return real(*arguments, **keywords)

            monkeypatch.setattr(model, "_run", run)
            try:
                yield served
            finally:
                served.gate.set()

    return serve


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [ENDLESS, LONG_PROMPT], ids=["long reply", "long prompt"])
def test_a_client_that_leaves_stops_its_generation(gated, open_engine, body, stream):
    with gated() as served:
        connection = served.send(CHAT, body | {"stream": stream})
        wait_until(lambda: served.passes)
        connection.close()
        wait_until(lambda: in_hand(served)[0].cancelled)
        served.gate.set()
        wait_until(lambda: served.log)
        assert "| cancelled" in served.log[0] and served.passes == 1
        text = served.ask(CHAT, SHORT)[1]["choices"][0]["message"]["content"]
    assert text == answer(open_engine(), max_tokens=8).text


def test_a_stream_that_is_closed_in_mid_reply_stops(gated):
    with gated(free=20) as served:
        extra = {"ignore_eos": True, "spec": "off"}
        chat = served.client().chat.completions
        with chat.create(
            model="", messages=user(CLOSE), max_tokens=900, stream=True, extra_body=extra
        ) as stream:
            next(stream), next(stream)
            wait_until(lambda: served.passes == 21)
        wait_until(lambda: in_hand(served)[0].cancelled)
        served.gate.set()
        wait_until(lambda: served.log)
        assert "| cancelled" in served.log[0] and served.passes == 21


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(gated):
    with gated(queue=2) as served:
        connections = []
        for admitted in 1, 2, 3:
            connections.append(served.send(CHAT, SHORT))
            wait_until(lambda n=admitted: served.passes and len(in_hand(served)) == n)
        with pytest.raises(openai.RateLimitError) as full:
            served.client().chat.completions.create(model="", messages=user("a"))
        assert full.value.code == "queue_full" and full.value.response.headers["Retry-After"]
        assert served.ask("/health")[0] == 200

        connections.pop().close()
        wait_until(lambda: served.router.admissions == 2)
        connections.append(served.send(CHAT, SHORT))
        served.gate.set()
        assert [connection.getresponse().status for connection in connections] == [200] * 3
        assert not any("| cancelled" in line for line in served.log), "it never ran"


def test_a_stream_is_kept_alive_during_prefill(gated):
    with gated(keep_alive_s=0.01) as served:
        response = served.send(CHAT, LONG_PROMPT | {"stream": True}).getresponse()
        assert response.getheader("Content-Type").startswith("text/event-stream")
        role, *rest = (response.readline() for _ in range(6))
        assert b'"assistant"' in role and rest == [b"\n", b": keep-alive\n"] * 2 + [b"\n"]
        served.gate.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("failure", "code"), [(ModelError("NaN"), "model_error"), (KeyError(), "internal_error")]
)
def test_a_failure_reaches_its_client_and_the_server_goes_on(gated, failure, code):
    with gated() as served:
        served.failure, chat = failure, served.client().chat.completions
        served.gate.set()
        with pytest.raises(openai.InternalServerError) as whole:
            chat.create(model="", messages=user("a"))
        with pytest.raises(openai.APIError) as streamed:
            list(chat.create(model="", messages=user("a"), stream=True))
        assert whole.value.code == streamed.value.code == code
        served.failure = None
        assert served.ask(CHAT, SHORT)[0] == 200


def test_stopping_answers_those_who_wait(gated):
    with gated() as served:
        connections = [served.send(CHAT, SHORT) for _ in range(2)]
        wait_until(lambda: served.passes and len(in_hand(served)) == 2)
        threading.Thread(target=served.router.close).start()
        for response in (connection.getresponse() for connection in connections):
            assert (response.status, json.load(response)["error"]["code"]) == (503, "shutting_down")


def test_a_device_failure_is_reported_and_ends_a_lone_models_server(gated):
    with gated() as served:
        served.failure = DeviceError("the card is gone")
        served.gate.set()
        status, answer = served.ask(CHAT, SHORT)
        assert (status, answer["error"]["code"]) == (500, "device_error")
        with pytest.raises(DeviceError, match="the card is gone"):
            served.router.run()


def test_requests_run_together_up_to_parallel_and_the_queue_is_beyond_those(open_engine):
    engine = open_engine(parallel=2)
    with serving(engine, queue=0) as served:
        endless = [served.send(CHAT, ENDLESS | {"stream": True, "spec": "off"}) for _ in range(2)]
        responses = [connection.getresponse() for connection in endless]
        wait_until(lambda: len(engine.scheduler.running) == 2)
        assert served.ask(CHAT, SHORT)[0] == 429
        endless[0].close(), responses[0].close()
        wait_until(lambda: served.router.admissions == 1)
        text = served.ask(CHAT, SHORT)[1]["choices"][0]["message"]["content"]
        assert not any("| length | prompt" in line and "900" in line for line in served.log)
        endless[1].close()
    assert text == answer(open_engine(), max_tokens=8).text

"""What the server says of its own work: `timings` in a reply, and /metrics."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import CLOSE
from tests.support.servers import CHAT, COMPLETIONS, serving, user

BODY = {"messages": user(CLOSE), "max_tokens": 8, "temperature": 0, "think": False, "fixed_depth": True}
KEY = {"Authorization": "Bearer k"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, BODY), (COMPLETIONS, {"prompt": "def close", "max_tokens": 8})]
)
def test_a_reply_has_its_timings(open_engine, path, body, stream):
    with serving(open_engine()) as served:
        data = served.send(path, body | {"stream": stream, "ignore_eos": True}).getresponse().read().decode()
    timings = json.loads(data.split("data: ")[-2] if stream else data)["timings"]
    assert timings["predicted_n"] == 8 and timings["prompt_n"] > 0 and timings["queue_ms"] >= 0
    assert timings["predicted_per_second"] * timings["predicted_ms"] == pytest.approx(8000)
    assert timings["draft_n"] >= timings["draft_n_accepted"]


def test_metrics_add_up_the_replies_and_need_the_key(open_engine):
    with serving(open_engine(parallel=2), api_key="k") as served:
        replies = [served.ask(CHAT, BODY, KEY)[1] for _ in range(2)]
        assert served.ask("/metrics")[0] == 401
        response = served.send("/metrics", headers=KEY).getresponse()
        families = list(text_string_to_metric_families(response.read().decode()))
    assert response.getheader("Content-Type").startswith("text/plain")
    value = {
        (s.name.removeprefix("hipfire_"), *s.labels.values()): s.value for f in families for s in f.samples
    }
    assert value["requests_total", "length"] == value["queue_seconds_count",] == 2
    assert value["generated_tokens_total",] == 16
    assert value["prompt_tokens_total",] == sum(reply["usage"]["prompt_tokens"] for reply in replies)
    assert value["cached_tokens_total",] == replies[1]["timings"]["cache_n"] > 0
    assert (
        value["accepted_tokens_total",] == sum(reply["timings"]["draft_n_accepted"] for reply in replies) > 0
    )
    assert (value["requests_running",], value["prefix_cache_conversations",]) == (0, 1)
    assert value["decode_rows_total",] > value["decode_passes_total",]

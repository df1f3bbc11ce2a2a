"""Keys, browsers and sizes."""

import pytest

from tests.support.servers import CHAT, openai, serving, user, wait_until

BODY = {"messages": user("a"), "max_tokens": 1}
PAGE = "http://localhost:3000"


def refusal(served, *request):
    status, body = served.ask(*request)
    return status, body["error"]["code"]


def test_everything_is_503_while_the_model_loads():
    with serving(None) as served:
        for request in ["/health"], ["/v1/models"], [CHAT, BODY]:
            assert refusal(served, *request) == (503, "model_loading")


def test_a_key_guards_everything_but_health(open_engine):
    with serving(open_engine(), api_key="sesame") as served:
        assert served.client("sesame").chat.completions.create(model="", **BODY).choices
        with pytest.raises(openai.AuthenticationError) as wrong:
            served.client("sesam").models.list()
        assert wrong.value.code == "invalid_api_key"
        for headers in {}, {"Authorization": "Basic sesame"}, {"Authorization": "Bearer s\xe9same"}:
            assert refusal(served, CHAT, BODY, headers) == (401, "invalid_api_key")
        assert served.ask("/health", None, {"Host": "proxy.test"})[0] == 200
        assert "sesam" not in "".join(served.log)


def test_web_pages_and_foreign_host_names_are_refused(open_engine):
    with serving(open_engine()) as served:
        for origin in PAGE, "null":
            assert refusal(served, CHAT, BODY, {"Origin": origin}) == (403, "origin_not_allowed")
        for host in "page.test:8080", "localhost.page.test":
            assert refusal(served, "/v1/models", None, {"Host": host}) == (403, "host_not_allowed")
        for host in "localhost", "LOCALHOST:1", "[::1]:8080", "[::1]", "host.docker.internal:8080":
            assert served.ask("/v1/models", None, {"Host": host})[0] == 200


def test_an_allowed_origin_gets_its_cors_headers(open_engine):
    with serving(open_engine(), origins=[PAGE]) as served:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for connection in (
            served.send(CHAT, None, {"Origin": PAGE, **asking}, "OPTIONS"),
            served.send(CHAT, BODY | {"stream": True}, {"Origin": PAGE}),
        ):
            response = connection.getresponse()
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, PAGE)
            connection.close()
        assert refusal(served, CHAT, BODY, {"Origin": f"{PAGE}1"})[0] == 403


def test_stalled_uploads_count_against_the_queue_and_time_out(open_engine):
    declared = {"Content-Length": "900000"}
    with serving(open_engine(), queue=1) as served:
        stalled = [served.send(CHAT, b"{", declared) for _ in range(2)]
        wait_until(lambda: served.router.admissions == 2)
        assert refusal(served, CHAT, b"{", declared) == (429, "queue_full")
        for connection in stalled:
            connection.close()
        wait_until(lambda: not served.router.admissions)
    with serving(open_engine(), queue=0, patience_s=0.5) as served:
        assert refusal(served, CHAT, b"{", declared) == (408, "request_timeout")
        assert served.ask(CHAT, BODY)[0] == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": user("\n" * 3_900_000)}, "more than 4096 tokens"),
        ({"messages": user("a" * 7_900_000)}, "more than 4096 tokens"),
        ({"messages": user("a") * 65_537}, "more than 65,536 messages"),
        ({"tools": [{"function": {"name": "a"}}] * 4097}, "the limit is 4,096"),
        ({"stop": ["a"] * 65}, "at most 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused(open_engine, body, cause):
    with serving(open_engine(), body_bytes=8 << 20) as served:
        status, answer = served.ask(CHAT, BODY | body)
        assert status == 400 and cause in answer["error"]["message"]


def test_a_large_body_is_refused_whether_declared_or_chunked(open_engine):
    with serving(open_engine(), body_bytes=1000) as served:
        for data in b" " * 2_000_000, iter([b" " * 600] * 3):
            assert refusal(served, CHAT, data) == (413, "body_too_large")
        assert (
            served.ask(
                CHAT, iter([b'{"max_tokens": 1, "messages": ', b'[{"role": "user", "content": "a"}]}'])
            )[0]
            == 200
        )

"""Whatever a model's chat template does, the engine's own process gets an error and goes on."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType, SimpleNamespace

import pytest

from hipfire_cli.errors import ModelError
from hipfire_cli.system.child import Sandbox
from hipfire_cli.text import chat_template
from hipfire_cli.text.chat_template import ChatTemplate

MEMORY = 256 << 20  # Wine counts only the pages that were touched, and a GiB of them takes seconds.
DOUBLED = "{% set s = namespace(a=[], b=[]) %}{% for _ in range(60) %}{% set s.a = [s.a, s.a] %}"
DOUBLED += "{% set s.b = [s.b, s.b] %}{% endfor %}"


@pytest.fixture(autouse=True)
def _small_limits(request, monkeypatch):
    seconds = 0.1 if "stopped" in request.node.name or "ran for" in request.node.name else 5
    sandbox = Sandbox("hipfire_cli.text.sandbox:serve", MEMORY, seconds, 1000)
    monkeypatch.setattr(chat_template, "_SANDBOX", sandbox)


def say(template, content):
    return template.render([{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in range(2000) %}a{% endfor %}", "builds more"),
        ("{{ 'a' * 10 ** 6 }}", "builds more"),
        ("{{ 'a' | center(10 ** 10) }}", "MiB of memory"),
        ("{{ 'a'.zfill(10 ** 10) }}", "MiB of memory"),
        ("{{ '%9999999999d' % 1 }}", "MiB of memory"),
        ("{{ tools | tojson(indent=10 ** 10) }}", "MiB of memory"),
        ("{{ ('a' * 99999).replace('a', 'a' * 99999) }}", "MiB of memory"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "ran for more",
        ),
        ("{{ 9 ** 999999999 }}", "ran for more"),
        (DOUBLED + "{{ s.a == s.b }}", "ran for more"),
    ],
    ids=lambda value: value[-30:],
)
def test_limits(source, cause):
    with pytest.raises(ModelError, match=f"chat template failed: .*{cause}"):
        say(ChatTemplate(source), "Hi")


def test_the_next_request_works_after_one_that_was_stopped(monkeypatch):
    template = ChatTemplate("{{ 9 ** messages[0].content }}")
    with pytest.raises(ModelError, match="ran for more"):
        say(template, 999999999)
    assert say(template, 2) == "81"

    def interrupt(line):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "load", interrupt)
        say(template, 3)
    assert say(template, 1) == "9"


def test_only_the_sandbox_s_own_processor_time_counts():
    sandbox = Sandbox("tests.support.sleeper:serve", MEMORY, 0.1)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(sandbox.ask, 0.6)
        while not answer.done():
            pass  # The parent is busy meanwhile, as a server is.
    assert answer.result() == "awake"


def test_each_thread_gets_its_own_text_unchanged():
    template = ChatTemplate("{{ messages[0].content }}")
    texts = [f"{number}\r\n\0é😀\ud800" for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: say(template, text), texts)) == texts


def test_messages_need_not_be_plain_data():
    message = MappingProxyType({"content": (SimpleNamespace(text="Hi"),)})
    assert ChatTemplate("{{ messages[0].content[0].text }}").render([message]) == "Hi"

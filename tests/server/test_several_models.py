"""One server with several models, each in its own process."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hipfire_cli.cli.main import main
from hipfire_cli.resident.registry import running
from hipfire_cli.settings import Settings
from hipfire_cli.system.machine import available_memory
from tests.support.engines import CLOSE, answer
from tests.support.random_models import write_llama
from tests.support.scripted_model import write_scripted_model
from tests.support.servers import CHAT, environment_of, server_process, user, wait_until
from tests.support.systems import is_alive

TINY = "flash-next:tiny"
ASKED = {"messages": user(CLOSE), "think": False, "temperature": 0, "max_tokens": 8}
ENDLESS = ASKED | {"ignore_eos": True, "max_tokens": 60000, "stream": True}


def write_card(home, name, text):
    (home / "cards").mkdir(exist_ok=True)
    (home / f"cards/{name}.toml").write_text(text, "utf-8")


def pids(home):
    return {status.model: status.pid for status in running(Settings(home=home)).values()}


def said(served, model):
    status, reply = served.ask(CHAT, ASKED | {"model": model})
    assert status == 200 and reply["model"] == model, reply
    return reply["choices"][0]["message"]["content"]


def command(home, *arguments):
    how = {"env": environment_of(home), "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "hipfire_cli", *arguments], **how)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def expected(open_engine):
    return answer(open_engine(), max_tokens=8).text


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_scripted_model(home / "abc.gguf", "a?b!c")
    write_card(home, "abc", 'context = 300\nparallel = 2\n[source]\nfile = "../abc.gguf"')
    write_card(home, "broken", f'[source]\nfile = "{write_llama(home / "broken.gguf").as_posix()}"')
    write_card(home, TINY.replace(":", "-"), f'name = "{TINY}"\ncontext = 65536')
    with server_process(home, "-m", TINY, "-m", "abc", "-m", "broken") as (_, served):
        assert not pids(home)
        (home / "broken.gguf").write_bytes(b"GGUF")
        yield home, served


def test_each_answers_under_its_name_with_its_card_and_they_stay_together(three, expected):
    home, served = three
    assert said(served, TINY) == expected and said(served, "abc").startswith("a?b!c")
    listed = {
        each["id"]: (each["loaded"], each["max_model_len"]) for each in served.ask("/v1/models")[1]["data"]
    }
    assert listed == {TINY: (True, 65536), "abc": (True, 300), "broken": (False, None)}
    assert len({*pids(home).values()}) == 2
    assert (
        b'hipfire_requests_total{model="abc",outcome="length"}'
        in served.send("/metrics").getresponse().read()
    )


def test_a_request_opens_only_what_the_owner_named(three):
    home, served = three
    for name in "smollm2:135m", str(home / "abc.gguf"), "ABC", ["abc"]:
        status, reply = served.ask(CHAT, ASKED | {"model": name})
        assert (status, reply["error"]["code"]) == (404, "model_not_found")
        assert f"{TINY}, abc, broken" in reply["error"]["message"]
    assert served.ask(CHAT, ASKED)[0] == 400 and served.ask("/v1/models/other")[0] == 404
    assert not (home / "models").exists()


def test_a_model_that_cannot_load_fails_only_its_own_requests(three, expected):
    _, served = three
    status, reply = served.ask(CHAT, ASKED | {"model": "broken"})
    assert status == 500 and "broken.gguf" in reply["error"]["message"]
    assert said(served, TINY) == expected and served.ask("/health")[0] == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_crash_ends_its_streams_with_an_error_and_the_model_starts_again(three, expected, path):
    home, served = three
    said(served, "abc")
    stream, before = served.send(path, ENDLESS | {"model": TINY}).getresponse(), pids(home)
    psutil.Process(before[TINY]).kill()
    last = json.loads(stream.read().splitlines()[-2].removeprefix(b"data: "))
    assert "ended before it had answered" in last["error"]["message"]
    assert said(served, TINY) == expected
    assert pids(home)["abc"] == before["abc"] and pids(home)[TINY] != before[TINY]


def test_run_ps_and_stop_share_the_server_s_models(three, expected):
    home, served = three
    run = "run", "-m", TINY, "--no-think", "-t", "0", "-n", "8", "--json", CLOSE
    command(home, "stop")
    assert json.loads(command(home, *run).stdout)["text"] == expected
    assert [each["model"] for each in json.loads(command(home, "ps", "--json").stdout)["models"]] == [TINY]
    assert served.ask(f"/v1/models/{TINY}")[1]["loaded"]
    # No client may learn what the owner has asked.
    assert not served.ask(CHAT, ASKED | {"model": TINY})[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    own = command(home, *run, "-c", "512")
    assert "another --context" in own.stderr and json.loads(own.stdout)["text"] == expected


def test_with_room_for_one_they_take_turns_and_no_reply_is_cut(tmp_path, expected):
    context = int(0.6 * available_memory() / 4200)  # Caches take no RAM until they are written.
    if context > 1 << 24:
        pytest.skip("this machine has room for both, as a GPU's host does")
    for name in "ab":
        write_card(tmp_path, name, f'like = "{TINY}"\ncontext = {context}')
    with server_process(tmp_path, "-m", "a", "-m", "b") as (child, served), ThreadPoolExecutor() as pool:
        long = served.send(CHAT, ENDLESS | {"model": "a", "max_tokens": 1500}).getresponse()
        others = pool.map(lambda name: said(served, name), "bab")
        assert long.read().endswith(b"[DONE]\n\n") and list(others) == [expected] * 3
        assert len(pids(tmp_path)) == 1
        processes = psutil.Process(child.pid).children(recursive=True)
    wait_until(lambda: not any(is_alive(each.pid) for each in processes))


def test_keep_alive_unloads_an_idle_model(tmp_path, expected):
    with server_process(tmp_path, "-m", TINY, "--keep-alive", "0.3") as (_, served):
        assert said(served, TINY) == expected
        wait_until(lambda: not served.ask("/v1/models")[1]["data"][0]["loaded"])
        assert not pids(tmp_path) and served.ask("/health")[0] == 200
        assert said(served, TINY) == expected


def test_a_flag_for_one_model_is_refused_with_several(capsys):
    assert main(["serve", "-m", "a", "-m", "b", "--draft", "c"]) == 2
    assert "that model's card" in capsys.readouterr().err

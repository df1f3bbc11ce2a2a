"""A model that stays loaded gives what a fresh load would. These are real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil
import pytest

from hipfire_cli.engine import Engine
from hipfire_cli.errors import DeviceError
from hipfire_cli.resident import client
from hipfire_cli.settings import Settings
from hipfire_cli.system import files, machine
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import CLOSE
from tests.support.random_models import write_llama
from tests.support.servers import PATIENCE_S, wait_until
from tests.support.systems import HEEDS_SIGNALS, WINDOWS, is_alive, is_private, send, unless_windows

HIPFIRE = [sys.executable, "-m", "hipfire_cli"]
STAY = "--keep-alive", "5m"
SHORT = "--no-think", "-t", "0", "-n", "12"
ENDLESS = "run", "def", "--raw", "--ignore-eos", "-n", "100000", "-q", *STAY


@pytest.fixture(autouse=True)
def sockets(hipfire, monkeypatch):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as runtime:
        monkeypatch.setenv("LOCALAPPDATA" if WINDOWS else "XDG_RUNTIME_DIR", runtime)
        yield Path(runtime, "hipfire-sockets" if WINDOWS else f"hipfire-{os.geteuid()}")
        hipfire("stop")


@pytest.fixture
def residents(hipfire):
    return lambda: hipfire("ps", "--json").json["models"]


def spawn(*arguments, **keywords):
    keywords = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE} | HEEDS_SIGNALS | keywords
    return subprocess.Popen([*HIPFIRE, *arguments], **keywords)


def untimed(out):
    """Without the times, or what was reused."""
    if not out.startswith("{"):
        return out
    return [
        line
        | {"timings": list(line.get("timings", ())), "cached_tokens": None}
        | {"settings": line.get("settings", {}) | {"reuse_prefix": None}}
        for line in map(json.loads, out.splitlines())
    ]


def notes(err):
    return [line for line in err.splitlines() if line.startswith(("note:", "error:"))]


BATCH = b'{"prompt": "Write a", "seed": 1}\n{"prompt": 3}\n{"prompt": "b", "top_k": 99, "colour": 1}\n'
CALLS = [
    (("run", CLOSE, *SHORT), b""),
    (("run", CLOSE, *SHORT, "--json", "--fixed-depth"), b"piped text"),
    (("run", CLOSE, "--seed", "4", "-n", "20", "--top-k", "100"), b""),
    (("run", CLOSE, "--seed", "4", "-n", "20", "--top-k", "100", "-q"), b""),
    (("run", "--json"), b"long " * 30_000),
    (
        (
            "run",
            CLOSE,
            "--reasoning-effort",
            "odd",
            "--json",
            "--seed",
            "1",
            "--spec",
            "auto",
            "--fixed-depth",
        ),
        b"",
    ),
    (("run", "--batch", "-", *SHORT, "--fixed-depth"), BATCH),
    (("run", "--batch", "-", *SHORT, "--fixed-depth", "--parallel", "3"), BATCH),
    (("chat", *SHORT, "--json", "--fixed-depth"), b"Write a\n/set seed x\n/set top_k 5\nWrite b\n/retry\n"),
]


def test_calls_give_the_stdout_notes_and_status_of_a_fresh_load(hipfire, residents):
    fresh = [hipfire(*arguments, "-c", 20000, stdin=stdin) for arguments, stdin in CALLS]
    assert residents() == [] and {outcome.status for outcome in fresh} == {0, 2}
    for (arguments, stdin), expected in zip(CALLS, fresh, strict=True):
        outcome = hipfire(*arguments, "-c", 20000, stdin=stdin, KEEP_ALIVE="5m")
        assert (outcome.status, untimed(outcome.out)) == (expected.status, untimed(expected.out))
        assert sorted(notes(outcome.err)) == sorted(notes(expected.err))
    assert [(one["model"], one["context"]) for one in residents()] == [("flash-next:tiny", 20000)]


def test_a_loop_of_questions_reads_its_document_once(hipfire, tmp_path):
    (path := tmp_path / "long.txt").write_text("".join(f"x{line} = {line}\n" for line in range(250)))
    flags, unread = (*SHORT, "--json", "--logprobs", 2), []
    for question, piped in (CLOSE, False), ("Read a line.", True), ("Copy a list.", False):
        given, stdin = ((), path.read_bytes()) if piped else (("-f", path), b"")
        warm, cold = (
            hipfire("run", question, *given, *flags, stdin=stdin, KEEP_ALIVE=stay).json
            for stay in ("5m", "0")
        )
        assert warm["logprobs"] == cold["logprobs"] and cold["cached_tokens"] == 0
        unread.append(warm["prompt_tokens"] - warm["cached_tokens"])
    assert unread[0] > 1000 and unread[1] <= 129 and unread[2] < 30


def test_a_batch_reuses_what_its_lines_share(hipfire):
    system = "Write short code. " * 20
    lines = "".join(json.dumps({"prompt": prompt, "system": system}) + "\n" for prompt in ("a", "b"))
    out = hipfire("run", "--batch", "-", *SHORT, *STAY, stdin=lines.encode()).out
    first, second = map(json.loads, out.splitlines())
    assert first["cached_tokens"] == 0 and second["cached_tokens"] > 60


def test_a_later_call_needs_no_option_and_never_imports_the_engine(hipfire, residents, sockets):
    traced = hipfire("run", CLOSE, *SHORT, *STAY, "--trace")
    assert "kept" in traced.err
    assert all(map(is_private, (sockets, *sockets.glob("*.sock")))) and any(sockets.glob("*.sock"))
    code = "import sys; from hipfire_cli.cli.main import main; main(); "
    code += "sys.exit(bool({'numpy', 'pydantic', 'rich'} & {*sys.modules}))"
    for flags, loads in ((), False), (("--keep-alive", "0"), True), (("-c", "500"), True):
        command = [sys.executable, "-c", code, "run", CLOSE, *SHORT, *flags]
        done = subprocess.run(command, stdin=DEVNULL, capture_output=True, text=True)
        assert (done.stdout, done.returncode) == (traced.out, loads)
    assert len(residents()) == 1


def has_this_home(process):
    with suppress(psutil.Error):
        return process.environ().get("HIPFIRE_HOME") == os.environ["HIPFIRE_HOME"]
    return False


def test_calls_that_start_together_share_one_load(hipfire, residents):
    calls = [spawn("run", CLOSE, "--no-think", "-n", "30", "--seed", str(seed), *STAY) for seed in range(8)]
    outputs = [call.communicate(timeout=PATIENCE_S)[0].decode() for call in calls]
    assert [call.returncode for call in calls] == [0] * 8 and len(residents()) == 1
    started = [each for each in psutil.process_iter(["cmdline"]) if "resident.process" in str(each.info)]
    assert sum(map(has_this_home, started)) == 1
    for seed in 0, 7:
        assert (
            outputs[seed] == hipfire("run", CLOSE, "--no-think", "-n", 30, "--seed", seed, KEEP_ALIVE="0").out
        )


def test_ctrl_c_and_a_closed_pipe_end_the_call_and_its_request_but_not_the_model(hipfire, residents):
    interrupted, cut = spawn(*ENDLESS), spawn(*ENDLESS)
    assert interrupted.stdout.read(1) and cut.stdout.read(1) and residents()[0]["callers"] == 2
    send(interrupted, signal.SIGINT)
    cut.stdout.close()
    assert (interrupted.communicate()[1], interrupted.returncode, cut.wait(PATIENCE_S)) == (b"", 130, 0)
    wait_until(lambda: residents()[0]["state"] == "idle")
    pid = residents()[0]["pid"]
    assert hipfire("run", CLOSE, *SHORT).status == 0 and residents()[0]["pid"] == pid


def test_a_caller_that_is_suspended_holds_up_nobody(hipfire):
    with spawn(*ENDLESS) as stuck:
        assert stuck.stdout.read(1)
        psutil.Process(stuck.pid).suspend()
        assert hipfire("run", "def", "--raw", "--ignore-eos", "-n", 600).status == 0
        stuck.kill()


def test_stop_ends_it_and_tells_its_callers(hipfire, residents, sockets):
    call = spawn(*ENDLESS)
    assert call.stdout.read(1) and "busy, 1 caller" in hipfire("ps").out
    pid = residents()[0]["pid"]
    assert "not resident" in hipfire("stop", "smollm2:360m").err and residents()
    assert hipfire("stop", "flash-next:tiny", "--json").json == {
        "stopped": [{"model": "flash-next:tiny", "pid": pid}]
    }
    assert b"stopped before it had answered" in call.communicate()[1] and call.returncode == 1
    assert not is_alive(pid) and not list(sockets.glob("*.sock"))
    assert hipfire("stop").out == "No model is resident.\n"


def test_it_ends_once_it_has_been_idle_for_the_latest_keep_alive(hipfire, residents):
    hipfire("run", CLOSE, *SHORT, "--keep-alive", "-1")
    wait_until(lambda: residents()[0]["state"] == "idle")
    assert residents()[0]["expires_in_s"] is None
    hipfire("run", CLOSE, *SHORT, "--keep-alive", "0.2s")
    wait_until(lambda: not residents())


def test_a_dead_or_outdated_one_is_replaced(hipfire, residents, tmp_path, monkeypatch):
    model, pids = Path(shutil.copy(TINY, tmp_path)), []

    def run():
        outcome = hipfire("run", "-m", model, CLOSE, *SHORT, *STAY, "--json").json
        pids.append(*(one["pid"] for one in residents()))
        return outcome

    first = run()
    psutil.Process(pids[0]).kill()
    assert run()["token_ids"] == first["token_ids"] and first["speculation"]["mode"] == "ngram"
    shutil.copy(TINY_SIDECAR, tmp_path)
    assert run()["speculation"]["mode"] == "mtp"
    (tmp_path / TINY_SIDECAR.name).rename(tmp_path / "gone")
    files.move(write_llama(tmp_path / "new"), model)
    assert run()["token_ids"] != first["token_ids"]
    stamps, real = iter(["an older hipfire"]), client.code_stamp
    monkeypatch.setattr(client, "code_stamp", lambda: next(stamps, None) or real())
    run()
    run()
    assert len(set(pids)) == 5 and pids[-1] == pids[-2]


def test_one_that_is_stuck_is_shown_waited_for_and_killed_by_stop(hipfire, residents, monkeypatch):
    expected = hipfire("run", CLOSE, *SHORT, *STAY).out
    psutil.Process(pid := residents()[0]["pid"]).suspend()
    code = "from hipfire_cli.resident import registry; registry.PATIENCE_S = 0.1"
    code += "; import hipfire_cli.__main__"
    command = [sys.executable, "-c", code, "run", CLOSE, *SHORT]
    with subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True) as call:
        assert f"hipfire stop {pid}" in call.stderr.readline()
        monkeypatch.setattr("hipfire_cli.resident.registry.PATIENCE_S", 0.1)
        assert residents()[0]["state"] == "unresponsive" and hipfire("stop", pid).status == 0
        assert call.communicate()[0] == expected


NEVER_LOADS = """
import sys, time
sys.addaudithook(lambda event, what: event == "import" and "loading.m" in what[0] and time.sleep(600))
"""


def test_ctrl_c_during_the_load_ends_the_load(residents, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NEVER_LOADS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with spawn("run", "a", *STAY) as call:
        wait_until(lambda: [(one["state"], one["callers"]) for one in residents()] == [("loading", 1)])
        pid = residents()[0]["pid"]
        send(call, signal.SIGINT)
        assert (call.communicate()[1], call.returncode) == (b"", 130)
    wait_until(lambda: not is_alive(pid))


def test_a_model_that_cannot_load_gives_its_error_and_leaves_nothing(hipfire, residents, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF" + bytes(9))
    for model in tmp_path / "bad.gguf", "no-such-model":
        fresh, resident = (hipfire("run", "-m", model, "a", "--json", *flags) for flags in ((), STAY))
        assert fresh.status and (resident.status, resident.out) == (fresh.status, fresh.out)
    assert residents() == []


def test_an_idle_one_gives_way_to_a_model_that_needs_its_memory_and_a_busy_one_does_not(
    hipfire, residents, monkeypatch, sockets
):
    call = spawn(*ENDLESS)
    assert call.stdout.read(1)
    assert hipfire("run", CLOSE, *SHORT, "-c", 900).status == 0 and residents()
    monkeypatch.setattr(
        machine, "available_memory", lambda: 1 << 20 if list(sockets.glob("*.sock")) else 1 << 34
    )
    assert "too much" in hipfire("run", CLOSE, *SHORT, "-c", 900).err and residents()
    call.kill()
    call.communicate()
    wait_until(lambda: residents()[0]["state"] == "idle")
    with pytest.raises(DeviceError, match="hipfire stop"):  # A library stops no other process.
        Engine(context=900)
    assert residents()
    outcome = hipfire("run", CLOSE, *SHORT, "-c", 900)
    assert outcome.status == 0 and "stopped to make room" in outcome.err and residents() == []


@unless_windows("has pipes, whose names are not paths")
@pytest.mark.parametrize("name", ["r" * 120, "é" * 30], ids=["long", "long in bytes"])
def test_a_long_runtime_folder_works(hipfire, residents, sockets, monkeypatch, name):
    (runtime := sockets.parent / name).mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
    assert hipfire("run", CLOSE, *SHORT, *STAY).status == 0 and list(runtime.glob("*/*.sock"))
    assert hipfire("run", CLOSE, *SHORT, "--json").json["cached_tokens"] and len(residents()) == 1
    assert hipfire("stop").status == 0 and residents() == []


@unless_windows("has one place for them, and no modes")
def test_a_runtime_folder_that_is_gone_is_passed_over(hipfire, residents, sockets, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(sockets.parent / "gone"))
    monkeypatch.setattr("hipfire_cli.system.posix.sockets._SHARED_FOLDER", sockets.parent)
    assert hipfire("run", CLOSE, *SHORT, *STAY).status == 0
    assert list(sockets.glob("*.sock")) and len(residents()) == 1


@unless_windows("has one place for them, and no modes")
def test_a_folder_that_others_can_open_is_not_used(hipfire, sockets):
    sockets.mkdir()
    sockets.chmod(0o755)
    assert "only you can open" in hipfire("run", CLOSE, *SHORT, *STAY).err
    assert hipfire("run", CLOSE, *SHORT).status == 0 and not list(sockets.iterdir())


@pytest.mark.parametrize(
    ("text", "seconds"), [("10m", 600), ("1h30m", 5400), ("45", 45), ("1.5H", 5400), ("0", 0), ("2 m", 120)]
)
def test_durations(text, seconds):
    assert Settings.from_environment({"HIPFIRE_KEEP_ALIVE": text}).keep_alive == seconds


@pytest.mark.parametrize("text", ["", "ten", "10x", "-5m", "m", "1h30", "nan", "10ms"])
def test_a_bad_duration_is_refused(hipfire, text):
    outcome = hipfire("run", "a", "--keep-alive", text)
    assert outcome.status == 2 and "such as 30s" in outcome.err

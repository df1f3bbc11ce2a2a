"""What only a real process shows: pipes, terminals, signals, locales and replay."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from subprocess import DEVNULL, PIPE

import pytest

from tests.support.scripted_model import write_scripted_model
from tests.support.systems import HEEDS_SIGNALS, send, unless_windows

HIPFIRE = [sys.executable, "-m", "hipfire_cli"]
ENDLESS = [*HIPFIRE, "run", "def", "--raw", "--ignore-eos", "-n", "100000", "-q"]
SCRIPT = "😀你\x1b[2Jé"
TIMEOUT = 120


@pytest.fixture
def scripted(tmp_path):
    """Says SCRIPT three times, with its characters cut across tokens and windows."""
    model = write_scripted_model(tmp_path / "model.gguf", SCRIPT)
    flags = ["--raw", "-t", "0", "--spec", "ngram", "--fixed-depth", "-n", str(3 * len(SCRIPT.encode()))]
    return [*HIPFIRE, "run", "-m", model, "start", *flags]


def test_split_characters_stream_whole_in_the_c_locale(scripted):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(scripted, stdin=DEVNULL, capture_output=True, env=environment, timeout=TIMEOUT)
    assert done.stdout.decode() == SCRIPT * 3 + "\n"
    assert b"ngram kept" in done.stderr and b"\x1b" not in done.stderr


@pytest.mark.parametrize("no_color", ["", "1"])
@unless_windows("has no pseudo-terminals of this kind")
def test_a_terminal_gets_colour_but_no_control_codes_from_the_model(scripted, no_color):
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    screen = b""
    with subprocess.Popen(scripted, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert "😀你␛[2Jé" * 3 in screen.decode() and b"\x1b[2J" not in screen
    assert (b"\x1b[33m" in screen) == (not no_color)


def test_a_slow_producer_is_waited_for_with_a_note():
    command = [*HIPFIRE, "run", "--raw", "-n", "1", "--json"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        process.stdin.write(b"def")
        process.stdin.flush()
        assert b"--no-stdin" in process.stderr.readline()
        out, _ = process.communicate(b" close", timeout=TIMEOUT)
    assert json.loads(out)["prompt_tokens"] == 2


@pytest.mark.parametrize(
    ("flags", "piped", "notes"),
    [
        (["def"], b"", [b"Standard input is empty"]),
        (["-f", __file__], b"def", [b"Standard input is not read"]),
        (["-f", __file__], b"", []),
    ],
)
def test_a_pipe_that_adds_nothing_to_the_prompt_gets_a_note(flags, piped, notes):
    command = [*HIPFIRE, "run", "-q", "-m", "absent.gguf", *flags]
    done = subprocess.run(command, input=piped, capture_output=True, timeout=TIMEOUT)
    assert re.findall(rb"note: ([^,]*)", done.stderr) == notes


@unless_windows("has no sh")
def test_no_stdin_leaves_a_read_loop_its_lines():
    loop = 'while read -r line; do "$@" run "$line" --no-stdin --raw -n 1 --json; done'
    done = subprocess.run(
        ["sh", "-c", loop, "sh", *HIPFIRE], input=b"def\nif\n", capture_output=True, timeout=TIMEOUT
    )
    assert [json.loads(line)["prompt_tokens"] for line in done.stdout.splitlines()] == [1, 1]


def test_a_closed_pipe_ends_quietly():
    with subprocess.Popen(ENDLESS, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.wait(TIMEOUT), process.stderr.read()) == (0, b"")


def test_ctrl_c_exits_130_without_a_traceback():
    with subprocess.Popen(ENDLESS, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, **HEEDS_SIGNALS) as process:
        process.stdout.read(1)
        send(process, signal.SIGINT)
        _, err = process.communicate(timeout=TIMEOUT)
    assert (process.returncode, err) == (130, b"")


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    done = subprocess.run(
        ["sh", "-c", '"$@" >/dev/full', "sh", *ENDLESS], stdin=DEVNULL, stderr=PIPE, timeout=TIMEOUT
    )
    assert (done.returncode, done.stderr) == (1, b"error: No space left on device\n")


def test_a_seed_replays_across_processes_under_load(hipfire, device):
    arguments = ["run", "Write read: Read a line.", "--no-think", "--seed", "11", "--ignore-eos", "-n", "96"]
    arguments += ["--json", "--device", device]
    quiet = hipfire(*arguments).json
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            busy = [
                subprocess.Popen([*HIPFIRE, *arguments], stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
                for _ in range(2)
            ]
            replays = [json.loads(process.communicate(timeout=TIMEOUT)[0]) for process in busy]
        finally:
            load.kill()
    assert quiet["speculation"]["drafted"]
    for replay in replays:
        assert replay["token_ids"] == quiet["token_ids"]


def test_help_loads_nothing_heavy():
    program = (
        "import sys; from hipfire_cli.cli.main import main; main(['run', '--help']); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "--fixed-depth" in loaded
    assert not {"numpy", "jinja2", "huggingface_hub", "gguf", "matplotlib"} & set(loaded.split())

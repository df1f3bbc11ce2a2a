import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.cli.chat.editor import InputHistory
from hipfire_cli.cli.chat.transcript import as_markdown, from_markdown
from hipfire_cli.engine.conversation import Turn
from tests.support.scripted_model import write_scripted_model
from tests.support.systems import is_private, unless_windows

ASK = "Write close: Close the file."
FLAGS = ["--no-think", "-t", "0", "-n", "12"]


@pytest.fixture
def chat(hipfire):
    def run(*entries, flags=()):
        outcome = hipfire("chat", "--json", *FLAGS, *flags, stdin="\n".join(entries).encode())
        return outcome, [json.loads(line) for line in outcome.out.splitlines()]

    return run


def test_piped_lines_are_answered_as_run_would_and_leave_no_history(hipfire, tmp_path):
    outcome = hipfire("chat", *FLAGS, stdin=f"{ASK}\r\n\r\n/clear\r\n{ASK}\r\n/exit\r\nunread".encode())
    assert (outcome.status, outcome.out) == (0, 2 * hipfire("run", ASK, *FLAGS).out)
    assert "\x1b" not in outcome.err and not list(tmp_path.rglob("*history*"))


def test_a_turn_reads_only_what_follows_the_last_question(chat):
    _, (first, second, again, undone) = chat(ASK * 10, ASK, "/retry", "/undo", ASK)
    assert first["cached_tokens"] == 0 and first["prompt_tokens"] > 80
    assert second["cached_tokens"] == first["prompt_tokens"] - 12  # The template rewrites the last 12.
    assert again["prompt_tokens"] == undone["prompt_tokens"] == second["prompt_tokens"]


def test_a_full_context_hides_old_turns_and_loses_none(chat, tmp_path):
    questions = [f"{ASK} {number}" for number in range(6)]
    saved = tmp_path / "chat.md"
    outcome, replies = chat(*questions, "def " * 200, ASK, f"/save {saved}", flags=["-c", "128"])
    assert replies.pop(6)["error"]["code"] == "context_length_exceeded" and outcome.status == 2
    assert all(reply["prompt_tokens"] + 12 <= 128 for reply in replies) and "no longer sees" in outcome.err
    exchanges = zip([*questions, ASK], replies, strict=True)
    expected = [f"## User\n\n{asked}\n\n## Assistant\n\n{reply['text']}\n" for asked, reply in exchanges]
    assert saved.read_text() == "\n".join([*expected, "<!-- hipfire chat 1 -->\n"])


def test_a_follow_up_sees_the_last_exchange_while_there_is_any_room(chat):
    outcome, (first, second) = chat(ASK * 10, "def", flags=["-c", "160", "-n", "-1", "--stop", "("])
    assert first["prompt_tokens"] < 120 < second["prompt_tokens"] and "no longer sees" not in outcome.err


def test_a_saved_conversation_goes_on_as_it_would_have(chat, tmp_path):
    saved = tmp_path / "chat.md"
    _, (_, expected) = chat("/set system Be brief.", ASK, f"/save {saved}", "def")
    for entries, flags in [([], ["--resume", saved]), ([f"/load {saved}"], [])]:
        _, (resumed,) = chat(*entries, "def", flags=flags)
        assert [resumed[key] for key in ("prompt_tokens", "text")] == [
            expected[key] for key in ("prompt_tokens", "text")
        ]
    assert "would lose" in chat(ASK, f"/load {saved}")[1][1]["error"]["message"]


_TEXTS = st.lists(
    st.sampled_from(["## User", "## Assistant", "\\", "\n", "a", " ", "<!-- hipfire chat 2 -->"])
)
_TEXTS = _TEXTS.map(lambda parts: "".join(parts)).filter(str.strip)


@given(_TEXTS, st.lists(st.builds(Turn, _TEXTS, _TEXTS, _TEXTS), max_size=2))
@settings(derandomize=True, max_examples=300, deadline=None)
def test_any_text_comes_back_from_a_saved_conversation(system, turns):
    assert from_markdown(as_markdown(system, turns), "") == (system, turns)


def test_a_file_is_read_into_the_next_message(chat, tmp_path):
    (file := tmp_path / "my notes.txt").write_text("def a():\n  pass\n", "utf-16", newline="\r\n")
    saved = tmp_path / "chat.md"
    _, (error, *_) = chat("/read absent", f'/read "{file}"', "Fix:", "Again.", f"/save {saved}")
    _, turns = from_markdown(saved.read_text(), saved)
    assert [turn.question for turn in turns] == ["Fix:\n\ndef a():\n  pass", "Again."]
    assert "absent" in error["error"]["message"]


def test_settings_change_and_reset(chat):
    changes = ["/set --top-k 5", "/set think on", "/set system Be brief.", "/set stop }"]
    _, (changed, reset) = chat(*changes, ASK, "/set system", "/set stop", ASK)
    for reply, expected in [(changed, [5, True, "Be brief.", ["}"]]), (reset, [5, True, None, []])]:
        assert [reply["settings"][name] for name in ("top_k", "think", "system", "stop")] == expected


def test_a_bad_command_changes_nothing(chat, tmp_path):
    (taken := tmp_path / "taken").write_text("mine")
    bad = {
        "/nonsense": "not a command",
        "/retry": "no exchange yet",
        "/clear all": "takes nothing",
        "/set temprature 1": "Did you mean temperature?",
        "/set temperature 9": "from 0 to 2",
        "/set spec model": "needs a draft model",
        "/set raw on": "cannot use raw",
        f"/save {taken}": "File exists",
    }
    _, (*errors, reply) = chat(*bad, "/etc/hosts is a message")
    for cause, error in zip(bad.values(), errors, strict=True):
        assert cause in error["error"]["message"]
    assert (reply["settings"]["temperature"], reply["settings"]["spec"], taken.read_text()) == (
        0,
        "auto",
        "mine",
    )


def test_history_is_private_and_survives_damage(tmp_path):
    history = InputHistory(tmp_path / "new", pytest.fail)
    history.store_string("one\né")
    (file,) = (tmp_path / "new").iterdir()
    file.write_bytes(file.read_bytes() + b'\n\xff\n{"version": 2, "text": "later"}\n{"version": 1, "te')
    history.store_string("two")
    assert list(history.load_history_strings()) == ["two", "one\né"]
    assert is_private(file)

    warnings = []
    unwritable = InputHistory(file, warnings.append)
    unwritable.store_string("a")
    unwritable.store_string("b")
    assert len(warnings) == 1 and not list(unwritable.load_history_strings())


@pytest.mark.parametrize("no_color", ["", "1"])
@unless_windows("has no pseudo-terminals of this kind")
def test_in_a_terminal(tmp_path, no_color):
    model = write_scripted_model(tmp_path / "model.gguf", "*é\x1b[2J ")
    ours, theirs = os.openpty()
    variables = {"TERM": "xterm", "NO_COLOR": no_color, "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [sys.executable, "-m", "hipfire_cli", "chat", "-m", model, "-t", "0", "-c", "100000"]
    screen = b""

    def press(keys, until):
        nonlocal screen
        os.write(ours, keys.encode())
        start = len(screen)
        while not re.search(until.encode(), screen[start:], re.DOTALL):
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=os.environ | variables, **streams) as process:
        try:
            press("", ">")
            press("\x1b[200~one\r/two\x1b[201~\x1b\rthree\r", r"é␛\[2J")
            process.send_signal(signal.SIGINT)
            press("", r"Stopped\..*>")
            press(f"/save {tmp_path}/chat.md\r", "Saved.*>")
            press("\x04", "")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert (tmp_path / "chat.md").read_text().startswith("## User\n\none\n/two\nthree\n\n## Assistant\n\n*é")
    assert list(InputHistory(tmp_path / "home", pytest.fail).load_history_strings())[1] == "one\n/two\nthree"
    assert b"\x1b[2J" not in screen and bool(re.search(rb"\x1b\[[\d;]*[1-9]m", screen)) == (not no_color)


TELLS_OF_IDLE_WORK = """
import os
from hipfire_cli.cli.main import main
from hipfire_cli.engine import Engine

def catch_up(engine, real=Engine.catch_up):
    had_work, has_more = engine.scheduler.can_catch_up, real(engine)
    os.write(1, b"caught up" * (had_work and not has_more))
    return has_more

Engine.catch_up = catch_up
main()
"""


@unless_windows("has no pseudo-terminals of this kind")
def test_a_reply_is_read_again_while_the_user_types(tmp_path):
    model = write_scripted_model(tmp_path / "model.gguf", "0123456789")
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", TELLS_OF_IDLE_WORK, "chat", "-m", model, "-t", "0", "-n", "50"]
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "PROMPT_TOOLKIT_NO_CPR": "1"}
    screen = b""
    with subprocess.Popen(command, env=variables, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            for keys, until in (b"", b">"), (b"one\r", b"caught up"), (b"two\r", b"caught up"):
                os.write(ours, keys)
                start = len(screen)
                while until not in screen[start:]:
                    assert select.select([ours], [], [], 120)[0], screen
                    screen += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    (first, _), (_, cached) = re.findall(rb"prompt (\d+), (\d+) cached", screen)
    assert int(cached) == int(first) + 49

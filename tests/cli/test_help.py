"""Examples in `--help`, and shell completion."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

from hipfire_cli.cli.main import app

COMMANDS = {
    name: command for name, command in typer.main.get_command(app).commands.items() if not command.hidden
}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_unbroken_examples_that_parse(hipfire, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "40")
    examples = COMMANDS[name].examples
    shown = hipfire(name, "--help").out.partition("Examples:")[2]
    assert [line.strip() for line in shown.strip().splitlines()] == examples
    for example in examples:
        line = shlex.shlex(example.removeprefix('eval "$(').removesuffix(')"'), None, True, "|<>&")
        line.whitespace_split = True
        words = [*line, "|"]
        words = words[words.index("hipfire") + 1 :]
        command, *arguments = words[: next(at for at, word in enumerate(words) if word in {*"|<>&"})]
        COMMANDS[command].make_context(command, arguments).close()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ca", ["calibrate"]),
        ("_", []),
        ("--v", ["--version"]),
        ("run --no-", ["--no-stdin", "--no-think"]),
        ("run --spec m", ["mtp", "model"]),
        ("run --device=c", ["--device=cuda", "--device=cpu"]),
        ("bench -m smollm2:1", ["smollm2:1.7b", "smollm2:135m"]),
        ("run -m flash-next --draft smollm2:3", ["smollm2:360m"]),
        ("completion ", ["bash", "zsh", "fish"]),
        ("run -f ", []),
        ("nonsense -", []),
    ],
)
def test_what_is_offered(hipfire, typed, offered):
    outcome = hipfire("_complete", "--", *typed.split(" "))
    assert [line.split("\t")[0] for line in outcome.out.splitlines()] == offered
    assert (outcome.status, outcome.err) == (int(not offered), "")


@pytest.mark.parametrize(
    ("shell", "probe", "expected"),
    [
        ("bash", 'COMP_LINE=$LINE COMP_POINT=${#LINE}; _hipfire hipfire 3; echo "$COMPREPLY"', "360m\n"),
        ("zsh", "words=(${=LINE}) CURRENT=4; _describe() { print -r ${(P)2} }; _hipfire", "smollm2\\:360m:"),
        ("fish", "complete -C $LINE", "smollm2:360m\t"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_a_shell_completes_a_name_past_its_colon(hipfire, tmp_path, shell, probe, expected):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / "hipfire").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m hipfire_cli "$@"\n')
    (tmp_path / "hipfire").chmod(0o700)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    variables["LINE"] = "hipfire run -m smollm2:3"
    script = hipfire("completion", shell).out + probe
    done = subprocess.run([shell, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert done.stdout.startswith(expected)

"""Examples in `--help`, and shell completion."""

import os
import shlex
import shutil
import subprocess

import pytest

from hipfire_cli.cli.main import app

COMMANDS = app.commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_unbroken_examples_that_parse(hipfire, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "40")
    examples = COMMANDS[name].examples
    assert examples or not COMMANDS[name].params
    shown = hipfire(name, "--help").out.partition("Examples:")[2]
    assert [line.strip() for line in shown.strip().splitlines()] == examples
    for example in examples:
        line = shlex.shlex(example.removeprefix('eval "$(').removesuffix(')"'), None, True, "|<>&")
        line.whitespace_split = True
        words = [*line, "|"]
        words = words[words.index("hipfire") + 1 :]
        command, *arguments = words[: next(at for at, word in enumerate(words) if word in {*"|<>&"})]
        COMMANDS[command].make_context(command, arguments).close()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_spells_every_flag_in_full_and_names_no_python_type(hipfire, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "60")
    shown = hipfire(name, "--help").out
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag[0] == "-"}
    assert flags <= set(shown.replace(",", " ").split())
    assert not [word for word in ("<bool>", "<str>", "…", "takeover") if word in shown]


OFFERS = {
    "ca": "calibrate",
    "--v": "--version",
    "run --no-th": "--no-think",
    "run --spec mt": "mtp",
    "chat --device=cp": "cpu",
    "bench -m smollm2:3": "360m",
    "run -m flash-next --draft smollm2:13": "135m",
    "completion z": "zsh",
    "rm sto": "stored",
}
# Each prints what the shell offers for $LINE. zsh completes only inside its line editor.
PROBES = {
    "bash": 'source $SCRIPT; COMP_LINE=$LINE COMP_POINT=${#LINE}; _hipfire; echo "${COMPREPLY[@]}"',
    "fish": "source $SCRIPT; complete -C $LINE | cut -f 1",
    "zsh": r"""
        zmodload zsh/zpty; zpty inner zsh -fi
        zpty -w inner 'autoload compinit; compinit -u -d $HOME/dump; source $SCRIPT'
        zpty -w inner 'show() { print -r -- $BUFFER > $HOME/line; exit }; zle -N show; bindkey "^G" show'
        zpty -w -n inner $LINE$'\t\a'; zpty -r inner > /dev/null; print -r -- ${${=$(<$HOME/line)}[-1]}""",
}


@pytest.mark.parametrize("shell", PROBES)
def test_a_shell_completes(hipfire, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / "script").write_text(hipfire("completion", shell).out)
    (tmp_path / "hipfire").write_text("#!/bin/sh\necho NAME SIZE; echo stored 1 GB\n")
    (tmp_path / "hipfire").chmod(0o700)
    path = f"{tmp_path}:{os.environ['PATH']}"
    for typed, offer in OFFERS.items():
        variables = {
            "PATH": path,
            "HOME": tmp_path,
            "SCRIPT": tmp_path / "script",
            "LINE": f"hipfire {typed}",
        }
        done = subprocess.run([shell, "-c", PROBES[shell]], env=variables, capture_output=True, timeout=120)
        (offered,) = done.stdout.decode().split()
        assert offered.endswith(offer), typed

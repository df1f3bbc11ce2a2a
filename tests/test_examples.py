"""Every fenced example in the README and the manual runs as it is pasted, or has a stated reason not to.

Each gets a new home and a small Git repository to work in. The default model is the built-in one.
"""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest
import yaml
from filelock import FileLock
from markdown_it import MarkdownIt

from hipfire_cli.cli.main import app
from hipfire_cli.hub.cards import cards
from tests.support.systems import unless_windows

pytestmark = unless_windows("has no bash")

ROOT = Path(__file__).parents[1]
DOWNLOADS = "|".join(re.escape(name) for name, card in cards().items() if card.source.repository)
# For shell examples, by what one of their commands holds.
REASONS = {
    rf"(?<!\S)({DOWNLOADS})(?!\S)": "it downloads a model",
    r"--device (hip|cuda)": "it needs a card",
    r"^(make|\.ci/run)\b": "it builds or tests hipfire, as CI does",
    r"^python scripts/": "it is a long benchmark",
    r"^(aider|claude|codex|lm_eval|opencode)\b": "it starts a client that is installed apart",
}
PARSERS = {
    "json": json.loads,
    "toml": tomllib.loads,
    "yaml": yaml.safe_load,
    "ini": lambda text: (parser := configparser.RawConfigParser()).read_string(text) or parser.sections(),
}
PATIENCE_S = 600


def commands_in(script):
    """Its whole commands. One ends at the first line where bash finds nothing missing."""
    commands, pending = [], ""
    for line in script.splitlines(keepends=True):
        pending += line
        if line.endswith("\\\n") or subprocess.run(["bash", "-nc", pending], capture_output=True).stderr:
            continue
        if re.sub(r"#.*", "", pending).strip():
            commands.append(pending)
        pending = ""
    assert not pending
    return commands


def reason_not_to_run(language, text):
    if language == "python" and not re.match(r"(from|import) ", text):
        return "it is an excerpt of hipfire's source"
    if language == "powershell":
        return "it installs hipfire"
    if language != "sh":
        return None
    bare = re.sub(r"(^| )# .*", "", text, flags=re.MULTILINE)
    for pattern, reason in REASONS.items():
        if re.search(pattern, bare, re.MULTILINE):
            return reason
    return "it needs a running server" if "127.0.0.1" in bare and "hipfire serve" not in bare else None


def examples():
    """Each one's place, language and text. Of a console session, that is what is typed."""
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        for block in MarkdownIt().parse(page.read_text("utf-8")):
            where = block.type == "fence" and f"{page.name}:{block.map[0] + 1}"
            if where and block.info == "console":
                yield where, "sh", "".join(re.findall(r"^\$ (.*\n)", block.content, re.MULTILINE))
            elif where:
                yield where, block.info, block.content


EXAMPLES = list(examples())
RUN = [pytest.param(*example, id=where) for where, *example in EXAMPLES if not reason_not_to_run(*example)]


@pytest.fixture
def place(tmp_path):
    """The keywords that start a process as a new user's shell would."""
    (work := tmp_path / "work").mkdir()
    own = ("HIPFIRE_", "XDG_", "HF_", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(own)} | {
        "HOME": str(tmp_path),
        "XDG_RUNTIME_DIR": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "HIPFIRE_MODEL": "flash-next:tiny",
    }
    # On one core, since a model's threads wait long for each other on a busy machine.
    one_core = partial(os.sched_setaffinity, 0, [max(os.sched_getaffinity(0))])
    keywords = {"cwd": work, "env": environment, "stdin": DEVNULL, "text": True, "preexec_fn": one_core}
    shutil.copy(ROOT / "LICENSE", work)
    commit = "git init -q && git add . && git -c user.name=A -c user.email=a@example.com commit -qm Begin"
    subprocess.run(commit, shell=True, check=True, **keywords)
    shutil.copy(ROOT / "README.md", work)
    yield keywords
    if any(tmp_path.glob("hipfire-*/*.sock")):
        run(["hipfire", "stop"], keywords)


def run(arguments, place):
    done = subprocess.run(arguments, capture_output=True, timeout=PATIENCE_S, **place)
    # That refusal is the right result beside other tests.
    assert done.returncode == 0 or "too busy to calibrate" in done.stderr, f"{arguments[-1]}\n{done.stderr}"


def serve(command, place, stack):
    """Starts a server, which the example's later commands may use."""
    server = stack.enter_context(subprocess.Popen(["bash", "-c", f"exec {command}"], stderr=PIPE, **place))
    stack.callback(server.terminate)
    said = ""
    for line in server.stderr:
        if line.startswith("Listening on"):
            return
        said += line
    if "in use" in said:
        pytest.skip("another program has its port")
    pytest.fail(said)


@pytest.mark.parametrize(("language", "text"), RUN)
def test_an_example_runs_as_pasted(language, text, place, tmp_path_factory):
    if language in PARSERS:
        assert PARSERS[language](text)
    elif language == "python":
        run([sys.executable, "-c", text], place)
    else:
        assert language == "sh"
        with ExitStack() as stack:
            for command in commands_in(text):
                if command.startswith("hipfire serve"):
                    # The examples all take the default port, and may run in several workers.
                    stack.enter_context(FileLock(tmp_path_factory.getbasetemp().parent / "port.lock"))
                    serve(command, place, stack)
                else:
                    run(["bash", "-e", "-o", "pipefail", "-c", command], place)


def test_the_others_name_real_flags_scripts_and_targets():
    scripts = [text for _, kind, text in EXAMPLES if kind == "sh" and reason_not_to_run(kind, text)]
    for command in (command for script in scripts for command in commands_in(script)):
        if command.startswith("hipfire "):
            name, *arguments = shlex.split(command.partition(" > ")[0], comments=True)[1:]
            app.commands[name].make_context(name, arguments).close()
        for path in re.findall(r"\bscripts/\w+\.py", command):
            assert (ROOT / path).exists()
        for target in re.findall(r"^make ([\w-]+)", command):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()

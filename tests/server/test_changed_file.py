"""The model's file is changed under a running server. It is a process, since the fault would be SIGBUS."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ModelError
from hipfire_cli.measure.scoring import score
from hipfire_cli.settings import Settings
from hipfire_cli.system.files import move
from tests.server.test_process import process
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.servers import CHAT, user
from tests.support.systems import unless_windows

CUTS = unless_windows("lets nobody cut a mapped file short")
BODY = {"messages": user("a"), "max_tokens": 2}


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\xff" * path.stat().st_size)


@pytest.fixture
def copies(tmp_path):
    return {path: tmp_path / shutil.copyfile(path, tmp_path / path.name) for path in (TINY, TINY_SIDECAR)}


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (TINY, overwrite, "was overwritten"),
        pytest.param(TINY, lambda path: os.truncate(path, 0), "was cut short", marks=CUTS),
        pytest.param(TINY_SIDECAR, lambda path: os.truncate(path, 4096), "was cut short", marks=CUTS),
    ],
    ids=["overwritten", "truncated", "sidecar"],
)
def test_a_reply_in_progress_later_ones_and_health_name_the_cause(tmp_path, copies, file, damage, cause):
    flags = "-m", str(copies[TINY]), "--no-think", "--ignore-eos", "-c", "65536", "--fixed-depth"
    with process(tmp_path, *flags) as (child, served):
        response = served.send(CHAT, BODY | {"max_tokens": 60000, "stream": True}).getresponse()
        assert b'"content"' in [response.readline() for _ in range(3)][-1]
        damage(copies[file])
        message = f"{copies[file]} {cause} while it was in use"
        assert json.dumps(message)[1:-1].encode() in response.read()
        for status, answer in (served.ask("/health"), served.ask(CHAT, BODY)):
            assert (status, answer["error"]["code"]) == (503, "model_changed")
            assert message in answer["error"]["message"]
        assert child.poll() is None


def test_a_file_that_is_replaced_by_a_rename_goes_on_being_served(tmp_path, copies):
    with process(tmp_path, "-m", str(copies[TINY])) as (_, served):
        (tmp_path / "new").touch()
        move(tmp_path / "new", copies[TINY])
        assert served.ask(CHAT, BODY)[0] == served.ask("/health")[0] == 200


@CUTS
def test_a_pass_that_fails_for_lack_of_its_rows_names_the_cause(tmp_path, copies):
    with Engine(copies[TINY], context=64, spec="off", settings=Settings(home=tmp_path)) as engine:
        engine.submit("a", Options(raw=True, ignore_eos=True))
        engine.step()
        os.truncate(copies[TINY], 0)
        with pytest.raises(ModelError, match="was cut short while it was in use"):
            engine.step()


def test_scoring_stops_too(tmp_path, copies):
    with Engine(copies[TINY], context=64, settings=Settings(home=tmp_path)) as engine:
        overwrite(copies[TINY])
        with pytest.raises(ModelError, match="was overwritten"):
            score(engine, [1, 2, 3])


@pytest.mark.parametrize(("watched", "status"), [("model", 0), ("open_gguf(sys.argv[2])", -7)])
@CUTS
def test_only_a_watched_mapping_survives_a_read_past_the_end(copies, watched, status):
    code = f"""
import os, resource, sys
from hipfire_cli.weights.file_watch import FileWatch
from hipfire_cli.weights.gguf_file import open_gguf
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
model = open_gguf(sys.argv[1])
watch = FileWatch([{watched}])
os.truncate(model.path, 0)
sys.exit(bool(model.tensors["output.weight"].data.any()))
"""
    assert subprocess.run([sys.executable, "-c", code, *copies.values()]).returncode == status

"""Replacing a file: whole or not at all, whatever kind of path names it."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hipfire_cli.system.files import replacing, unfinished
from tests.support.systems import KILLED, WINDOWS, unless_windows

WRITER = """
import os, sys
from pathlib import Path
from hipfire_cli.system.files import replacing
with replacing(Path(sys.argv[1])) as partial:
    partial.write_text("new")
    if sys.argv[2:]:
        os.kill(os.getpid(), 9)
"""


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failure_keeps_the_old_file_and_leaves_no_stub(tmp_path, failure):
    (tmp_path / "old").write_text("old")
    for name in ("old", "new"):
        with pytest.raises(type(failure)), replacing(tmp_path / name) as partial:
            partial.write_text("half")
            raise failure
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "old"}


@unless_windows("makes no links for an ordinary user")
def test_a_link_stays_and_its_target_keeps_its_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    link.symlink_to("target")
    write(link, "first")
    target.chmod(0o600)
    with replacing(link) as partial:
        assert partial.stat().st_mode & 0o777 == 0o600
        partial.write_text("second")
    assert link.is_symlink() and target.read_text() == "second" and target.stat().st_mode & 0o777 == 0o600


@unless_windows("has no such files")
def test_a_fifo_is_written_in_place(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(fifo.read_text)
        write(fifo, "through")
    assert received.result() == "through" and fifo.is_fifo()


@unless_windows("has no such files")
def test_standard_output_reaches_the_file_that_the_shell_opened(tmp_path):
    with (tmp_path / "out").open("w+") as out:
        subprocess.run([sys.executable, "-c", WRITER, "/dev/stdout"], stdout=out, check=True)
        assert out.read() == "new"


def test_the_next_write_clears_what_a_killed_one_left_but_not_a_live_one(tmp_path):
    path = tmp_path / ("[é]" * (9 if WINDOWS else 63))  # Windows limits the whole path.
    path.write_text("old")
    assert subprocess.run([sys.executable, "-c", WRITER, path, "die"]).returncode == KILLED
    assert path.read_text() == "old" and len(unfinished(path)) == 1
    with replacing(path) as partial:
        partial.write_text("slow")
        write(path, "quick")
        assert unfinished(path) == [partial]
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "slow"


def test_an_error_names_the_path_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.+file'$"):
        write(tmp_path / "missing" / "file", "text")

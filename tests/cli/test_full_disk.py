"""A write that fails part of the way leaves the old file, and no stub."""

import subprocess
import sys

import pytest

from hipfire_cli.cli.charts import save_plot

resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
ROOM = 256  # bytes


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


def short_of_room(*arguments, stdin):
    return subprocess.run(
        [sys.executable, "-B", "-m", "hipfire_cli", *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM)),
    )


def test_score_keeps_the_old_logits(folder):
    (path := folder / "out.npy").write_text("old")
    done = short_of_room("score", "--logits", path, stdin="def close(self):")
    assert done.returncode == 1 and f"{path}: File too large" in done.stderr
    assert list(folder.iterdir()) == [path] and path.read_text() == "old"


def test_save_leaves_no_stub_to_block_the_retry(folder):
    path = folder / "chat.md"
    script = f"{'def ' * ROOM}\n/save {path}\n/clear\nhi\n/save {path}\n"
    done = short_of_room("chat", "-n", "1", stdin=script)
    assert "File too large" in done.stderr and "Saved to" in done.stderr
    assert list(folder.iterdir()) == [path] and path.read_text().startswith("## User\n\nhi")


def test_a_chart_keeps_the_old_one(folder, monkeypatch):
    pytest.importorskip("matplotlib.figure")
    (path := folder / "chart.svg").write_text("old")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep bytecode that is cut short.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, before[1]))
        try:
            save_plot(path, "title", "ms", ["a"], {"b": [(1, 1, 1)]})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(folder.iterdir()) == [path] and path.read_text() == "old"

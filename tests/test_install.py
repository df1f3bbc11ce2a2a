"""Where `make install` puts the program."""

import re
import subprocess
from pathlib import Path

import pytest

from hipfire_cli.settings import Settings
from tests.support.systems import unless_windows


@pytest.mark.parametrize("data_home", ["", "data"])
@unless_windows("has no make")
def test_clearing_hipfire_s_home_leaves_the_program(tmp_path, monkeypatch, data_home):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", data_home and str(tmp_path / data_home))
    steps = subprocess.check_output(
        ["make", "--dry-run", "install"], cwd=Path(__file__).parents[1], text=True
    )
    program = Path(re.search(r'ln -sf "(.+?)"', steps)[1])
    assert program.is_relative_to(tmp_path) and not program.is_relative_to(Settings().data_directory)


@unless_windows("has no make")
def test_uninstall_removes_the_program_and_its_link_and_nothing_else(tmp_path):
    app, link, kept = (
        tmp_path / "my apps/hipfire",
        tmp_path / "bin/hipfire",
        tmp_path / ".local/share/hipfire/a",
    )
    for file in (program := app / "bin/hipfire"), kept, link.with_name("other"):
        file.parent.mkdir(parents=True)
        file.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    link.symlink_to(program)
    for _ in range(2):
        command = "make", "uninstall", f"HOME={tmp_path}", f"APP_DIR={app}", f"BINDIR={link.parent}"
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    assert not app.exists() and [each.name for each in link.parent.iterdir()] == ["other"] and kept.exists()

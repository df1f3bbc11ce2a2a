"""Where `make install` puts the program."""

import re
import subprocess
from pathlib import Path

import pytest

from hipfire_cli.settings import Settings


@pytest.mark.parametrize("data_home", ["", "data"])
def test_clearing_hipfire_s_home_leaves_the_program(tmp_path, monkeypatch, data_home):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", data_home and str(tmp_path / data_home))
    steps = subprocess.check_output(
        ["make", "--dry-run", "install"], cwd=Path(__file__).parents[1], text=True
    )
    program = Path(re.search(r'ln -sf "(.+?)"', steps)[1])
    assert program.is_relative_to(tmp_path) and not program.is_relative_to(Settings().data_directory)

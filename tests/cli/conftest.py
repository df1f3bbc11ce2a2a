import gc
import json
import os
import sys
from dataclasses import dataclass

import pytest

from hipfire_cli.cli.main import main
from tests.support.systems import WINDOWS


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out.count("\n") == 1
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("HIPFIRE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HIPFIRE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HIPFIRE_MODEL", "flash-next:tiny")
    monkeypatch.setenv("HIPFIRE_DEVICE", "cpu")


@pytest.fixture
def any_timings(monkeypatch):
    """Makes `calibrate` take its first rounds, however busy this machine is."""
    monkeypatch.setattr("hipfire_cli.measure.calibration._ENOUGH_S", 0)
    monkeypatch.setattr("hipfire_cli.measure.calibration._MOST_ERROR", float("inf"))


@pytest.fixture
def hipfire(capsys, monkeypatch, tmp_path):
    """Runs a command in this process. Keywords beyond `stdin` are HIPFIRE_* variables."""

    def run(*arguments, stdin=b"", **variables):
        (tmp_path / "stdin").write_bytes(stdin)
        with monkeypatch.context() as patch, (tmp_path / "stdin").open() as stream:
            patch.setattr(sys, "stdin", stream)
            for name, value in variables.items():
                patch.setenv(f"HIPFIRE_{name}", value)
            status = main([str(argument) for argument in arguments])
        if WINDOWS:  # A process's end would let go of its files.
            gc.collect()
        return Outcome(status, *capsys.readouterr())

    return run

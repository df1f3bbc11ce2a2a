import json
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

from scripts.build_kernels import AMD_TARGETS
from tests.emulator import stand_in
from tests.emulator.stand_in import ROOT, Card, Machine, require_kernels


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    log: list[dict]

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def all(self, key):
        """One key's values in the stand-in's log: "call" for HIP calls, "kernel" for kernels that ran."""
        return [entry[key] for entry in self.log if key in entry]


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    pytest.importorskip("rocm.bindings", reason="hip-python is for Linux on x86-64")
    return stand_in.build(tmp_path_factory.mktemp("rocm"))


@pytest.fixture(scope="session")
def emulate(rocm, tmp_path_factory):
    """Runs Python with these arguments on a Machine, or on one card of a target."""

    def run(machine, *arguments, root=ROOT, **environment):
        folder = tmp_path_factory.mktemp("emulated")
        log = folder / "calls.jsonl"
        log.touch()
        machine = replace(Machine([Card(machine)]) if isinstance(machine, str) else machine, log=str(log))
        if root == ROOT:
            require_kernels(*{card.target for card in machine.cards} & {*AMD_TARGETS})
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=machine.environment(rocm, root) | {"HIPFIRE_HOME": str(folder)} | environment,
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return Outcome(
            done.returncode, done.stdout, done.stderr, [*map(json.loads, log.read_text().splitlines())]
        )

    return run

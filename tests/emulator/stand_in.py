"""Builds the stand-in library, and makes the environment in which a process finds it."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "hipfire_cli" / "_kernels"
SOURCE = Path(__file__).with_suffix(".cpp")
VARIABLE = "HIP_STAND_IN"


@dataclass
class Card:
    target: str
    name: str = "Emulated Radeon"
    memory: int = 8 << 30
    processors: int = 32
    integrated: bool = False


@dataclass
class Machine:
    """What the stand-in pretends to be."""

    cards: list[Card]
    schedule: str = "together"  # a key of scheduler.SCHEDULES
    finds_races: bool = True
    broken_graphs: bool = False  # a replay leaves out the second half of its nodes
    failures: dict[str, str] = field(default_factory=dict)  # a function, and the error that it returns
    version: int = 70200000
    log: str | None = None  # a file that gets a line of JSON per call

    @classmethod
    def from_environment(cls):
        fields = json.loads(os.environ[VARIABLE])
        return cls(**{**fields, "cards": [Card(**card) for card in fields["cards"]]})

    def environment(self, rocm, root=ROOT):
        """This process's environment, less the user's own settings."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HIPFIRE_")}
        return kept | {"ROCM_PATH": str(rocm), "PYTHONPATH": str(root), VARIABLE: json.dumps(asdict(self))}


def build(rocm, name="libamdhip64.so"):
    """Makes `rocm` a folder that ROCM_PATH can name."""
    (rocm / "lib").mkdir(parents=True)
    compiled = rocm / "stand_in.o"
    flags = ["-std=c++20", "-O1", "-fPIC", "-fno-exceptions", "-fno-stack-protector", "-Wall", "-Werror"]
    for command in (
        ["clang", *flags, "-c", SOURCE, "-o", compiled],
        ["ld.lld", "-shared", compiled, "-o", rocm / "lib" / name],
    ):
        subprocess.run([sys.executable, "-m", "ziglang", *command], check=True)
    return rocm


def exported_functions():
    return re.findall(r"^int (hip\w+)\(", SOURCE.read_text(), re.MULTILINE)


def require_kernels(*targets):
    """`make test` builds one card's kernels. CI builds them all."""
    import pytest

    if missing := [target for target in targets if not (KERNELS / target).exists()]:
        pytest.skip(f"`make kernels TARGETS={missing[0]}` builds what this needs")

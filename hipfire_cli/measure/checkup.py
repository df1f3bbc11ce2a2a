"""Runs a device's self-test in a process of its own, since a GPU fault can abort or hang its process."""

import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

REFERENCE_TOKENS = 768
FEWEST_TOKENS = 16
LAST_LINES = 3
_IMPORT_ROOT = Path(__file__).parents[2]
_CHECK_START = '{"name"'  # runtimes print to stdout too


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def check_device(device: str, tokens: int = REFERENCE_TOKENS, timeout_s: float = 600) -> list[Check]:
    """The checks that finished, then a failed one named `run` if the rest did not."""
    command = [sys.executable, "-m", "hipfire_cli.measure.self_test", device, str(tokens)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s, cwd=_IMPORT_ROOT
        )
        output, failure = done.stdout, _failure(done.returncode, done.stderr.decode(errors="replace"))
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"no result after {timeout_s:g} s"
    lines = output.decode(errors="replace").splitlines()
    checks = [Check(**json.loads(line)) for line in lines if line.startswith(_CHECK_START)]
    return [*checks, Check("run", False, failure)] if failure else checks


def _failure(status: int, stderr: str) -> str | None:
    if not status:
        return None
    said = stderr.strip().splitlines()[-LAST_LINES:]
    if status < 0:
        said.insert(0, f"ended by a signal ({signal.strsignal(-status)})")
    return "; ".join(said) or f"ended with status {status}"

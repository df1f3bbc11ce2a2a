"""A damaged model is refused clearly or runs: it never crashes, hangs or strays outside a buffer."""

import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("resource", reason="the memory cap and the guards need Linux")
from tests.fuzz import campaign

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap and the guards need Linux")

STRAY = """
import ctypes, sys
from dataclasses import replace
from unittest.mock import patch
from hipfire_cli.backends.memory import HostMatrix
from hipfire_cli.engine import Engine, Options
from tests.fuzz.guards import guarded

def one_byte_off(matrix, data, placed=HostMatrix.placed):
    return placed(matrix, replace(data, address=data.address + int(sys.argv[1])))

ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: leave no core file
with guarded(at_end=sys.argv[1] == "1"), patch.object(HostMatrix, "placed", one_byte_off):
    engine = Engine("flash-next:tiny", device="cpu", context=32)
    engine.generate("a b", Options(raw=True, max_tokens=2)).result()
"""


def test_mutated_headers():
    results = campaign.run(0, 80)
    assert [result for result in results if result[2] not in ("ran", "refused")] == []
    assert min(Counter(result[2] for result in results)[outcome] for outcome in ("ran", "refused")) >= 20


@pytest.mark.parametrize("shift", ["1", "-1"])
def test_the_guards_catch_a_kernel_that_reads_one_byte_outside(shift):
    assert subprocess.run([sys.executable, "-c", STRAY, shift]).returncode == -11

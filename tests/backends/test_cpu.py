"""Every build of the CPU kernels that this processor runs, and every thread count."""

import pytest

from hipfire_cli.backends.cpu import CpuBackend, runnable_builds
from hipfire_cli.errors import DeviceError
from hipfire_cli.ops.linear import linear
from tests.ops.rig import TYPES_BY_NAME, Rig
from tests.support.accuracy import TINY, TINY_SIDECAR, assert_within_limits, golden_ids
from tests.support.passes import load, score


@pytest.mark.parametrize("build", runnable_builds())
def test_each_build_is_accurate_and_row_exact(build):
    model, ids = load(CpuBackend(build=build), TINY, TINY_SIDECAR), golden_ids()
    trunk, head = score(model, ids)
    assert_within_limits(trunk, "trunk")
    assert_within_limits(head, "mtp")
    assert score(model, ids[:30], 1)[0].tobytes() == score(model, ids[:30], 7)[0].tobytes()


@pytest.mark.parametrize("build", runnable_builds())
def test_each_build_reads_every_format(build):
    rig = Rig(CpuBackend(build=build))
    x = rig.halves(13, 1280)
    for type_name in TYPES_BY_NAME:
        weight, values = rig.matrix(type_name, 41, 1280)
        rig.check_rows(
            lambda plan, rows, weight=weight: linear(plan, [weight], rig.activations(x[rows])),
            x @ values.T,
            rig.tolerance,
        )


def test_the_thread_count_changes_no_bit():
    one, five = (score(load(CpuBackend(threads), TINY), golden_ids()[:150], 8)[0] for threads in (1, 5))
    assert one.tobytes() == five.tobytes()


def test_a_closed_back_end_refuses_to_run():
    backend = CpuBackend()
    model = load(backend, TINY)
    backend.close()
    with pytest.raises(DeviceError, match="closed"):
        model.logits([1])

"""Tests that take `device` or `backend` run on the CPU, and on each kind of GPU that is present.

Those that take `open_engine` share its engines within their file.
"""

import gc
import os
import re
import sys
from contextlib import contextmanager
from functools import cache

import psutil
import pytest

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.errors import DeviceError
from hipfire_cli.system import graphics
from tests.emulator.stand_in import VARIABLE
from tests.support.engines import shared_engines
from tests.support.systems import WINE, cpu_times_of_threads

# The reasons for which CI may skip a test. It installs every package, program and kernel, but no hardware.
BEYOND_CI = re.compile(r"no (CUDA|HIP) device|\b(card|GPU)\b|the CPU reads|needs huggingface\.co")
NO_PRIVILEGE = 1314  # a Windows error
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def pytest_configure(config):
    # The tests start Python hundreds of times.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # The matrices are too small to repay the threads of NumPy and PyTorch, which spin while they wait.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # A full collection has to walk all of PyTorch and transformers.
    gc.set_threshold(50_000)
    if WINE:
        psutil.Process.cpu_times = cpu_times_of_threads
        # The first process to ask starts wine's desktop, which would keep a test's pipe open.
        graphics.adapters()


@pytest.fixture(scope="session", autouse=True)
def _own_cores(request):
    """Engines start a thread for each core that they may use, so workers share out the cores."""
    worker = getattr(request.config, "workerinput", None)
    # The emulated tests start workers of their own.
    is_emulated = any(item.get_closest_marker("emulated") for item in request.session.items)
    if worker and worker["workercount"] <= len(CORES) and not is_emulated and VARIABLE not in os.environ:
        number, count = int(worker["workerid"].removeprefix("gw")), worker["workercount"]
        os.sched_setaffinity(0, CORES[number % count :: count])


@contextmanager
def _all_cores():
    if not CORES:
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _failing_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not BEYOND_CI.search(reason):
            report.outcome, report.longrepr = "failed", f"CI must run this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failing_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ("torch", "transformers"):
            pytest.skip(f"needs {error.name}, which only the `dev` extra has")
        raise
    except OSError as error:
        if getattr(error, "winerror", None) == NO_PRIVILEGE:
            pytest.skip("Windows makes links only in Developer Mode")
        raise


pytest_runtest_setup = pytest_runtest_call


@cache
def _open(device):
    try:
        with _all_cores():  # so that the kernels are tested on threads that do run at once
            return open_backend(device)
    except DeviceError as error:
        return error


@pytest.fixture(scope="session", params=["cpu", "cuda", "hip"])
def device(request):
    if isinstance(absent := _open(request.param), DeviceError):
        pytest.skip(str(absent))
    return request.param


@pytest.fixture(scope="session")
def backend(device):
    return _open(device)


@pytest.fixture(scope="session")
def cpu():
    return _open("cpu")


@pytest.fixture(scope="module")
def open_engine(tmp_path_factory):
    with shared_engines(tmp_path_factory.mktemp("home")) as open_:
        yield open_

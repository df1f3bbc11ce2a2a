"""Tests that take `device` or `backend` run on the CPU, and on each kind of GPU that is present.

Those that take `open_engine` share its engines within their file.
"""

from functools import cache

import pytest

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.errors import DeviceError
from tests.support.engines import shared_engines


@cache
def _open(device):
    try:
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

"""Uploads and downloads that are larger than the staging buffers, and the choice of device."""

import numpy as np
import pytest

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.backends.gpu import STAGE_BYTES
from hipfire_cli.errors import DeviceError, UsageError


def test_an_array_of_several_stages_comes_back_whole(backend):
    array = np.arange(STAGE_BYTES // 2 + 5, dtype=np.int32)
    assert np.array_equal(backend.download(backend.upload(array)), array)


@pytest.mark.parametrize("name", ["gpu", "cpu:1", "hip:", "cuda:-1", ""])
def test_an_unknown_device_is_bad_usage(name):
    with pytest.raises(UsageError, match="auto, cpu, hip, cuda"):
        open_backend(name)


@pytest.mark.parametrize("name", ["hip:99", "cuda:99"])
def test_a_missing_device_is_never_replaced_by_another(name):
    with pytest.raises(DeviceError, match=f"(?i){name[:-3]}"):
        open_backend(name)

import pytest

from tests.ops.rig import Rig


@pytest.fixture
def rig(backend):
    return Rig(backend)

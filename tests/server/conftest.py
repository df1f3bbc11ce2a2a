import pytest

from tests.support.engines import shared_engines


@pytest.fixture(scope="module")
def open_engine(tmp_path_factory):
    with shared_engines(tmp_path_factory.mktemp("home")) as open_:
        yield open_

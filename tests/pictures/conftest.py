from contextlib import ExitStack

import pytest

from hipfire_cli.engine import Engine
from hipfire_cli.settings import Settings
from tests.support.seeing_models import seeing


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return lambda kind: seeing(kind, folder)


@pytest.fixture
def open_(tmp_path):
    with ExitStack() as stack:

        def engine(path, device="cpu", context=256, settings=(), **flags):
            settings = Settings(home=tmp_path, **dict(settings))
            return stack.enter_context(
                Engine(path, device=device, context=context, settings=settings, **flags)
            )

        yield engine

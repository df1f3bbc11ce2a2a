from tests.cli.conftest import _environment, hipfire  # noqa: F401 - fixtures
from tests.hub.conftest import hub  # noqa: F401 - a fixture

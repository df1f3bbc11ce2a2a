import pytest
from huggingface_hub import constants

from hipfire_cli.weights.reporter import Reporter
from tests.weights.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback, and an empty cache for it."""
    with MockHub() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


@pytest.fixture
def events():
    """What `reporter` was told, in order: a string for a note, a tuple for progress."""
    return []


@pytest.fixture
def reporter(events):
    return Reporter(events.append, lambda *progress: events.append(progress))

import pytest
from huggingface_hub import constants

from hipfire_cli.hub import download
from hipfire_cli.reporter import Reporter
from tests.cli.conftest import _environment, hipfire  # noqa: F401 - fixtures
from tests.hub.mock_hub import MockHub
from tests.support import gguf_edit
from tests.support.random_models import sidecar_path, write_flash_next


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
        monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
        yield server


@pytest.fixture(params=["symbolic", "hard"])
def links(request, monkeypatch):
    """The kind of links that the system allows. Windows usually has only the second."""

    def refuse(*_, **__):
        raise PermissionError

    if request.param == "hard":
        monkeypatch.setattr("os.symlink", refuse)


@pytest.fixture
def upload(tmp_path):
    """A folder per quantisation and one for sidecars, as the large repositories have."""
    trunk = write_flash_next(
        tmp_path / "source" / "m.gguf", hidden=32, layers=2, attention_interval=2, delta_head_size=64
    )
    shards = gguf_edit.write_shards(trunk, trunk.parent, 2, "m-Q8_0")
    return {f"Q8_0/{shard.name}": shard.read_bytes() for shard in shards} | {
        "MTP/mtp-m-Q8_0.gguf": sidecar_path(trunk).read_bytes(),
        "m-Q4_K_M.gguf": trunk.read_bytes(),
        "m-BF16.gguf": 16_100_000_000,
        "imatrix.gguf": 1,
    }


@pytest.fixture
def events():
    """What `reporter` was told, in order: a string for a note, a tuple for progress."""
    return []


@pytest.fixture
def reporter(events):
    return Reporter(events.append, lambda *progress: events.append(progress))

"""Damage inside a stored file never reaches a reply, and a sound file is not called damaged."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from hipfire_cli.errors import ModelError
from hipfire_cli.hub import download
from hipfire_cli.hub.resolve import pull_model, resolve_model
from hipfire_cli.weights import checksum
from tests.hub.test_convert import files  # noqa: F401 - a fixture
from tests.hub.test_list_and_rm import listed
from tests.hub.test_pull import LAST, REPO, SIDECAR, total  # noqa: F401 - a fixture
from tests.support.systems import unless_windows

pytestmark = pytest.mark.usefixtures("hub")

NARROWED = "run", "--requantize", "q4", "-t", 0, "-n", 16, "--raw", "--json", "def parse("


def damage(path, size=1 << 16, keep_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(size))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def overlay(hipfire, tmp_path):
    """The built-in model's overlay, and the ids that it gives."""
    ids = hipfire(*NARROWED).json["token_ids"]
    (path,) = (tmp_path / "home/requantized").glob("*.gguf")
    return path, ids


@pytest.mark.parametrize(
    "keep_time", [False, pytest.param(True, marks=unless_windows("tells no time of a change"))]
)
def test_damaged_narrowed_weights_are_made_again(hipfire, overlay, keep_time):
    path, ids = overlay
    sound = path.read_bytes()
    assert "Narrowing" not in hipfire(*NARROWED).err
    damage(path, keep_time=keep_time)
    assert listed(hipfire)["flash-next:tiny+q4"]["state"] == "stale"
    assert hipfire(*NARROWED).json["token_ids"] == ids and path.read_bytes() == sound


def test_a_file_is_read_again_only_if_it_has_changed_or_after_a_day(hipfire, overlay, monkeypatch):
    def reads():
        read.clear()
        assert "Narrowing" not in hipfire(*NARROWED).err
        return len(read)

    (path, _), read, real = overlay, [], checksum._checksum
    monkeypatch.setattr(checksum, "_checksum", lambda path: read.append(path) or real(path))
    assert reads() == 1 and reads() == 0
    shutil.copy2(path, path.with_name("copy")).replace(path)
    assert reads() == 1
    monkeypatch.setattr(checksum, "_TRUSTED_NS", 0)
    assert reads() == reads() == 1


def test_a_file_without_a_checksum_gets_one_and_a_damaged_one_vouches_for_nothing(hipfire, overlay):
    path, ids = overlay
    checksum.record_path(path).unlink()
    assert "Narrowing" not in hipfire(*NARROWED).err
    for spoil in lambda: damage(path), lambda: damage(checksum.record_path(path), 8):
        spoil()
        outcome = hipfire(*NARROWED)
        assert "Narrowing" in outcome.err and outcome.json["token_ids"] == ids


def test_a_damaged_conversion_is_made_again(files, hub, tmp_path):  # noqa: F811
    path = resolve_model("owner/dense", tmp_path).model.path
    sound = path.read_bytes()
    hub.requests.clear()
    damage(path, 64)
    with pytest.raises(ModelError, match="is damaged"):
        resolve_model(path, tmp_path)
    assert resolve_model("owner/dense", tmp_path).model.path.read_bytes() == sound and hub.requests == []


@pytest.mark.parametrize("name", [LAST, SIDECAR])
@pytest.mark.usefixtures("links")
def test_a_download_that_was_written_to_is_checked(hipfire, total, name, monkeypatch):  # noqa: F811
    path = Path(hipfire("pull", REPO, "--json").json["path"]).parents[1] / name
    run = "run", "-m", REPO, "-n", 1, "-c", 64, "--raw", "abc"
    path.touch()
    assert hipfire(*run).status == 0
    with monkeypatch.context() as patch:
        patch.delattr(download, "_checksum")  # Once is enough.
        assert hipfire(*run).status == 0
    damage(path, 64)
    assert f"`hipfire pull {REPO}` repairs" in hipfire(*run).err
    assert hipfire("pull", REPO).status == hipfire(*run).status == 0


def as_xet_leaves_it(monkeypatch):
    """Moves the large files to the cache's shared store, under another hash, and goes offline."""
    root = Path(constants.HF_HUB_CACHE)
    for blob in list(root.glob(f"models--*/blobs/{'?' * 64}")):
        xet_hash = hashlib.sha256(blob.name.encode()).hexdigest()
        (shared := root / "blobs" / xet_hash[:2] / xet_hash).parent.mkdir(parents=True, exist_ok=True)
        blob.rename(shared)
        blob.symlink_to(os.path.relpath(shared, blob.parent))
    shutil.rmtree(*root.glob("models--*/.hipfire"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_gguf_that_came_through_xet_is_ready_unless_it_is_damaged(hipfire, total, monkeypatch):  # noqa: F811
    path = Path(hipfire("pull", REPO, "--json").json["path"])
    as_xet_leaves_it(monkeypatch)
    assert "is ready" in hipfire("pull", REPO).out
    damage(path, 64)
    assert "is damaged" in hipfire("pull", REPO).err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert "fetched again" in hipfire("pull", REPO).err and "again" not in hipfire("pull", REPO).err


def test_a_checkpoint_that_came_through_xet_is_converted(files, tmp_path, monkeypatch):  # noqa: F811
    _, first = pull_model("owner/dense", tmp_path / "first")
    as_xet_leaves_it(monkeypatch)
    assert resolve_model("owner/dense", tmp_path / "second").model.path.read_bytes() == first.read_bytes()

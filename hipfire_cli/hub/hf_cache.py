"""The Hugging Face cache: one repository's folder in it, and the record of what hipfire put there.

`snapshots/REVISION/NAME` links to `blobs/DIGEST`. Other tools share both, so hipfire deletes a path only if
the record lists it with its present modification time.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.files import exclusive, replacing

_PREFIX = "models--"
_RECORD = "downloads-v1.json"


def cached_repositories() -> list[str]:
    folders = sorted(_root().glob(f"{_PREFIX}*--*"))
    return [folder.name.removeprefix(_PREFIX).replace("--", "/", 1) for folder in folders]


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


class HubCache:
    """One repository's folder. Change it only inside `locked`."""

    def __init__(self, repository: str) -> None:
        self.folder = _root() / f"{_PREFIX}{repository.replace('/', '--')}"
        self._own = self.folder / ".hipfire"
        self._main = self.folder / "refs" / "main"

    def snapshots(self) -> list[Path]:
        """The folders of the downloaded revisions, newest first."""
        main = self._main.read_text(errors="replace") if self._main.is_file() else None
        folders = self.folder.glob("snapshots/*/")
        return sorted(folders, key=lambda folder: (folder.name == main, folder.stat().st_mtime), reverse=True)

    def snapshot(self, revision: str) -> Path:
        return self.folder / "snapshots" / revision

    def blob(self, digest: str) -> Path:
        return self.folder / "blobs" / digest

    def partial(self, name: str, digest: str) -> Path:
        """Where a download grows: on the blobs' disk, but where nothing takes it for a model."""
        return self._own / "partial" / digest / name

    def copies(self) -> dict[str, list[Path]]:
        """For each file name, its path in every revision, and its unfinished downloads."""
        copies: dict[str, list[Path]] = {}
        for folder in (*self.snapshots(), *self._own.glob("partial/*/")):
            for name in files_in(folder):
                copies.setdefault(name, []).append(folder / name)
        return copies

    def owns(self, path: Path) -> bool:
        """Whether hipfire wrote `path`, and nothing has replaced it since."""
        if not os.path.lexists(path):
            return False
        recorded = self._record().get(self._key(path))
        return path.is_relative_to(self._own) or recorded == path.lstat().st_mtime_ns

    @contextmanager
    def locked(self, when_busy: Callable[[], None]) -> Iterator[None]:
        try:
            with exclusive(_root() / ".locks" / self.folder.name / "hipfire.lock", when_busy):
                yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ModelError(
                f"cannot write to {self.folder}: {error.strerror}. HF_HOME chooses another folder"
            ) from error

    def drop_stale_partials(self, name: str, digest: str) -> None:
        """Delete unfinished downloads of earlier uploads of `name`, which can no longer be finished."""
        for folder in self._own.glob("partial/*/"):
            if folder.name != digest:
                (folder / name).unlink(missing_ok=True)

    def keep(self, partial: Path, digest: str) -> None:
        """Make a finished download a blob."""
        self._move(partial, self.blob(digest))

    def link(self, revision: str, name: str, digest: str) -> None:
        blob, path, link = self.blob(digest), self.snapshot(revision) / name, self._own / "link"
        self._own.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(os.path.relpath(blob, path.parent))
        except OSError:  # On a disk without links, such as exFAT, a snapshot holds the files themselves.
            link = blob if self.owns(blob) else Path(shutil.copyfile(blob, link))
        self._move(link, path)

    def set_main(self, revision: str) -> None:
        """Point `refs/main` at `revision`. Tools that work offline find a repository's files by it."""
        self._write(self._main, revision)
        _prune(self._own / "partial")

    def delete(self, paths: Iterable[Path]) -> int:
        """Delete those `paths` that are hipfire's, then its unlinked blobs. Returns the bytes freed."""
        freed = sum(_unlink(path) for path in paths if self.owns(path))
        linked = {path.readlink().name for path in self.folder.glob("snapshots/**/*") if path.is_symlink()}
        orphans = [blob for blob in self.folder.glob("blobs/*") if blob.name not in linked]
        freed += sum(_unlink(blob) for blob in orphans if self.owns(blob))
        _prune(self._own / "partial")
        for snapshot in self.snapshots():
            _prune(snapshot)
        if self._main.is_file() and not self.snapshot(self._main.read_text(errors="replace")).exists():
            self._main.unlink()  # The hub's client calls a repository with a dangling ref corrupt.
        if not self.copies() and not any(self.folder.glob("blobs/*")):
            (self._own / _RECORD).unlink(missing_ok=True)
            _prune(self.folder)
        return freed

    def _move(self, source: Path, target: Path) -> None:
        """Record `target` before moving it, so that a crash leaves no file of hipfire's unrecorded."""
        record = self._record() | {self._key(target): source.lstat().st_mtime_ns}
        self._write(self._own / _RECORD, json.dumps(record, indent=1))
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)

    def _write(self, path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(text)

    def _record(self) -> dict[str, int]:
        with suppress(OSError, TypeError, ValueError):
            return dict(json.loads((self._own / _RECORD).read_bytes()))
        return {}

    def _key(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _unlink(path: Path) -> int:
    size = 0 if path.is_symlink() else path.stat().st_size
    path.unlink()
    return size


def _prune(top: Path) -> None:
    """Remove the empty folders."""
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()

"""The Hugging Face cache: one repository's folder in it, and the record of what hipfire put there.

`snapshots/COMMIT/NAME` links to `blobs/DIGEST`. Other tools share both, so hipfire deletes a path only if
the record lists it with its present modification time. A second record says which files were fetched for a
revision other than `main`, so that updating one revision leaves the others alone. A third has the
later times at which a download still had its checksum.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MAIN
from hipfire_cli.system.files import exclusive, move, remove, replacing

_SHORTEST_COMMIT = 7
_CHECKED = "checked-v1.json"
_PINS = "pins-v1.json"
_PREFIX = "models--"
_RECORD = "downloads-v1.json"


def cached_repositories() -> list[str]:
    return list(map(_repository_of, sorted(_root().glob(f"{_PREFIX}*--*"))))


def repository_holding(path: Path) -> str | None:
    """The repository of a file in a snapshot."""
    for folder in path.absolute().parents:
        if folder.name == "snapshots" and folder.parent.name.startswith(_PREFIX):
            return _repository_of(folder.parent)
    return None


def _repository_of(folder: Path) -> str:
    return folder.name.removeprefix(_PREFIX).replace("--", "/", 1)


def files_in(folder: Path) -> list[str]:
    # `rglob` would fail on a folder that a finished download removes meanwhile.
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def digest_of(path: Path) -> str | None:
    """The name of the blob that a snapshot's file links to. That may link on, to a file named by Xet."""
    if path.is_symlink():
        return path.readlink().name if path.readlink().parent.name == "blobs" else None
    if path.is_file() and path.stat().st_nlink > 1:
        roots = [folder.parent for folder in path.parents if folder.name == "snapshots"]
        blobs = (blob for root in roots for blob in root.glob("blobs/*") if blob.is_file())
        return next((blob.name for blob in blobs if blob.samefile(path)), None)
    return None


class HubCache:
    """One repository's folder. Change it only inside `locked`."""

    def __init__(self, repository: str) -> None:
        self.folder = _root() / f"{_PREFIX}{repository.replace('/', '--')}"
        self._own = self.folder / ".hipfire"

    def snapshots(self, revision: str = MAIN) -> list[Path]:
        """The folders of the downloaded commits: that of `revision`, then the newest first."""
        folders = self.folder.glob("snapshots/*/")
        return sorted(
            folders, key=lambda folder: (self.is_at(folder, revision), folder.stat().st_mtime), reverse=True
        )

    def is_at(self, snapshot: Path, revision: str) -> bool:
        """Whether `revision` is its commit, or was when the hub was last asked."""
        if (ref := self.folder / "refs" / revision).is_file():
            return snapshot.name == ref.read_text(errors="replace")
        return len(revision) >= _SHORTEST_COMMIT and snapshot.name.startswith(revision)

    def contents(self, revision: str) -> Iterator[tuple[Path, list[str]]]:
        """Each snapshot, with the names of the files in it that can serve for `revision`."""
        for snapshot in self.snapshots(revision):
            is_exact = revision != MAIN and self.is_at(snapshot, revision)  # whoever fetched it
            yield snapshot, files_in(snapshot) if is_exact else self._held(snapshot, revision)

    def revisions(self) -> set[str]:
        return {MAIN, *(revision for holders in self._pins().values() for revision in holders)}

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, digest: str) -> Path:
        return self.folder / "blobs" / digest

    def partial(self, name: str, digest: str) -> Path:
        """Where a download grows: on the blobs' disk, but where nothing takes it for a model."""
        return self._own / "partial" / digest / name

    def copies(self, revision: str | None = None) -> dict[str, list[Path]]:
        """For each file name, its path in every snapshot, and its unfinished downloads.

        With `revision`, only those that were fetched for it.
        """
        copies: dict[str, list[Path]] = {}
        for folder in (*self.snapshots(), *self._own.glob("partial/*/")):
            for name in self._held(folder, revision) if revision else files_in(folder):
                copies.setdefault(name, []).append(folder / name)
        return copies

    def hold(self, path: Path, revision: str) -> None:
        """Record that `path`, which need not exist yet, is wanted for `revision`."""
        pins = self._pins()
        holders = pins.get(self._key(path), [MAIN]) if os.path.lexists(path) else []
        self._set_pins(pins | {self._key(path): sorted({*holders, revision})})

    def release(self, paths: Iterable[Path], revision: str) -> list[Path]:
        """Returns those of `paths` that no other revision wants."""
        pins, unwanted = self._pins(), []
        for path in paths:
            if others := [holder for holder in pins.get(self._key(path), [MAIN]) if holder != revision]:
                pins[self._key(path)] = others
            else:
                unwanted.append(path)
        self._set_pins(pins)
        return unwanted

    def owns(self, path: Path) -> bool:
        """Whether hipfire wrote `path`, and nothing has replaced it since."""
        if not os.path.lexists(path):
            return False
        recorded = self._load(_RECORD).get(self._key(path))
        return path.is_relative_to(self._own) or recorded == path.lstat().st_mtime_ns

    def has_changed(self, path: Path) -> bool:
        """Whether the blob of a snapshot's file was written to since hipfire fetched it, or checked it."""
        if not (digest := digest_of(path)) or not path.exists():
            return False
        key, modified = self._key(self.blob(digest)), path.stat().st_mtime_ns
        fetched = self._load(_RECORD).get(key)
        return isinstance(fetched, int) and fetched < modified != self._load(_CHECKED).get(key)

    def note_checked(self, path: Path) -> None:
        """Needs no lock: an entry that is lost only costs another check."""
        entry = {self._key(self.blob(digest_of(path) or "")): path.stat().st_mtime_ns}
        with suppress(OSError):
            self._write(self._own / _CHECKED, json.dumps(self._load(_CHECKED) | entry, indent=1))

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

    def drop_stale_partials(self, name: str, digest: str, revision: str) -> None:
        """Delete unfinished downloads of earlier uploads of `name`, which will never be finished."""
        others = [folder / name for folder in self._own.glob("partial/*/") if folder.name != digest]
        for path in self.release(others, revision):
            path.unlink(missing_ok=True)

    def begin(self, partial: Path, revision: str) -> None:
        """Start a download. The hub's client calls a repository without `snapshots` corrupt."""
        for folder in (self.folder / "snapshots", partial.parent):
            folder.mkdir(parents=True, exist_ok=True)
        self.hold(partial, revision)
        partial.touch()

    def keep(self, partial: Path, digest: str) -> None:
        """Make a finished download a blob."""
        self._move(partial, self.blob(digest))

    def link(self, commit: str, name: str, digest: str) -> None:
        from huggingface_hub import constants

        blob, path, link = self.blob(digest), self.snapshot(commit) / name, self._own / "link"
        self._own.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        if not constants.HF_HUB_DISABLE_SYMLINKS:
            with suppress(OSError):
                link.symlink_to(os.path.relpath(blob, path.parent))
            with suppress(OSError):  # Outside Developer Mode, Windows allows only this kind.
                if not link.is_symlink():
                    link.hardlink_to(blob)
        if not os.path.lexists(link):  # Without links, as on exFAT, a snapshot holds the files themselves.
            is_spare = self.owns(blob) and blob.name not in self._linked_blobs()
            link = blob if is_spare else Path(shutil.copyfile(blob, link))
        self._move(link, path)

    def set_ref(self, revision: str, commit: str) -> None:
        """Tools that work offline find the files of a branch or a tag by this."""
        if not self.is_at(self.snapshot(commit), revision):
            self._write(self.folder / "refs" / revision, commit)
        _prune(self._own / "partial")

    def delete(self, paths: Iterable[Path]) -> int:
        """Delete those `paths` that are hipfire's, then its unlinked blobs. Returns the bytes freed."""
        freed = sum(_unlink(path) for path in paths if self.owns(path))
        linked = self._linked_blobs()
        orphans = [blob for blob in self.folder.glob("blobs/*") if blob.name not in linked]
        freed += sum(_unlink(blob) for blob in orphans if self.owns(blob))
        _prune(self._own / "partial")
        for snapshot in self.snapshots():
            _prune(snapshot)
        for ref in self.folder.glob("refs/**/*"):
            if ref.is_file() and not self.snapshot(ref.read_text(errors="replace")).exists():
                ref.unlink()  # The hub's client calls a repository with a dangling ref corrupt.
        self._set_pins(self._pins())
        if not self.copies() and not any(self.folder.glob("blobs/*")):
            shutil.rmtree(self._own, ignore_errors=True)
            _prune(self.folder)
            if self.folder.exists():
                (self.folder / "snapshots").mkdir(exist_ok=True)
        return freed

    def _linked_blobs(self) -> set[str]:
        return {
            path.readlink().name if path.is_symlink() else digest_of(path) or ""
            for path in self.folder.glob("snapshots/**/*")
        }

    def _held(self, folder: Path, revision: str) -> list[str]:
        pins = self._pins()
        return [name for name in files_in(folder) if revision in pins.get(self._key(folder / name), [MAIN])]

    def _pins(self) -> dict[str, list[str]]:
        """The revisions that want each file, where that is not `main` alone."""
        return {
            key: list(map(str, holders))
            for key, holders in self._load(_PINS).items()
            if isinstance(holders, list) and os.path.lexists(self.folder / key)
        }

    def _set_pins(self, pins: dict[str, list[str]]) -> None:
        pins = {key: holders for key, holders in pins.items() if holders != [MAIN]}
        if pins != self._load(_PINS):
            self._write(self._own / _PINS, json.dumps(pins, indent=1))

    def _move(self, source: Path, target: Path) -> None:
        """Record `target` before moving it, so that a crash leaves no file of hipfire's unrecorded."""
        record = self._load(_RECORD) | {self._key(target): source.lstat().st_mtime_ns}
        self._write(self._own / _RECORD, json.dumps(record, indent=1))
        target.parent.mkdir(parents=True, exist_ok=True)
        move(source, target)

    def _write(self, path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(text)

    def _load(self, record: str) -> dict[str, Any]:
        with suppress(OSError, TypeError, ValueError):
            return dict(json.loads((self._own / record).read_bytes()))
        return {}

    def _key(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _unlink(path: Path) -> int:
    size = 0 if path.is_symlink() or path.stat().st_nlink > 1 else path.stat().st_size
    remove(path)
    return size


def _prune(top: Path) -> None:
    """Remove the empty folders."""
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()

"""The prefix cache's folder on disk: a file for each conversation, which outlives the process.

A file is a NumPy archive, whose ZIP checksums cover every byte that is read. Its `header` is JSON with the
`format`, the `key` of the model, the `build` of hipfire, a digest of the `scope`, and for the sequence and
each follower, the numbers of its snapshot. Their arrays are
`N/tokens`, `N/cache`, `N/taps` and `N/state/POSITION`.

A file of another build is stale, since its state may not have the bits that this one would compute. So is
one in format 1, which names no build and may hold what decode read. A stale file's tokens serve only to tell
which conversation replaces it.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

import hipfire_cli
from hipfire_cli.backends.base import Backend
from hipfire_cli.errors import UsageError
from hipfire_cli.kernel_files import CPU_FOLDER, FOLDER
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.reporter import format_size
from hipfire_cli.runtime.snapshot import Checkpoint, Outline, Snapshot
from hipfire_cli.system.files import is_own, remove_if_abandoned, replacing

FORMAT = 2
SUFFIX = ".prefix"
_NAME = "[0-9a-f]" * 16 + SUFFIX  # Nothing else in the folder is read or removed.
_MOST_NOTES = 8


class _Foreign(Exception):
    """Why a sound file cannot be used."""


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--cache-dir {folder} cannot be made a folder: {error.strerror}.") from None
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise UsageError(f"--cache-dir {folder} is not yours to read and write.")


def build_digest(backends: Iterable[Backend]) -> str:
    """A digest of the code that decides a state's bits: these devices' kernels, and hipfire's own source."""
    folders = {FOLDER / (CPU_FOLDER if backend.kind == "cpu" else backend.target) for backend in backends}
    kernels = [path for folder in folders for path in folder.glob("*") if path.is_file()]
    digest = hashlib.sha256()
    for path in sorted([*kernels, *Path(hipfire_cli.__file__).parent.rglob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class PrefixFiles:
    """Processes may share a folder. Files are written on a thread, and the least recently used go first.

    `key` stands for the model, the devices and the settings that a state depends on, and `build` for the
    code. `layouts` are the sequence's and its followers'.
    """

    def __init__(
        self,
        folder: Path,
        most_bytes: int,
        key: str,
        build: str,
        layouts: list[StateLayout],
        note: Callable[[str], None],
    ) -> None:
        prepare_folder(folder)
        self._folder, self._most_bytes, self._layouts, self._note = folder, most_bytes, layouts, note
        self._key = {"model": key, "layouts": [[layout.state_bytes, layout.strips] for layout in layouts]}
        self._heading = {"format": FORMAT, "key": self._key, "build": build}
        self._outlines: dict[Path, Outline | None] = {}  # None for a file that is ignored
        self._writer = ThreadPoolExecutor(1, "prefixes")
        self._writing: Future[None] | None = None
        self._noted: set[str] = set()
        self._trim(0)
        self.outlines()

    def outlines(self) -> dict[Path, Outline]:
        """The outlines of this model's files. A name is never used twice, so each is read once."""
        self._outlines = {
            path: self._outlines[path] if path in self._outlines else self._read_outline(path)
            for path in self._folder.glob(_NAME)
        }
        return {path: outline for path, outline in self._outlines.items() if outline}

    def load(self, path: Path, limit: int) -> Snapshot | None:
        """A file's snapshot up to `limit`, unless it turns out to be damaged or gone."""
        try:
            with self._open(path) as archive:
                parts = enumerate(zip(self._header(archive)["sequences"], self._layouts, strict=True))
                leader, *followers = (_read_snapshot(archive, at, *part, limit) for at, part in parts)
            os.utime(path)
        except Exception as error:
            self._ignore(path, error)
            return None
        return replace(leader, followers=tuple(followers)).until(limit)

    @property
    def busy(self) -> bool:
        return bool(self._writing and not self._writing.done())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def save(self, snapshot: Snapshot) -> None:
        """Starts to write it, once the last is written. It then replaces the files that it continues."""
        self.wait()
        older = [
            path
            for path, old in self.outlines().items()
            if old.is_continued_by(snapshot.tokens, snapshot.scope)
        ]
        self._writing = self._writer.submit(self._write, snapshot, older)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, snapshot: Snapshot, older: list[Path]) -> None:
        arrays = _arrays(snapshot, self._heading)
        size = sum(array.nbytes + 512 for array in arrays.values())  # with each member's headers
        if size > self._most_bytes:
            self._say(
                f"A conversation is over --cache-disk, {format_size(self._most_bytes)}, so it is not saved."
            )
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # if it was cleared away meanwhile
            self._trim(size, sparing=older)
            path = self._folder / f"{secrets.token_hex(8)}{SUFFIX}"
            with replacing(path, 0o600) as partial, partial.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            for old in older:
                old.unlink(missing_ok=True)
        except OSError as error:
            self._say(f"A conversation could not be saved in {self._folder}: {error.strerror}.")

    def _trim(self, wanted: int, sparing: list[Path] | None = None) -> None:
        """Makes room for `wanted` bytes. What is being replaced goes last, so that a crash loses nothing."""
        for partial in self._folder.glob(f".{_NAME}.*.partial"):
            remove_if_abandoned(partial)
        files = []
        for path in self._folder.glob(_NAME):
            with suppress(OSError):
                status = path.stat()
                files.append((path in (sparing or ()), status.st_mtime_ns, status.st_size, path))
        excess = wanted + sum(size for _, _, size, _ in files) - self._most_bytes
        for _, _, size, path in sorted(files):
            if excess > 0:
                with suppress(OSError):
                    path.unlink()
                    excess -= size

    def _open(self, path: Path) -> ZipFile:
        if not is_own(path):
            raise _Foreign("belong to another user")
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("not a file")
        return ZipFile(path)

    def _header(self, archive: ZipFile) -> Any:
        header = json.loads(_array(archive, "header", np.uint8).tobytes())
        if header["format"] not in range(1, FORMAT + 1):
            raise _Foreign("are in a format that this version of hipfire does not know")
        if header["key"]["model"] != self._key["model"]:
            raise _Foreign("were saved with another model, drafter, device or state type")
        return header

    def _read_outline(self, path: Path) -> Outline | None:
        try:
            with self._open(path) as archive:
                header = self._header(archive)
                part = header["sequences"][0]
                stops = (
                    None if part["checkpoints"] is None else tuple(int(at) for at, _ in part["checkpoints"])
                )
                if any(header.get(name) != ours for name, ours in self._heading.items()):
                    stops = ()  # It is stale, so no prompt can go on from it.
                tokens = _array(archive, "0/tokens", np.int32)
                return Outline(
                    tokens,
                    int(part["position"]),
                    stops,
                    frozenset(part["boundaries"]),
                    header.get("scope", ""),
                )
        except Exception as error:  # A damaged archive can fail in a dozen ways.
            self._ignore(path, error)
            return None

    def _ignore(self, path: Path, error: Exception) -> None:
        self._outlines[path] = None
        if isinstance(error, _Foreign):
            self._say(f"Ignoring the entries in {self._folder} that {error}.")
        elif not isinstance(error, FileNotFoundError):
            cause = (
                f"cannot be read ({error.strerror})" if isinstance(error, PermissionError) else "is damaged"
            )
            self._say(f"Ignoring the cached prefix {path}: it {cause}.")

    def _say(self, message: str) -> None:
        if message not in self._noted and len(self._noted) < _MOST_NOTES:
            self._noted.add(message)
            self._note(message)


def _arrays(snapshot: Snapshot, heading: dict[str, object]) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {}
    sequences = []
    for index, part in enumerate((snapshot, *snapshot.followers)):
        arrays |= {f"{index}/tokens": part.tokens, f"{index}/cache": part.cache, f"{index}/taps": part.taps}
        arrays |= {f"{index}/state/{each.position}": each.state for each in part.checkpoints or ()}
        sequences.append(
            {
                "position": part.position,
                "prefilled": part.prefilled,
                "checkpoints": part.checkpoints and [(c.position, c.earliest) for c in part.checkpoints],
                "boundaries": sorted(part.boundaries),
                "tapped_from": part.tapped_from,
            }
        )
    header = json.dumps({**heading, "scope": snapshot.scope, "sequences": sequences}).encode()
    return {"header": np.frombuffer(header, np.uint8), **arrays}


def _read_snapshot(archive: ZipFile, index: int, part: Any, layout: StateLayout, limit: int) -> Snapshot:
    """States past `limit` stay unread."""
    checkpoints = tuple(
        Checkpoint(at, earliest, _array(archive, f"{index}/state/{at}", np.uint8, layout.state_bytes))
        for at, earliest in part["checkpoints"] or ()
        if at <= limit
    )
    return Snapshot(
        _array(archive, f"{index}/tokens", np.int32),
        part["position"],
        part["prefilled"],
        checkpoints if layout.state_bytes else None,
        _array(archive, f"{index}/cache", np.uint8, layout.cache_bytes(part["position"])),
        frozenset(part["boundaries"]),
        _array(archive, f"{index}/taps", np.uint8),
        part["tapped_from"],
    )


def _array(archive: ZipFile, name: str, dtype: type, length: int | None = None) -> NDArray[Any]:
    """A member's checksum is only checked at its end, which a damaged length would never reach."""
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member)
        if (
            member.read(1)
            or array.dtype != dtype
            or array.shape != (len(array) if length is None else length,)
        ):
            raise ValueError(f"{name} has the wrong size")
    return array

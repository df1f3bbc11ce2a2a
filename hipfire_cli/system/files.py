"""Files: the one way to replace one without loss, locks, reads at an offset, and room on the disk."""

import errno
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import format_size

if sys.platform == "win32":
    from hipfire_cli.system.windows import files as native
else:
    from hipfire_cli.system.posix import files as native

open_shared, open_for_random_reads = native.open_shared, native.open_for_random_reads
read_at, map_start, handle_of = native.read_at, native.map_start, native.handle_of
drop_from_cache, remove, is_own = native.drop_from_cache, native.remove, native.is_own
is_plain_name = native.is_plain_name

PRIVATE = 0o600  # the mode of a file that holds a user's text, or what follows from it
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TAG_DIGITS = 8
_LONGEST_STEM = 200  # bytes, which leaves room for the tag in a name of 255


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty file to write, which becomes `path` once the block has ended and it is on disk.

    If anything fails, `path` is as it was. A link's target is replaced, and keeps its permissions.
    A new file has `mode`, less the umask.
    A pipe, device or open descriptor cannot be replaced, so it is yielded itself.
    The file's name ends in `.partial`: open it for a writer that adds a suffix, such as `np.save`.
    """
    exists = path.exists()
    if exists and native.is_stream(path):
        yield path
        return
    if exists and not os.access(path, os.W_OK):  # a rename would not mind, but its owner meant it to stay
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    target = path.resolve()
    remove_leftovers(target)
    try:
        partial, descriptor = _claim(target, mode, target if exists else None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with writing(path):
            yield partial
            os.fsync(descriptor)
        move(partial, target)
    finally:
        with suppress(OSError):  # Then it is a leftover.
            partial.unlink()
        os.close(descriptor)
    with suppress(OSError):  # so that the rename outlasts a power cut, on the disks that can
        native.sync_folder(target.parent)


def move(source: Path, target: Path) -> None:
    """Renames a file over any other, even one that is in use."""
    native.replace(source, target, _new_partial(target))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in an error for want of room, which the system gives without a name."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and not error.filename:
            error.filename = str(path)
        raise


def scratch_folder() -> AbstractContextManager[str]:
    """A temporary folder. On Windows a file that is still open can keep it from going, which is no error."""
    import tempfile

    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def make_private_file(path: Path) -> None:
    """Makes an empty file that only its owner can open, unless there is one."""
    with suppress(FileExistsError):
        os.close(native.create_locked(path, PRIVATE, None))


def make_private_folder(path: Path) -> None:
    """Makes a folder that only its owner can open, or closes the one that is there."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some disks have no permissions
        native.close_folder(path)


def unfinished(path: Path) -> list[Path]:
    """The files that `replacing(path)` is writing, or was when its process was killed."""
    return sorted(path.parent.glob(f"{glob.escape(_stem(path))}.{'[0-9a-f]' * _TAG_DIGITS}.partial"))


def remove_leftovers(path: Path) -> None:
    """Delete those of `unfinished(path)` that nobody is writing. A writer's lock dies with it."""
    for partial in unfinished(path):
        remove_if_abandoned(partial)


def remove_if_abandoned(partial: Path) -> None:
    with suppress(OSError):
        native.remove_unless_locked(partial)


def _claim(target: Path, mode: int, like: Path | None) -> tuple[Path, int]:
    """A new, locked file beside `target`."""
    while True:
        descriptor = native.create_locked(partial := _new_partial(target), mode, like)
        if partial.exists():  # or another process tidied it away before it was locked
            return partial, descriptor
        os.close(descriptor)


def _new_partial(target: Path) -> Path:
    return target.with_name(f"{_stem(target)}.{secrets.token_hex(_TAG_DIGITS // 2)}.partial")


def _stem(path: Path) -> str:
    return "." + os.fsencode(path.name)[:_LONGEST_STEM].decode(errors="ignore")


def show_start(source: Path, target: Path, nbytes: int) -> None:
    """Makes at least the first `nbytes` of a file appear at `target`: by a link, or if need be by a copy."""
    with suppress(OSError):
        target.symlink_to(source.absolute())
    if not target.exists():
        with source.open("rb") as file:
            target.write_bytes(file.read(nbytes))


@contextmanager
def exclusive(path: Path, when_busy: Callable[[], None]) -> Iterator[None]:
    """A file lock. If another process has it, call `when_busy`, and wait unless that raises."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        when_busy()
        held = lock.acquire()
    with held:
        yield


def disk_size(paths: Iterable[Path]) -> int:
    """A file counts once, however many links of either kind lead to it."""
    found = {path: path.stat() for path in map(Path.resolve, paths) if path.exists()}
    sizes = {
        (each.st_dev, each.st_ino) if each.st_nlink > 1 else path: each.st_size
        for path, each in found.items()
    }
    return sum(sizes.values())


def require_space(folder: Path, size: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise ModelError(
            f"{folder} has {format_size(free)} free, but the model needs {format_size(size)}. "
            "`hipfire list` and `hipfire rm` help to make room"
        )

"""Files: the one way to replace one without loss, locks, reads at an offset, and room on the disk."""

import errno
import fcntl
import glob
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import format_size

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
    old = None
    with suppress(FileNotFoundError):
        old = path.stat()
    if old and (not stat.S_ISREG(old.st_mode) or _is_descriptor(path)):
        yield path
        return
    if old and not os.access(path, os.W_OK):  # a rename would not mind, but its owner meant it to stay
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    target = path.resolve()
    remove_leftovers(target)
    try:
        partial, descriptor = _claim(target, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        if old:
            with suppress(OSError):  # only root may give a file away
                os.fchown(descriptor, old.st_uid, old.st_gid)
            with suppress(OSError):  # some disks have no permissions
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        with writing(path):
            yield partial
            os.fsync(descriptor)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
        os.close(descriptor)
    _sync_folder(target.parent)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in an error for want of room, which the system gives without a name."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and not error.filename:
            error.filename = str(path)
        raise


def make_private_folder(path: Path) -> None:
    """Makes a folder that only its owner can open, or closes the one that is there."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some disks have no permissions
        path.chmod(0o700)


def unfinished(path: Path) -> list[Path]:
    """The files that `replacing(path)` is writing, or was when its process was killed."""
    return sorted(path.parent.glob(f"{glob.escape(_stem(path))}.{'[0-9a-f]' * _TAG_DIGITS}.partial"))


def remove_leftovers(path: Path) -> None:
    """Delete those of `unfinished(path)` that nobody is writing. A writer's lock dies with it."""
    for partial in unfinished(path):
        remove_if_abandoned(partial)


def remove_if_abandoned(partial: Path) -> None:
    with suppress(OSError), partial.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        partial.unlink()


def _claim(target: Path, mode: int) -> tuple[Path, int]:
    """A new, locked file beside `target`."""
    while True:
        partial = target.with_name(f"{_stem(target)}.{secrets.token_hex(_TAG_DIGITS // 2)}.partial")
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with suppress(OSError):  # on a disk without locks, nothing is taken for a leftover either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if partial.exists():  # or another process tidied it away before it was locked
            return partial, descriptor
        os.close(descriptor)


def _stem(path: Path) -> str:
    return "." + os.fsencode(path.name)[:_LONGEST_STEM].decode(errors="ignore")


def _is_descriptor(path: Path) -> bool:
    """Whether it leads through /dev/fd, as /dev/stdout does. The opener would keep the old file."""
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return True


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, on the disks that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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


def open_for_random_reads(path: Path) -> IO[bytes]:
    """Opens a file of which the system should read only what is asked."""
    file = path.open("rb", buffering=0)
    with suppress(OSError):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    return file


def read_at(file: IO[bytes], target: bytearray | memoryview, offset: int) -> int:
    """Fills `target` from that offset, and returns how many bytes there were. Threads may share the file."""
    return os.preadv(file.fileno(), [target], offset)


def drop_from_cache(file: IO[bytes], offset: int, length: int) -> None:
    os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def is_own(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def disk_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in set(map(Path.resolve, paths)) if path.exists())


def require_space(folder: Path, size: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise ModelError(
            f"{folder} has {format_size(free)} free, but the model needs {format_size(size)}. "
            "`hipfire list` and `hipfire rm` help to make room"
        )

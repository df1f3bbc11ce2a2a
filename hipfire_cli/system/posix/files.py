"""Files: locks, permissions, and reads at an offset."""

import fcntl
import mmap
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

assert sys.platform != "win32"


def create_locked(path: Path, mode: int, like: Path | None) -> int:
    """The descriptor of a new file, with `mode` or another file's permissions. Closing it unlocks it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with suppress(OSError):  # on a disk without locks, nothing is taken for a leftover either
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    if like:
        with suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, like.stat().st_uid, like.stat().st_gid)
        with suppress(OSError):  # some disks have no permissions
            os.fchmod(descriptor, stat.S_IMODE(like.stat().st_mode))
    return descriptor


def remove_unless_locked(path: Path) -> None:
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def replace(source: Path, target: Path, aside: Path) -> None:
    """Processes that have the old `target` open keep it. Only Windows needs a place to put it `aside`."""
    source.replace(target)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_plain_name(name: str) -> bool:
    """Whether `name`, which has no slash, is taken for one file's name and nothing else."""
    return "\0" not in name


def is_stream(path: Path) -> bool:
    """Whether it is no file, or leads through /dev/fd, as /dev/stdout does."""
    if not path.is_file():
        return True
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return True


def close_folder(path: Path) -> None:
    path.chmod(0o700)


def is_own(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def open_shared(path: Path) -> IO[bytes]:
    """Opens a file to read, without keeping others from renaming or replacing it."""
    return path.open("rb", buffering=0)


def open_for_random_reads(path: Path) -> IO[bytes]:
    """As `open_shared`, for `read_at` alone. The system reads only what is asked."""
    file = open_shared(path)
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    return file


def map_start(file: IO[bytes], nbytes: int) -> mmap.mmap:
    """At least the first `nbytes` of a file that may be deleted while they are in use."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def handle_of(file: IO[bytes]) -> int:
    """What native code knows the file by."""
    return file.fileno()


def read_at(file: IO[bytes], target: bytearray | memoryview, offset: int) -> int:
    """Fills `target` from that offset, and returns how many bytes there were. Threads may share the file."""
    return os.preadv(file.fileno(), [target], offset)


def drop_from_cache(file: IO[bytes], offset: int, length: int) -> None:
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)

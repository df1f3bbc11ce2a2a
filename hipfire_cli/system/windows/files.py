"""Files: locks, permissions, and reads at an offset. One that is open or mapped may refuse to go."""

import ctypes
import errno
import gc
import mmap
import msvcrt
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes.wintypes import DWORD, HANDLE
from pathlib import Path
from typing import IO

from hipfire_cli.system.windows import api

assert sys.platform == "win32"

_READ, _WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 7, 1, 3
_OVERLAPPED, _RANDOM_ACCESS, _DELETE_ON_CLOSE, _LINK_ITSELF = 0x40000000, 0x10000000, 0x04000000, 0x200000
_END_OF_FILE, _PENDING, _LONGEST_READ = 38, 997, 0x7FFFF000
_ADMINISTRATORS = "S-1-5-32-544"  # who own what an elevated process makes
_SPECIAL_NAME = re.compile(
    r'(?i)[\0-\x1f<>:"\\|?*]|[. ]$|^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\.|$)'
)
_PATIENCE_S = 2.0  # for a virus scanner, or for a resident model that is on its way out


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", ctypes.c_uint64 * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


def _open(
    path: Path, access: int, how: int, flags: int = 0, *, share: int = _SHARE_ALL, permissions: object = None
) -> int:
    attributes = ctypes.byref(api.SecurityAttributes(permissions))
    try:
        return api.call("CreateFileW", str(path), access, share, attributes, how, flags, None)
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or 0), str(path)) from None


def create_locked(path: Path, mode: int, like: Path | None) -> int:
    """An open handle is lock enough. A `mode` that admits no others gives a file for its owner alone."""
    permissions: object = None if mode & 0o077 else api.for_owner_alone()
    if like:
        with suppress(OSError):  # some disks have no permissions
            permissions = api.descriptor_of(like, api.PERMISSIONS)
    return msvcrt.open_osfhandle(_open(path, _WRITE, _CREATE_NEW, permissions=permissions), os.O_NOINHERIT)


def remove_unless_locked(path: Path) -> None:
    flags = _DELETE_ON_CLOSE | _LINK_ITSELF
    api.call("CloseHandle", _open(path, _READ | _DELETE, _OPEN_EXISTING, flags, share=0))


def _insisting(change: Callable[[], object], path: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            change()
            return
        except PermissionError:
            if time.monotonic() > deadline:
                reason = "It is in use or protected. If a model holds it, `hipfire stop` frees it"
                raise PermissionError(errno.EACCES, reason, str(path)) from None
        gc.collect()  # This process may hold a mapping that it has finished with.
        time.sleep(0.05)


def replace(source: Path, target: Path, aside: Path) -> None:
    """A `target` that others have open cannot be replaced, but can be renamed."""

    def change() -> None:
        try:
            source.replace(target)
        except PermissionError:
            if not target.is_file():
                raise
            target.rename(aside)
            try:
                source.rename(target)
            except BaseException:
                aside.rename(target)
                raise
            with suppress(OSError):
                remove_unless_locked(aside)

    _insisting(change, target)


def remove(path: Path) -> None:
    """`unlink` may report success for an open file, which then stays until it is closed."""
    with suppress(FileNotFoundError):
        _insisting(lambda: remove_unless_locked(path), path)


def sync_folder(folder: Path) -> None:
    """NTFS journals its renames."""


def is_plain_name(name: str) -> bool:
    """Others lead to another folder, drive or device, or are refused or changed."""
    return not _SPECIAL_NAME.search(name)


def is_stream(path: Path) -> bool:
    return not path.is_file()


def close_folder(path: Path) -> None:
    api.call("SetFileSecurityW", str(path), api.PERMISSIONS, api.for_owner_alone(inherited=True))


def is_own(path: Path) -> bool:
    return api.owner_of(path) in (api.own_user(), _ADMINISTRATORS)


def _reader(path: Path, flags: int) -> IO[bytes]:
    def opener(*_: object) -> int:
        return msvcrt.open_osfhandle(_open(path, _READ, _OPEN_EXISTING, flags), os.O_RDONLY | os.O_NOINHERIT)

    return open(path, "rb", buffering=0, opener=opener)


def open_shared(path: Path) -> IO[bytes]:
    return _reader(path, 0)


def open_for_random_reads(path: Path) -> IO[bytes]:
    """Unless a file is overlapped, threads must take turns to read it."""
    return _reader(path, _OVERLAPPED | _RANDOM_ACCESS)


def map_start(file: IO[bytes], nbytes: int) -> mmap.mmap:
    """A copy, since a mapped file cannot be deleted."""
    copy = mmap.mmap(-1, min(os.fstat(file.fileno()).st_size, nbytes))
    read_at(file, memoryview(copy), 0)
    return copy


def handle_of(file: IO[bytes]) -> int:
    return msvcrt.get_osfhandle(file.fileno())


def read_at(file: IO[bytes], target: bytearray | memoryview, offset: int) -> int:
    handle, count, size = handle_of(file), DWORD(), min(memoryview(target).nbytes, _LONGEST_READ)
    with api.closing(api.call("CreateEventW", None, True, False, None)) as event:
        place = ctypes.byref(_Overlapped(offset=offset, event=event))
        try:
            try:
                api.call("ReadFile", handle, (ctypes.c_char * size).from_buffer(target), size, None, place)
            except OSError as error:
                if error.winerror != _PENDING:
                    raise
            api.call("GetOverlappedResult", handle, place, count, True)
        except OSError as error:
            if error.winerror != _END_OF_FILE:
                raise
    return count.value


def drop_from_cache(file: IO[bytes], offset: int, length: int) -> None:
    """Windows has no such call, and gives its cache up when memory is wanted."""

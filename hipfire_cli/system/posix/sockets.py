"""Unix sockets in a private folder."""

import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from hipfire_cli.errors import HipfireError

assert sys.platform != "win32"

_LONGEST_ADDRESS = 103  # bytes, on any system
_SHARED_FOLDER = "/tmp"


def private_folder(*, create: bool = False) -> Path:
    """The folder for sockets. Their messages are trusted, so nobody else may reach or replace one."""
    # After su or in a container, it may be another's, or gone.
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    is_usable = runtime.startswith("/") and os.access(f"{runtime}/", os.W_OK | os.X_OK)
    path = Path(runtime if is_usable else _SHARED_FOLDER) / f"hipfire-{os.geteuid()}"
    if create:
        path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise HipfireError(
            f"{path} must be a folder that only you can open, since resident models listen there. "
            "Remove it, or set XDG_RUNTIME_DIR to a folder of your own."
        )
    return path


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket's address. A long one is reached through its open folder."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Listener:
    """Listens at `path`, in place of whatever did before."""

    def __init__(self, path: Path) -> None:
        self._path, self._socket = path, socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        with _address(path) as address:
            self._socket.bind(address)
        path.chmod(0o600)
        self._bound = path.stat()
        self._socket.listen(socket.SOMAXCONN)

    def accept(self) -> Connection:
        return Connection(self._socket.accept()[0].detach())

    def withdraw(self) -> None:
        """Removes its path, unless that is a successor's by now."""
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), self._bound):
                self._path.unlink()


def connect(path: Path) -> tuple[Connection, int] | None:
    """A connection and the listener's process id, or None if nobody listens there."""
    with socket.socket(socket.AF_UNIX) as client:
        try:
            with _address(path) as address:
                client.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        pid, _, _ = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return Connection(client.detach()), pid

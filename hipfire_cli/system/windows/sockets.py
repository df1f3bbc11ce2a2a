"""Named pipes in place of Unix sockets. A file at a socket's path holds its pipe's name, which is random."""

import _winapi
import ctypes
import multiprocessing.connection
import os
import secrets
import sys
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import cast

from hipfire_cli.errors import HipfireError
from hipfire_cli.system.windows import api, files

assert sys.platform == "win32"

_PREFIX = "\\\\.\\pipe\\hipfire-"
_REJECT_REMOTE_CLIENTS, _BUFFER_BYTES = 8, 1 << 16
_BACKLOG = 32  # callers that can connect while the listener is busy


def private_folder(*, create: bool = False) -> Path:
    path = Path(os.environ.get("LOCALAPPDATA") or Path.home()) / "hipfire-sockets"
    if create and not path.exists():
        path.mkdir(parents=True, exist_ok=True)
        files.close_folder(path)
    if not files.is_own(path):
        raise HipfireError(
            f"{path} must be a folder of your own, since resident models are found there. Remove it."
        )
    return path


class Listener:
    def __init__(self, path: Path) -> None:
        self._path, self._name = path, secrets.token_hex(16)
        self._waiting: dict[int, tuple[int, _winapi.Overlapped]] = {}  # by the event that a caller sets
        for index in range(_BACKLOG):
            self._add(0 if index else _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE)
        written = path.with_suffix(f".{self._name}")
        with os.fdopen(files.create_locked(written, 0o600, None), "wb") as file:
            file.write(self._name.encode())
        files.replace(written, path, written.with_suffix(".old"))

    def _add(self, flags: int = 0) -> None:
        attributes = api.SecurityAttributes(api.for_owner_alone())
        pipe = _winapi.CreateNamedPipe(
            _PREFIX + self._name,
            _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_OVERLAPPED | flags,
            _winapi.PIPE_TYPE_MESSAGE | _winapi.PIPE_READMODE_MESSAGE | _REJECT_REMOTE_CLIENTS,
            _winapi.PIPE_UNLIMITED_INSTANCES,
            _BUFFER_BYTES,
            _BUFFER_BYTES,
            _winapi.NMPWAIT_WAIT_FOREVER,
            ctypes.addressof(attributes),
        )
        try:
            connecting = _winapi.ConnectNamedPipe(pipe, overlapped=True)
        except OSError:  # A caller has come and gone already.
            self._add()
            _winapi.CloseHandle(pipe)
        else:
            self._waiting[connecting.event] = pipe, connecting

    def accept(self) -> Connection:
        events = list(self._waiting)
        pipe, _ = self._waiting.pop(events[_winapi.WaitForMultipleObjects(events, False, _winapi.INFINITE)])
        self._add()
        return cast(Connection, multiprocessing.connection.PipeConnection(pipe))

    def withdraw(self) -> None:
        with suppress(OSError):
            if _name_at(self._path) == self._name:
                self._path.unlink()


def _name_at(path: Path) -> str:
    with files.open_shared(path) as file:
        return file.read().decode(errors="replace")


def connect(path: Path) -> tuple[Connection, int] | None:
    try:
        if not (name := _name_at(path)).isalnum():
            return None
        connection = Client(_PREFIX + name, "AF_PIPE")
    except OSError:
        return None
    with suppress(OSError):  # Once a listener has ended, any user can make a pipe of that name.
        api.call("GetNamedPipeServerProcessId", connection.fileno(), pid := ctypes.c_ulong())
        if api.user_of(pid.value) == api.own_user():
            return cast(Connection, connection), pid.value
    connection.close()
    return None

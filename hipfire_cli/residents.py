"""Finding, asking and stopping this user's resident models. Each listens on a socket in a private folder.

A caller's first message and its answer are JSON, so that any version of hipfire can stop any other.
"""

import hashlib
import json
import os
import signal
import socket
import stat
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from hipfire_cli.errors import HipfireError
from hipfire_cli.settings import Settings

PATIENCE_S = 10.0  # for an answer that takes no work
_EXIT_S = 60.0  # Unpinning a large model's memory is slow.

Order = Literal["stop", "stop if idle", "retire"]
"""`retire` lets its callers finish, and takes no new ones."""


@dataclass(frozen=True)
class Status:
    """A line of `hipfire ps`. `expires_in_s` is None while it has callers, or if it stays for ever."""

    model: str
    device: str | None
    context: int | None
    pid: int
    state: Literal["loading", "busy", "idle", "unresponsive"]
    callers: int = 0
    idle_s: float = 0.0
    expires_in_s: float | None = None


def folder(*, create: bool = False) -> Path:
    """Messages on these sockets are trusted, so nobody else may be able to reach or replace one."""
    path = Path(os.environ.get("XDG_RUNTIME_DIR") or "/tmp") / f"hipfire-{os.geteuid()}"
    if create:
        path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise HipfireError(
            f"{path} must be a folder that only you can open, since resident models listen there. "
            "Remove it, or set XDG_RUNTIME_DIR to a folder of your own."
        )
    return path


def socket_name(settings: Settings, key: object) -> str:
    return f"{_digest(str(settings.data_directory.absolute()))[:8]}-{_digest(key)[:16]}.sock"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def connect(path: Path) -> tuple[Connection, int] | None:
    """A connection and the listener's process id, or None if nobody listens there."""
    with socket.socket(socket.AF_UNIX) as client:
        try:
            client.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        pid, _, _ = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return Connection(client.detach()), pid


def ask(connection: Connection, message: object, when_silent: Callable[[], None] | None = None) -> Any:
    """None if it has gone. If it does not answer soon: TimeoutError, or `when_silent` and a longer wait."""
    with suppress(EOFError, ConnectionError):
        connection.send_bytes(json.dumps(message).encode())
        if not connection.poll(PATIENCE_S):
            if not when_silent:
                raise TimeoutError
            when_silent()
        return json.loads(connection.recv_bytes())
    return None


def running(settings: Settings) -> dict[Path, Status]:
    """Those that share this HIPFIRE_HOME."""
    try:
        paths = sorted(folder().glob(f"{socket_name(settings, None)[:8]}-*.sock"))
    except FileNotFoundError:
        return {}
    return {path: status for path in paths if (status := _status(path))}


def _status(path: Path) -> Status | None:
    if not (connected := connect(path)):
        return None
    with connected[0] as connection:
        try:
            answer = ask(connection, {"order": "status"})
        except TimeoutError:
            return Status("?", None, None, connected[1], "unresponsive")
    return answer and Status(**{field.name: answer[field.name] for field in fields(Status)})


def give_order(path: Path, order: Order) -> bool:
    """Whether it obeyed. One that stops has exited, and so freed its memory, by the time this returns."""
    if not (connected := connect(path)):
        return False
    with connected[0] as connection:
        try:
            obeyed = bool(ask(connection, {"order": order}))
        except TimeoutError:
            if order == "stop":
                _kill(connected[1])
            return order == "stop"
    if obeyed and order != "retire":
        await_exit(connected[1])
    return obeyed


def await_exit(pid: int) -> None:
    if not _exits(pid):
        _kill(pid)


def _kill(pid: int) -> None:
    if pid:  # It is 0 for a process in another container.
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        _exits(pid)


def _exits(pid: int) -> bool:
    """It is not our child, and nobody may be there to reap it."""
    deadline, state = time.monotonic() + _EXIT_S, Path(f"/proc/{pid}/stat")
    with suppress(FileNotFoundError, ProcessLookupError):
        while state.read_text().rpartition(")")[2].split()[0] != "Z":
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def retire_all(settings: Settings) -> None:
    """After a name may have come to mean other files."""
    with suppress(HipfireError, OSError):
        for path in running(settings):
            give_order(path, "retire")


def stop_an_idle_one(settings: Settings, device: str | None) -> Status | None:
    """The one that has been idle longest, on the device of that name or on any."""
    with suppress(HipfireError, OSError):
        for path, status in sorted(running(settings).items(), key=lambda item: -item[1].idle_s):
            shares = device is None or device in (status.device or "")
            if status.state == "idle" and shares and give_order(path, "stop if idle"):
                return status
    return None

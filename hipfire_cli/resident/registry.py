"""Finding, asking and stopping this user's resident models. Each listens on a socket in a private folder.

A caller's first message and its answer are JSON, so that any version of hipfire can stop any other.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import hipfire_cli
from hipfire_cli.errors import HipfireError
from hipfire_cli.fields import declarations
from hipfire_cli.kernel_files import FOLDER
from hipfire_cli.loading.neighbours import Neighbours
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.sockets import await_exit, connect, kill, private_folder

PATIENCE_S = 10.0  # for an answer that takes no work
LEAVING_CHECK_S = 0.02  # how often a wait looks whether its caller is still there
# Others' variables that decide which card or which files a name means.
_ENVIRONMENT = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("HSA_OVERRIDE_GFX_VERSION", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "XDG_CACHE_HOME"),
)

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


def socket_path(config: LoadConfig, *, create: bool = False) -> Path:
    """Where the resident model for this config listens, however many requests its caller runs at once.

    A name counts as typed, since results repeat it. If it is a path, so does where it leads.
    """
    values = {
        name: getattr(config, name) for name in declarations(LoadConfig) if name not in ("home", "parallel")
    }
    names = [os.path.expanduser(name) for name in (config.model, config.draft) if name]  # noqa: PTH111
    places = [Path(name).absolute() for name in names if os.path.lexists(name)]
    # A default that was asked for overrides a card, and so may load another model.
    pinned = sorted(config.given & values.keys()) if any(config.data_directory.glob("cards/*")) else []
    key = values, places, pinned, [os.environ.get(name) for name in _ENVIRONMENT]
    return private_folder(create=create) / f"{_home(config)}-{_digest(key)[:16]}.sock"


def served_path(config: LoadConfig, index: int) -> Path:
    """Where one of this server's models listens."""
    return private_folder(create=True) / f"{_home(config)}-served-{os.getpid()}-{index}.sock"


def server_path(config: LoadConfig) -> Path:
    """Where this server offers its models to `run` and `chat`."""
    return private_folder(create=True) / f"{_home(config)}-{os.getpid()}.server"


def server_paths(config: LoadConfig) -> list[Path]:
    try:
        return sorted(private_folder().glob(f"{_home(config)}-*.server"))
    except (OSError, HipfireError):
        return []


def wish(config: LoadConfig) -> dict[str, Any]:
    """What a server's model must be, to stand in for the one that this config would load."""
    name = config.model and os.path.expanduser(config.model)  # noqa: PTH111
    return {
        "model": config.model,
        "place": str(Path(name).absolute()) if name and os.path.lexists(name) else None,
        "flags": {
            name: str(getattr(config, name)) for name in declarations(LoadConfig) if name in config.given
        },
    }


def code_stamp() -> str:
    """A digest that differs once hipfire has been upgraded, edited or rebuilt."""
    package = Path(hipfire_cli.__file__).parent
    files = sorted(
        [*package.glob("*.py"), *package.glob("*/*.py"), *package.glob("*/*/*.py"), *FOLDER.glob("*/*")]
    )
    return hashlib.sha256(repr([(str(file), file.stat().st_mtime_ns) for file in files]).encode()).hexdigest()


def _home(config: LoadConfig) -> str:
    return _digest(str(config.data_directory.absolute()))[:8]


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def ask(connection: Connection, message: object, when_silent: Callable[[], None] | None = None) -> Any:
    """Its answer, or None if it has gone. If it is slow: TimeoutError, or `when_silent` and a longer wait."""
    with suppress(EOFError, ConnectionError):
        connection.send_bytes(json.dumps(message).encode())
        if not connection.poll(PATIENCE_S):
            if not when_silent:
                raise TimeoutError
            when_silent()
        return json.loads(connection.recv_bytes())
    return None


def running(config: LoadConfig) -> dict[Path, Status]:
    """The resident models that share this HIPFIRE_HOME."""
    try:
        paths = sorted(private_folder().glob(f"{_home(config)}-*.sock"))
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
    """Returns whether it obeyed. One that stops has exited, and so freed its memory, by then."""
    if not (connected := connect(path)):
        return False
    with connected[0] as connection:
        try:
            obeyed = bool(ask(connection, {"order": order}))
        except TimeoutError:
            if order == "stop":
                kill(connected[1])
            return order == "stop"
    if obeyed and order != "retire":
        await_exit(connected[1])
    return obeyed


def retire_all(config: LoadConfig) -> None:
    """Retires them all, after a name may have come to mean other files."""
    with suppress(HipfireError, OSError):
        for path in running(config):
            give_order(path, "retire")


def stop_an_idle_one(config: LoadConfig, device: str | None) -> str | None:
    """Stops the one that has been idle longest, on the device of that name or on any. Returns its model."""
    with suppress(HipfireError, OSError):
        for path, status in sorted(running(config).items(), key=lambda item: -item[1].idle_s):
            shares = device is None or device in (status.device or "")
            if status.state == "idle" and shares and give_order(path, "stop if idle"):
                return status.model
    return None


IDLE_RESIDENTS = Neighbours(stop_an_idle_one)

"""Starting, limiting and ending processes."""

import _thread
import _winapi
import msvcrt
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from hipfire_cli.system.windows import api

if TYPE_CHECKING:
    from subprocess import Popen

assert sys.platform == "win32"

# As a process's status: ERROR_OUTOFMEMORY, WAIT_TIMEOUT and ERROR_PROCESS_ABORTED.
OUT_OF_MEMORY, OUT_OF_TIME, _HUNG = 14, 258, 1067
TERMINATIONS = (signal.SIGTERM, signal.SIGBREAK)  # Ctrl-Break is the only one that another process can send.
_TICK_S = 0.02
_GRACE_S = 10.0  # by the clock: a crash can leave a process standing, as an overflowed stack does under wine


def start_python(arguments: list[str], environment: dict[str, str], **streams: Any) -> "Popen[bytes]":
    """It has a hidden console of its own. A virtual environment's python.exe is only a launcher, and is
    passed over, so that the id and the handle are the real process's.
    """
    import subprocess

    return subprocess.Popen(
        [vars(sys)["_base_executable"], *arguments],
        env=environment | {"__PYVENV_LAUNCHER__": sys.executable},
        creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
        **streams,
    )


def ending(status: int) -> str:
    if status == _HUNG:
        return "hung"
    return f"crashed ({status:#x})" if status >> 31 else f"ended with status {status}"


def outlive_parent() -> None:
    """Every process does. No Ctrl-C reaches it, which leaves SIGINT for `terminate_self` to wake it with."""
    signal.signal(signal.SIGINT, lambda *_: None)


def let_go(process: "Popen[bytes]") -> None:
    process.returncode = 0  # or Python would warn that it still runs


def limit_memory(nbytes: int) -> None:
    """The parent is `watching` for that. A crash must not wait for a click on a dialog."""
    msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)


def limit_time(seconds: float) -> None:
    """A job's limit on time is checked only every few seconds, so the parent is `watching` instead."""


@contextmanager
def watching(pid: int, most_bytes: int, seconds: float) -> Iterator[None]:
    """Ends the process if it takes so much memory, or so much processor time within the block."""
    import psutil

    done = threading.Event()

    def watch() -> None:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            deadline, latest = sum(process.cpu_times()[:2]) + seconds, time.monotonic() + seconds + _GRACE_S
            while not done.wait(_TICK_S):
                if process.memory_info().vms > most_bytes:
                    _end(pid, OUT_OF_MEMORY)
                elif sum(process.cpu_times()[:2]) > deadline:
                    _end(pid, OUT_OF_TIME)
                elif time.monotonic() > latest:
                    _end(pid, _HUNG)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _end(pid: int, status: int) -> None:
    with api.closing(handle := _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)):
        _winapi.TerminateProcess(handle, status)


def terminate_self() -> None:
    """Only SIGINT ends a sleep. Nothing ends a wait for a lock, so the main thread's must be short."""
    _thread.interrupt_main(signal.SIGTERM)
    signal.raise_signal(signal.SIGINT)

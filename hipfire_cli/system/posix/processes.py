"""Starting, limiting and ending processes."""

import os
import signal
import sys
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subprocess import Popen

assert sys.platform != "win32"

OUT_OF_MEMORY, OUT_OF_TIME = None, -signal.SIGPROF  # as a process's status
TERMINATIONS = (signal.SIGTERM,)


def start_python(arguments: list[str], environment: dict[str, str], **streams: Any) -> "Popen[bytes]":
    """Ctrl-C and a closed terminal do not reach it."""
    import subprocess

    return subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True, **streams)


def ending(status: int) -> str:
    return f"ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"


def outlive_parent() -> None:
    """Goes on in a process that its parent does not have to wait for. The parent then calls `let_go`."""
    if os.fork():
        os._exit(0)


def let_go(process: "Popen[bytes]") -> None:
    process.wait()


def limit_memory(nbytes: int) -> None:
    import resource

    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (nbytes, nbytes))


def limit_time(seconds: float) -> None:
    """Ends this process after so much more processor time, even inside a native call."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The parent may have had it set aside.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)


def watching(pid: int, most_bytes: int, seconds: float) -> AbstractContextManager[None]:
    """The parent's side of the two limits, which only Windows needs."""
    return nullcontext()


def terminate_self() -> None:
    """Sends SIGTERM to the main thread, from any other, which interrupts its waits."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

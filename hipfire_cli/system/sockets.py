"""Local sockets that only their owner can reach, and the processes that listen on them."""

import sys
import time
from contextlib import suppress

if sys.platform == "win32":
    from hipfire_cli.system.windows import sockets as native
else:
    from hipfire_cli.system.posix import sockets as native

private_folder, Listener, connect = native.private_folder, native.Listener, native.connect

EXIT_S = 60.0  # Unpinning a large model's memory is slow.


def await_exit(pid: int) -> None:
    """Waits for a listener to end, and kills it if that takes too long."""
    if not _exits(pid):
        kill(pid)


def kill(pid: int) -> None:
    import psutil

    if pid:  # It is 0 for a process in another container.
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()
        _exits(pid)


def _exits(pid: int) -> bool:
    """Whether it ends in time. It is not our child, and nobody may be there to reap it."""
    import psutil

    deadline = time.monotonic() + EXIT_S
    with suppress(psutil.NoSuchProcess):
        while pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True

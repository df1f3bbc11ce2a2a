"""What a test must do differently on Windows."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import wraps

import psutil
import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
KILLED = 9 if WINDOWS else -9  # the status after `os.kill(pid, 9)`
# Keywords for a process that is to get signals. A suite that is run in the background ignores Ctrl-C.
HEEDS_SIGNALS = (
    {"creationflags": subprocess.CREATE_NO_WINDOW}
    if WINDOWS
    else {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
)
_PRESS = """
import ctypes, sys
console = ctypes.windll.kernel32
console.FreeConsole()
assert console.AttachConsole(int(sys.argv[1]))
console.SetConsoleCtrlHandler(None, True)  # Ignores it here. A callback could be called once it is freed.
assert console.GenerateConsoleCtrlEvent(int(sys.argv[2]), 0)
"""


def unless_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows {reason}")


def send(process, number):
    """SIGINT or SIGTERM, which on Windows are Ctrl-C and Ctrl-Break in the process's own console."""
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS, str(process.pid), str(int(number != signal.SIGINT))])
    else:
        process.send_signal(number)


def is_private(path):
    """Whether only its owner may open it."""
    if not WINDOWS:
        return not os.stat(path).st_mode & 0o077  # noqa: PTH116
    from hipfire_cli.system.windows import api

    spell, text = (
        ctypes.windll.advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW,
        ctypes.c_wchar_p(),
    )
    assert spell(api.descriptor_of(path, api.PERMISSIONS), 1, api.PERMISSIONS, ctypes.byref(text), None)
    return {*re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value)} <= {api.own_user(), "SY"}


@wraps(psutil.Process.cpu_times)  # psutil keeps the hooks of its cache on the function.
def cpu_times_of_threads(process):
    """A process's user and system time. Wine reports the caller's instead, but is right about threads."""
    threads = process.threads()
    return sum(each.user_time for each in threads), sum(each.system_time for each in threads)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False

"""The machine that Python runs on: its processor and its memory."""

import mmap
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def processor_name() -> str:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    match = re.search(r"^model name\s*: (.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def usable_cores() -> int:
    """Physical cores that this process may use: a second thread on a core adds no memory bandwidth."""
    if sys.platform == "win32":
        import psutil

        return min(
            psutil.cpu_count(logical=False) or os.cpu_count() or 1, len(psutil.Process().cpu_affinity())
        )
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len(
        {_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings") or cpu for cpu in allowed}
    )
    if quota := re.fullmatch(r"(\d+) (\d+)\n", _read("/sys/fs/cgroup/cpu.max")):
        return max(1, min(cores, int(quota[1]) // int(quota[2])))
    return cores


def total_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def available_memory() -> int:
    """Bytes that can be had without swapping, file cache included, within any container's limit."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for group in _control_groups():
        if (limit := _read(f"{group}/memory.max").strip()).isdigit():
            held = re.findall(r"^(?:anon|shmem) (\d+)", _read(f"{group}/memory.stat"), re.MULTILINE)
            available = min(available, max(int(limit) - sum(map(int, held)), 0))
    return available


def _control_groups() -> list[str]:
    """This process's own, and those above it."""
    own = re.search(r"^0::(/.*)", _read("/proc/self/cgroup"), re.MULTILINE)
    path = PurePosixPath(own[1] if own else "/")
    return [f"/sys/fs/cgroup{each}" for each in (path, *path.parents)]


def private_memory(pid: int) -> int:
    """The RAM that a process holds, apart from files that it has mapped. 0 if it has gone."""
    import psutil

    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def zeroed_pages(nbytes: int) -> mmap.mmap:
    """Memory that takes no room until it is written, and goes back to the system when it is dropped."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)

"""The machine that Python runs on: its processor and its memory."""

import mmap
import os
import platform
import re
from contextlib import suppress
from pathlib import Path


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def usable_cores() -> int:
    """Physical cores that this process may use: a second thread on a core adds no memory bandwidth."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len(
        {_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings") or cpu for cpu in allowed}
    )
    if quota := re.fullmatch(r"(\d+) (\d+)\n", _read("/sys/fs/cgroup/cpu.max")):
        return max(1, min(cores, int(quota[1]) // int(quota[2])))
    return cores


def total_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def available_memory() -> int:
    """Bytes that can be had without swapping, file cache included."""
    match = re.search(r"^MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"), re.MULTILINE)
    available, limit = (
        int(match[1]) * 1024 if match else total_memory(),
        _read("/sys/fs/cgroup/memory.max").strip(),
    )
    return min(available, int(limit)) if limit.isdigit() else available


def zeroed_pages(nbytes: int) -> mmap.mmap:
    """Memory that takes no room until it is written, and goes back to the system when it is dropped."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)

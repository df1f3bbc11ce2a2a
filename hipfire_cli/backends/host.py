"""The machine that Python runs on: its processor and memory, and the tables that stay on its disk."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import pack
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import ModelError
from hipfire_cli.kernel_files import host_library
from hipfire_cli.weights.tensor import Table


@cache
def library() -> ctypes.CDLL:
    loaded = host_library()
    loaded.runnable_builds.restype = ctypes.c_char_p
    return loaded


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


def available_memory() -> int:
    """Bytes that can be had without swapping, file cache included."""
    if match := re.search(r"^MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"), re.MULTILINE):
        available = int(match[1]) * 1024
    else:
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    return min(available, int(limit)) if limit.isdigit() else available


class TableReader:
    """Fills the start of `target`, which is host memory, with rows in their stored type."""

    def __init__(self, table: Table, target: Buffer) -> None:
        self._rows = np.zeros(target.nbytes // table.row_bytes, np.uint64)
        self._table = table
        self._arguments = pack(
            "TableRead", rows=self._rows.ctypes.data, target=target, start=table.offset,
            file=table.descriptor, row_bytes=table.row_bytes,
        )  # fmt: skip
        self._call, self._pointer = library().read_rows, ctypes.byref(self._arguments)

    def read(self, rows: list[int] | NDArray[np.uint64]) -> None:
        self._rows[: len(rows)] = rows
        self._arguments.count = len(rows)
        if not self._call(self._pointer):
            raise ModelError(f"{self._table.path} was cut short or became unreadable while it was in use")

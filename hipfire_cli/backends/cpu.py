"""The CPU back end: weights stay in the mapped file, and a plan is one native call."""

import ctypes
import math
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hipfire_cli.backends.base import Backend, Program, Step
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Shape
from hipfire_cli.errors import DeviceError
from hipfire_cli.kernel_files import has_library, host_library, load_library
from hipfire_cli.system import machine


def _load(build: str) -> ctypes.CDLL:
    library = load_library(build)
    library.pool_open.restype = ctypes.c_void_p
    library.pool_run.restype = ctypes.c_bool
    return library


def runnable_builds() -> list[str]:
    """The builds of the kernels that this processor can run, best first."""
    names: bytes = host_library().runnable_builds()
    return names.decode().split()


def _best_build() -> str:
    """An installation may have been compiled for one processor alone."""
    builds = runnable_builds()
    return next(filter(has_library, builds), builds[0])


def _buffer_over(array: NDArray[Any]) -> Buffer:
    return Buffer(array.ctypes.data, array.shape, array.dtype, array)


class CpuBackend(Backend):
    kind = id = "cpu"
    chunk_rows = 256

    def __init__(self, threads: int | None = None, build: str | None = None) -> None:
        threads = threads or machine.usable_cores()
        self.target = build or _best_build()
        self.name = f"{machine.processor_name()}, {self.target}, {threads} thread{'s' * (threads > 1)}"
        self._library = _load(self.target)
        self._pool = ctypes.c_void_p(self._library.pool_open(threads))
        if not self._pool:
            raise DeviceError("there is not enough memory to start the CPU's threads")
        self._stop = weakref.finalize(self, self._library.pool_close, self._pool)
        self._stop.atexit = False  # another thread may still be inside a pass

    def free_bytes(self) -> int:
        return machine.available_memory()

    def allocate(self, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        return self.allocate_shared(shape, dtype)[0]

    def allocate_shared(self, shape: Shape, dtype: DTypeLike) -> tuple[Buffer, NDArray[Any]]:
        count = math.prod(shape)
        nbytes = max(count * np.dtype(dtype).itemsize, 1)
        try:
            pages = machine.zeroed_pages(nbytes)
        except OSError as error:
            raise DeviceError(
                f"could not allocate {nbytes / 1e9:.1f} GB of memory: {error.strerror}"
            ) from error
        array = np.frombuffer(pages, dtype, count).reshape(shape)
        return _buffer_over(array), array

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer, copy = self.allocate_shared(array.shape, array.dtype)
        copy[...] = array
        return buffer

    def upload_matrix(self, matrix: HostMatrix) -> Matrix:
        return matrix.placed(_buffer_over(matrix.rows.reshape(-1)))

    def read(self, source: Buffer, target: NDArray[np.uint8]) -> None:
        ctypes.memmove(target.ctypes.data, source.address, len(target))

    def write(self, source: NDArray[np.uint8], target: Buffer) -> None:
        ctypes.memmove(target.address, source.ctypes.data, len(source))

    def compile(self, steps: Sequence[Step], *, graph: bool) -> Program:
        table = (ctypes.c_void_p * 2 * len(steps))()
        for entry, step in zip(table, steps, strict=True):
            entry[0] = ctypes.cast(getattr(self._library, f"op_{step.op}"), ctypes.c_void_p)
            entry[1] = ctypes.addressof(step.arguments)

        def run(tokens: int = 1) -> None:
            if not self._stop.alive:
                raise DeviceError("the CPU back end is closed")
            started = time.perf_counter()
            if not self._library.pool_run(self._pool, table, len(steps)):
                raise DeviceError("the machine ran out of memory during a pass")
            self.waited_s += time.perf_counter() - started

        return run

    def close(self) -> None:
        self._stop()

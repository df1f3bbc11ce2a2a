"""Transfers through a bounded pair of pinned buffers.

Copying straight from a mapped file can hang the HIP runtime, and would pin the whole model in host memory.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.driver import Driver
from hipfire_cli.backends.host import usable_cores
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import ModelError

STAGE_BYTES = 32 << 20
READ_BYTES = 2 << 20  # one thread's share of a stage
MAX_READERS = 16

Bytes = NDArray[np.uint8]
# Fills an array with the source's bytes from an offset on.
Fill = Callable[[int, Bytes], None]


def from_array(source: Bytes) -> Fill:
    return lambda offset, target: np.copyto(target, source[offset : offset + len(target)])


class Staging:
    def __init__(self, driver: Driver, stages: list[tuple[Buffer, Bytes]]) -> None:
        self._driver = driver
        self._stages = stages
        self._readers = ThreadPoolExecutor(min(usable_cores(), MAX_READERS))

    def from_file(self, path: Path, start: int, *, drop_cache: bool) -> Fill:
        def fill(offset: int, target: Bytes) -> None:
            with path.open("rb", buffering=0) as file:

                def read(at: int) -> int:
                    return os.preadv(file.fileno(), [target[at : at + READ_BYTES].data], start + offset + at)

                if sum(self._readers.map(read, range(0, len(target), READ_BYTES))) != len(target):
                    raise ModelError(f"{path} was cut short while it was being loaded")
                if drop_cache:
                    os.posix_fadvise(file.fileno(), start + offset, len(target), os.POSIX_FADV_DONTNEED)

        return fill

    def stream(self, fill: Fill, nbytes: int, unit: int = 1) -> Iterator[tuple[int, Buffer]]:
        """Offsets and pinned pieces of whole units to queue. Each is filled while the last one moves."""
        step = STAGE_BYTES // unit * unit
        for offset in range(0, nbytes, step):
            self._stages.reverse()
            (pinned, array), size = self._stages[0], min(step, nbytes - offset)
            fill(offset, array[:size])
            self._driver.synchronize()
            yield offset, pinned[:size]

    def download(self, source: Buffer, target: Bytes) -> None:
        pinned, array = self._stages[0]
        for offset in range(0, len(target), STAGE_BYTES):
            piece = target[offset : offset + STAGE_BYTES]
            self._driver.copy_to_host(pinned.address, source.address + offset, len(piece))
            self._driver.synchronize()
            piece[:] = array[: len(piece)]

    def close(self) -> None:
        self._readers.shutdown()

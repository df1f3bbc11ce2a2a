"""Reads of whole experts from a model's files into pinned memory, many at once."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hipfire_cli.backends.gpu import Bytes, GpuBackend
from hipfire_cli.backends.memory import Buffer, HostMatrix
from hipfire_cli.errors import ReadError
from hipfire_cli.system.files import open_for_random_reads, read_at


class Place(NamedTuple):
    """Pinned memory, as a card and as the host reach it."""

    buffer: Buffer
    array: Bytes

    def part(self, start: int, nbytes: int) -> "Place":
        return Place(self.buffer[start : start + nbytes], self.array[start : start + nbytes])


class Read(NamedTuple):
    """One expert on its way to a `place`, which may be one of the reader's `spare` ones."""

    place: Place
    parts: list[Future[None]]
    spare: bool

    @property
    def failed(self) -> bool:
        return any(part.done() and (part.cancelled() or part.exception()) for part in self.parts)

    def cancel(self) -> None:
        for part in self.parts:
            part.cancel()

    def finish(self) -> None:
        """Waits however long the disk takes. Raises ReadError."""
        for part in self.parts:
            part.result()


class ExpertReader:
    """Starts reads. It has `count` spare places of `expert_bytes`, for experts that the RAM does not keep."""

    def __init__(self, backend: GpuBackend, count: int, expert_bytes: int) -> None:
        self._backend, self.count = backend, count
        whole = Place(*backend.pin(count * expert_bytes))
        self.free = [whole.part(index * expert_bytes, expert_bytes) for index in range(count)]
        self._spent: list[Place] = []  # that the card may still be copying
        self._files: dict[Path, IO[bytes]] = {}
        self._opened = ExitStack()
        weakref.finalize(self, self._opened.close)
        self.bytes_read = 0

    def open(self, matrix: HostMatrix) -> None:
        """Opens its file now, so that one which takes that name later is never read."""
        if matrix.source and matrix.source[0] not in self._files:
            self._files[matrix.source[0]] = self._opened.enter_context(
                open_for_random_reads(matrix.source[0])
            )

    def start(self, matrices: Sequence[HostMatrix], expert: int, place: Place | None) -> Read:
        """Reads the expert's slice of each matrix, one after the other, into `place` or else a spare one."""
        read, start = Read(place or self.free.pop(), [], spare=place is None), 0
        for matrix in matrices:
            part = read.place.part(start, matrix.rows[0].size)
            read.parts.append(self._backend.readers.submit(self._read, matrix, expert, part))
            start += matrix.tiled_bytes // len(matrix.rows)
        self.bytes_read += start
        return read

    def _read(self, matrix: HostMatrix, expert: int, target: Place) -> None:
        if not matrix.source:
            np.copyto(target.array, matrix.rows[expert].ravel())
            return
        (path, start), rest = matrix.source, target.array
        end = start + (expert + 1) * len(rest)
        try:
            while len(rest) and (count := read_at(self._files[path], rest.data, end - len(rest))):
                rest = rest[count:]
        except OSError as error:
            raise ReadError(f"An expert could not be read from {path}: {error.strerror}") from None
        if len(rest):
            raise ReadError(f"{path} was cut short while it was in use")

    def release(self, read: Read) -> None:
        """Ends a read, whose place the card may yet copy until `recycle`."""
        read.cancel()
        wait([part for part in read.parts if not part.cancelled()])
        self._spent += [read.place] * read.spare

    def recycle(self) -> None:
        if self._spent:
            self._backend.wait()
            self.free, self._spent = self.free + self._spent, []

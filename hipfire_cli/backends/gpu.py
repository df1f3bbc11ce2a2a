"""The GPU back end, over either vendor's driver. A decode plan replays as graphs, between its interludes."""

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hipfire_cli.backends.abi import GROUP, PLAIN_THREADS, TILE, WAVE, Arguments, divide_up, pack, round_up
from hipfire_cli.backends.base import Backend, GridAxis, Interlude, Launch, Marker, Program, Step
from hipfire_cli.backends.driver import BoundLaunch, Driver, Handle
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Shape
from hipfire_cli.backends.wddm import Wddm
from hipfire_cli.errors import DeviceError, ModelError, PinningError
from hipfire_cli.kernel_files import kernel_file
from hipfire_cli.system import graphics
from hipfire_cli.system.files import drop_from_cache, read_at

STAGE_BYTES = 32 << 20
READ_BYTES = 2 << 20  # one thread's share of a stage
READERS = 32  # threads, which mostly wait for the disk

Bytes = NDArray[np.uint8]
# Fills an array with the source's bytes from an offset on.
Fill = Callable[[int, Bytes], None]


def from_array(source: Bytes) -> Fill:
    return lambda offset, target: np.copyto(target, source[offset : offset + len(target)])


class Staging:
    """Transfers through a bounded pair of pinned buffers.

    Copying straight from a mapped file can hang the HIP runtime, and would pin the whole model.
    """

    def __init__(
        self, driver: Driver, stages: list[tuple[Buffer, Bytes]], readers: ThreadPoolExecutor
    ) -> None:
        self._driver = driver
        self._stages = stages
        self._readers = readers

    def from_file(self, path: Path, start: int, *, drop_cache: bool) -> Fill:
        def fill(offset: int, target: Bytes) -> None:
            with path.open("rb", buffering=0) as file:

                def read(at: int) -> int:
                    return read_at(file, target[at : at + READ_BYTES].data, start + offset + at)

                if sum(self._readers.map(read, range(0, len(target), READ_BYTES))) != len(target):
                    raise ModelError(f"{path} was cut short while it was being loaded")
                if drop_cache:
                    drop_from_cache(file, start + offset, len(target))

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


class _Lease:
    """Stands for one resource of the driver's for as long as something refers to it."""


class _Event(Marker):
    def __init__(self, driver: Driver, event: Handle, lease: _Lease) -> None:
        self._driver, self._event, self._lease = driver, event, lease

    def set(self, *, aside: bool = False) -> None:
        self._driver.activate()
        self._driver.record_event(self._event, aside=aside)

    def hold(self, *, aside: bool = False) -> None:
        self._driver.queue_wait(self._event, aside=aside)

    def wait(self) -> None:
        self._driver.wait_for(self._event)


@lru_cache(4096)
def _sized(grid: tuple[GridAxis, ...], tokens: int) -> tuple[int, int, int]:
    x, y, z, *_ = (
        axis
        if isinstance(axis, int)
        else min(divide_up(tokens * axis.items + axis.more, axis.per_block), axis.most)
        for axis in (*grid, 1, 1)
    )
    return x, y, z


class GpuBackend(Backend):
    chunk_rows, is_gpu = 2048, True

    def __init__(self, driver: Driver, *, graphs: bool, note: Callable[[str], None]) -> None:
        self.kind, self.name, self.target = driver.kind, driver.name, driver.target
        self.graphs, self.discrete = graphs, not driver.integrated
        self.id, self.ram_backed = f"{driver.kind}:{driver.index}", driver.ram_backed
        self._driver = driver
        self._wddm = None if graphics.system() == "linux" else Wddm(driver)
        if self._wddm:
            self.most_pairs, self.most_cache = self._wddm.most_pairs, self._wddm.most_cache
        self._note = note
        self._replay_checked = False
        self._closed = False
        self._leases: dict[weakref.ref[_Lease], Callable[[], None]] = {}
        self._expired: list[weakref.ref[_Lease]] = []
        self._modules: dict[str, Handle] = {}
        self._kernels: dict[tuple[str, str], Handle] = {}
        self.readers = ThreadPoolExecutor(READERS, "read")  # They end before the memory that they fill.
        self._staging = Staging(driver, [self.pin(STAGE_BYTES) for _ in range(2)], self.readers)
        self._unpacked = self.allocate((STAGE_BYTES,), np.uint8)

    def _activate(self) -> None:
        if self._closed:
            raise DeviceError(f"{self.name} is closed")
        self._driver.activate()

    def _lease(self, release: Callable[[], None]) -> _Lease:
        """The collector may run during a capture, when freeing is illegal, so it only takes note."""
        lease = _Lease()
        self._leases[weakref.ref(lease, self._expired.append)] = release
        return lease

    def _release_expired(self) -> None:
        self._activate()
        if self._expired:
            self._driver.synchronize()
        while self._expired:
            self._leases.pop(self._expired.pop())()

    def free_bytes(self) -> int:
        self._release_expired()
        free = self._driver.free_bytes()
        return self._wddm.within_budget(free) if self._wddm else free

    def most_pinned(self) -> int | None:
        return self._wddm.most_pinned() if self._wddm else None

    def _flush(self) -> None:
        """Windows holds launches back until a wait, and the card would stand idle while the host works."""
        if self._wddm:
            self._driver.flush()

    def allocate(self, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        self._release_expired()
        nbytes = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
        address = self._driver.allocate(nbytes)
        if zeroed:
            self._driver.zero(address, nbytes)
        return Buffer(address, shape, np.dtype(dtype), self._lease(partial(self._driver.free, address)))

    def pin(self, nbytes: int, *, read_only: bool = False) -> tuple[Buffer, Bytes]:
        """Host memory with any contents, which the device can reach. Raises PinningError."""
        self._release_expired()
        try:
            address = self._driver.allocate_pinned(nbytes, read_only=read_only)
        except DeviceError as error:
            raise PinningError(str(error)) from None
        array = np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)
        lease = self._lease(partial(self._driver.free_pinned, address))
        return Buffer(address, (nbytes,), array.dtype, lease), array

    def allocate_shared(self, shape: Shape, dtype: DTypeLike) -> tuple[Buffer, NDArray[Any]]:
        buffer, array = self.pin(math.prod(shape) * np.dtype(dtype).itemsize)
        array.fill(0)
        return buffer.view(0, shape, np.dtype(dtype)), array.view(dtype).reshape(shape)

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.allocate(array.shape, array.dtype)
        self.write(array.ravel().view(np.uint8), buffer)
        return buffer

    def upload_matrix(self, matrix: HostMatrix) -> Matrix:
        tiled = self.allocate((matrix.tiled_bytes,), np.uint8)
        for offset, piece in self._pieces(matrix, drop_cache=not self.discrete):
            self.tiler(matrix, piece.nbytes)(piece.address, tiled.address + offset)
        return matrix.placed(tiled)

    def pin_matrix(self, matrix: HostMatrix) -> Matrix:
        """The device tiles each piece and sends it back: its scattered writes would crawl over the bus."""
        pinned = self.pin(matrix.tiled_bytes, read_only=True)[0]
        tiled = self.allocate((min(pinned.nbytes, STAGE_BYTES),), np.uint8)
        for offset, piece in self._pieces(matrix, drop_cache=True):
            self.tiler(matrix, piece.nbytes)(piece.address, tiled.address)
            nbytes = round_up(piece.nbytes, TILE * matrix.rows.shape[-1])
            self._driver.copy_to_host(pinned.address + offset, tiled.address, nbytes)
        return matrix.placed(pinned)

    def _pieces(self, matrix: HostMatrix, *, drop_cache: bool) -> Iterator[tuple[int, Buffer]]:
        """A matrix in pieces. `drop_cache` is for weights that the host would otherwise hold twice."""
        if matrix.source:
            fill = self._staging.from_file(*matrix.source, drop_cache=drop_cache)
        else:
            fill = from_array(matrix.rows.ravel())
        return self._staging.stream(fill, matrix.rows.size, TILE * matrix.rows.shape[-1])

    def tiler(self, matrix: HostMatrix, nbytes: int) -> Callable[[int, int], None]:
        """A call that queues so many bytes of its rows, from a pinned address into tiles at another."""
        row_bytes, driver, unpacked = matrix.rows.shape[-1], self._driver, self._unpacked.address
        blocks = divide_up(WAVE * matrix.inputs // max(matrix.type.block_weights, GROUP), PLAIN_THREADS)
        step, pieces = STAGE_BYTES - STAGE_BYTES % (TILE * row_bytes), []
        for offset in range(0, nbytes, step):
            outputs = min(step, nbytes - offset) // row_bytes
            arguments = pack(
                "Repack", source=unpacked, format=matrix.type.id, outputs=outputs, inputs=matrix.inputs,
                row_bytes=row_bytes,
            )  # fmt: skip
            repack = Launch("movement", "repack", (divide_up(outputs, TILE), blocks), PLAIN_THREADS)
            pieces.append((offset, outputs * row_bytes, arguments, self._bind(repack, arguments)))

        def queue(source: int, target: int) -> None:
            for offset, size, arguments, launch in pieces:
                driver.copy_to_device(unpacked, source + offset, size)
                arguments.target = target + offset
                driver.launch(launch)

        return queue

    def queue_copy(self, pinned: Buffer, target: Buffer) -> None:
        self._driver.copy_to_device(target.address, pinned.address, pinned.nbytes)

    def read(self, source: Buffer, target: Bytes) -> None:
        self._activate()
        self._staging.download(source, target)

    def write(self, source: Bytes, target: Buffer) -> None:
        self._activate()
        for offset, piece in self._staging.stream(from_array(source), len(source)):
            self._driver.copy_to_device(target.address + offset, piece.address, piece.nbytes)

    def _bind(self, launch: Launch, arguments: Arguments) -> BoundLaunch:
        key = launch.module, launch.kernel
        if key not in self._kernels:
            if launch.module not in self._modules:
                image = kernel_file(self.target, launch.module + self._driver.module_suffix).read_bytes()
                self._modules[launch.module] = self._driver.load_module(image)
            self._kernels[key] = self._driver.find_kernel(self._modules[launch.module], launch.kernel)
        parameters = ctypes.pointer(launch.arguments or arguments)
        return BoundLaunch(self._kernels[key], _sized(launch.grid, 1), launch.threads, parameters)

    def _capture(self, queue: Callable[[], None]) -> tuple[Handle, _Lease]:
        self._driver.begin_capture()
        try:
            queue()
        finally:
            graph = self._driver.end_capture()
            lease = self._lease(partial(self._driver.free_graph, graph))
        return graph, lease

    def compile(self, steps: Sequence[Step], *, graph: bool) -> Program:
        self._activate()
        work: list[tuple[Launch, BoundLaunch] | Interlude] = [
            (each, self._bind(each, step.arguments)) if isinstance(each, Launch) else each
            for step in steps
            for each in step.launches
        ]
        runs = [
            (is_launch, list(run)) for is_launch, run in groupby(work, lambda each: isinstance(each, tuple))
        ]

        def queue(index: int, tokens: int) -> None:
            for each in runs[index][1]:
                if not isinstance(each, tuple):
                    each()
                elif tokens in each[0].tokens:
                    kernel, _, threads, parameters = each[1]
                    self._driver.launch(
                        BoundLaunch(kernel, _sized(each[0].grid, tokens), threads, parameters)
                    )

        capture = cache(lambda index, tokens: self._capture(partial(queue, index, tokens)))

        def run(tokens: int = 1) -> None:
            self._activate()
            for index, (are_launches, _) in enumerate(runs):
                if are_launches and graph and self.graphs:
                    self._driver.launch_graph(capture(index, tokens)[0])
                else:
                    queue(index, tokens)
                self._flush()

        return run

    def marker(self) -> Marker:
        self._activate()
        event = self._driver.create_event()
        return _Event(self._driver, event, self._lease(partial(self._driver.free_event, event)))

    def copy_aside(self, source: int, target: int, nbytes: int) -> None:
        self._driver.copy_to_device(target, source, nbytes, aside=True)
        self._flush()

    def wait(self) -> None:
        started = time.perf_counter()
        self._driver.activate()
        self._driver.synchronize()
        self.waited_s += time.perf_counter() - started

    def check_replay(self, probe: Callable[[], NDArray[np.float32]]) -> None:
        """Compares graphs with single launches. Some runtimes replay long ones wrongly, without an error."""
        if self._replay_checked or not self.graphs:
            return
        self._replay_checked, self.graphs = True, False
        expected, replayed = probe().tobytes(), None
        self.graphs = True
        with suppress(DeviceError):
            replayed = probe().tobytes()
        if replayed != expected:
            self.graphs = False
            self._note(f"{self.name} does not replay graphs correctly, so kernels are launched one by one.")

    def close(self) -> None:
        if self._closed:
            return
        self.readers.shutdown(cancel_futures=True)
        # After a fault every call fails, and that fault has been reported already.
        with suppress(DeviceError):
            self._expired[:] = self._leases
            self._release_expired()
            self._driver.close()
        self._closed = True

"""Runs a tower on a prompt's frames, in slices of time. Its weights are loaded for the first of them."""

import time
from collections.abc import Callable, Generator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.base import Backend, Marker, Program
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.errors import DeviceError, ModelError
from hipfire_cli.families.loader import Loader, Placement
from hipfire_cli.families.pictures import Frame, Rows
from hipfire_cli.families.towers.base import Encode, Size, Tower
from hipfire_cli.ops.plan import SPAN, Plan, Workspace
from hipfire_cli.ops.vision import PatchGrid
from hipfire_cli.runtime import lanes
from hipfire_cli.text.picture_file import Picture


class _Pass(NamedTuple):
    size: Size
    plan: Plan
    parts: list[Program]
    pixels: Buffer
    rows: Buffer


class PictureEncoder:
    """A tower, on the device that `open_device` gives for the first picture. `kernels` names that.

    With a `lane`, it has no room of its own, and takes what the lane borrows. Otherwise sequences must leave
    it `device_bytes` from then on.
    """

    def __init__(
        self, tower: Tower, open_device: Callable[[], Backend], kernels: str, lane: lanes.Lane | None = None,
        device_bytes: int = 0,
    ) -> None:  # fmt: skip
        self.tower, self._open_device, self.kernels, self.device_bytes = (
            tower,
            open_device,
            kernels,
            device_bytes,
        )
        self.passes = 0
        self._lane = lane or lanes.Lane([], 0)
        self._latest: _Pass | None = None
        self._cut: dict[Picture, list[NDArray[np.uint8]]] = {}  # the latest, while tiles of it are left

    def encode(self, frame: Frame) -> Generator[int, None, Rows]:
        """Returns the frame's rows. Other sequences' passes may run wherever it yields."""
        return self.rows_of(self._pixels(frame))

    def rows_of(self, pixels: NDArray[np.uint8]) -> Generator[int, None, Rows]:
        """The same, from the frame's bytes at their final size."""
        while self._lane.busy:
            yield 0
        self._lane.busy = True
        try:
            began, unit = time.perf_counter(), self.tower.merge * self.tower.side
            recorded, backend = self._recorded((len(pixels) // unit, pixels.shape[1] // unit)), self.backend
            if self._lane.lender:
                self._lane.lender.lend(recorded.plan.arena_bytes)
            backend.write(pixels.reshape(-1), recorded.pixels)
            for index, part in enumerate(recorded.parts):
                part(recorded.plan.rows)
                # The host stays one part ahead, so that the device never idles for it.
                self._markers[index % 2].set()
                if index:
                    self._markers[1 - index % 2].wait()
                if time.perf_counter() - began > lanes.SLICE_S:
                    backend.wait()
                    yield 0
                    began = time.perf_counter()
            self.passes += 1
            return backend.download(recorded.rows)
        finally:
            self._lane.busy = False

    def load(self) -> tuple[Encode, Buffer | None]:
        """The tower's network and its scratch. A lack of memory now fails only the request that asks."""
        try:
            return self._network, self._arena
        except DeviceError as error:
            raise ModelError(f"the vision tower could not be loaded: {error}") from error

    @cached_property
    def backend(self) -> Backend:
        return self._open_device()

    @cached_property
    def _network(self) -> Encode:
        load = Loader(self.backend, self.tower.file, Placement(self.backend))
        return self.tower.load(load, streamed=bool(self._lane.lender))

    @cached_property
    def _arena(self) -> Buffer | None:
        if self._lane.lender:
            return self._lane.lender.room
        nbytes = self.tower.scratch_bytes(self.tower.most_tokens)
        return self.backend.allocate((nbytes,), np.uint8) if self.backend.is_gpu else None

    @cached_property
    def _markers(self) -> list[Marker]:
        return [self.backend.marker() for _ in range(2)]

    def _pixels(self, frame: Frame) -> NDArray[np.uint8]:
        cut = self._cut.get(frame.picture) or list(map(np.asarray, self.tower.frames(frame.picture.image())))
        self._cut = {frame.picture: cut} if frame.index + 1 < len(cut) else {}
        return cut[frame.index]

    def _recorded(self, size: Size) -> _Pass:
        if self._latest and self._latest.size == size:
            return self._latest
        tower, (network, arena), tokens, self._latest = self.tower, self.load(), size[0] * size[1], None
        span = np.zeros(1, SPAN)
        span["rows"] = tokens
        plan = Plan(Workspace(self.backend, arena=arena), tokens, self.backend.upload(span), prefill=True)
        grid = PatchGrid(size[0] * tower.merge, size[1] * tower.merge, tower.merge)
        pixels = plan.buffer((grid.height * tower.side, grid.width * tower.side, 3), np.uint8)
        rows = network(plan, pixels, grid)
        self._latest = _Pass(size, plan, plan.compile_parts(), pixels, rows)
        return self._latest

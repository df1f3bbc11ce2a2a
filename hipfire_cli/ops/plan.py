"""A plan: ops recorded once for a row count, then replayed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hipfire_cli.backends.abi import DECODE_ROWS, GROUP, Arguments, round_up
from hipfire_cli.backends.base import Backend, Launch, Step
from hipfire_cli.backends.memory import Buffer, Shape


class Workspace:
    """Scratch buffers by name and shape. Plans and layers share them, as only one runs at a time."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._buffers: dict[tuple[str, Shape, Any], Buffer] = {}

    def get(self, name: str, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        key = name, shape, dtype
        if key not in self._buffers:
            self._buffers[key] = self.backend.allocate(shape, dtype, zeroed=zeroed)
        return self._buffers[key]


class Plan:
    """A decode plan has up to DECODE_ROWS rows, each computed exactly as it would be alone.

    A prefill plan has up to a chunk of rows, uses the wide matrix kernels, and cannot be rolled back.
    """

    def __init__(self, workspace: Workspace, *, prefill: bool) -> None:
        self.prefill = prefill
        self.capacity = workspace.backend.chunk_rows if prefill else DECODE_ROWS
        self.steps: list[Step] = []
        self.workspace = workspace
        self._host_work: dict[int, Callable[[], None]] = {}

    def scratch(
        self, name: str, rows: int, shape: Shape, dtype: DTypeLike = np.float32, *, zeroed: bool = False
    ) -> Buffer:
        """[rows, *shape], valid until another op asks for the same name. `zeroed` is how it starts."""
        return self.workspace.get(name, (round_up(rows, self.capacity), *shape), dtype, zeroed=zeroed)[:rows]

    def activations(self, name: str, rows: int, width: int) -> Buffer:
        """Scratch that a matrix can take as its input. Its padding must be finite."""
        return self.scratch(name, rows, (round_up(width, GROUP),), np.float16, zeroed=True)

    def add(self, op: str, arguments: Arguments, *launches: Launch) -> None:
        self.steps.append(Step(op, arguments, launches))

    def meanwhile(self, work: Callable[[], None]) -> None:
        """The host does this while the ops so far run, and the later ones start after it."""
        self._host_work[len(self.steps)] = work

    def compile(self) -> Callable[[], None]:
        """A call that runs the plan and waits for it."""
        backend, calls, start = self.workspace.backend, [], 0
        for end, work in [*self._host_work.items(), (len(self.steps), backend.wait)]:
            calls += [backend.compile(self.steps[start:end], reused=not self.prefill), work]
            start = end

        def run() -> None:
            for call in calls:
                call()

        return run

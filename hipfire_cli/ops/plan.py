"""A plan: ops recorded once for a row count, then replayed."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hipfire_cli.backends.abi import DECODE_ROWS, GROUP, Arguments, round_up
from hipfire_cli.backends.base import Backend, Launch, Program, Step
from hipfire_cli.backends.memory import Buffer, Shape


class Workspace:
    """Scratch buffers by name and shape. Plans and layers share them, as only one runs at a time."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._buffers: dict[tuple[str, Shape, Any], Buffer] = {}

    def get(self, name: str, shape: Shape, dtype: DTypeLike) -> Buffer:
        key = name, shape, dtype
        if key not in self._buffers:
            # Halves feed matrices, whose padding must meet finite inputs.
            self._buffers[key] = self.backend.allocate(shape, dtype, zeroed=dtype == np.float16)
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

    def scratch(self, name: str, rows: int, shape: Shape, dtype: DTypeLike = np.float32) -> Buffer:
        """[rows, *shape], valid until another op asks for the same name."""
        return self.workspace.get(name, (round_up(rows, self.capacity), *shape), dtype)[:rows]

    def activations(self, name: str, rows: int, width: int) -> Buffer:
        """Scratch that a matrix can take as its input."""
        return self.scratch(name, rows, (round_up(width, GROUP),), np.float16)

    def add(self, op: str, arguments: Arguments, *launches: Launch) -> None:
        self.steps.append(Step(op, arguments, launches))

    def compile(self) -> Program:
        return self.workspace.backend.compile(self.steps, reused=not self.prefill)

"""What a sequence holds on one device."""

import numpy as np

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.state import StateLayout

_NO_CACHE = Buffer(0, (0,), np.dtype(np.uint8), None)


class SequenceMemory:
    def __init__(self, backend: Backend, layout: StateLayout, capacity: int) -> None:
        self.backend, self.layout = backend, layout
        self.state = backend.allocate((layout.state_bytes,), np.uint8)
        self.allocate_cache(capacity)

    def allocate_cache(self, capacity: int) -> None:
        """The old one is freed first."""
        self.cache = _NO_CACHE
        if capacity:
            self.cache = self.backend.allocate((self.layout.cache_bytes(capacity),), np.uint8)

    def copy(self, source: Buffer, target: Buffer) -> None:
        plan = Plan(Workspace(self.backend))
        copy(plan, source, target)
        self.backend.compile(plan.steps, graph=False)()
        self.backend.wait()

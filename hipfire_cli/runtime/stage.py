"""One device's share of a network's layers, and how the residual goes from it to the next device."""

from collections import abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.base import Backend, Program, Step
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.ops.disk_tier import AnyCache
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.runtime.feed import Feed, FeedMemory
from hipfire_cli.runtime.memory_plan import ArenaSize
from hipfire_cli.runtime.offload import Offload


class Share(NamedTuple):
    """A device's layers, and decode's `workspace`. A GPU without an `arena` is a dry run to measure it."""

    workspace: Workspace
    layers: range
    layout: StateLayout
    arena: ArenaSize | None = None
    offload: Offload | None = None
    expert_cache: AnyCache | None = None

    @property
    def backend(self) -> Backend:
        return self.workspace.backend

    @property
    def chunk_rows(self) -> int:
        return (self.offload.card if self.offload else self.backend).chunk_rows


class StagePass(NamedTuple):
    """A stage's recorded pass. Its `parts` start it: one in decode, and one for each layer in prefill."""

    stage: "Stage"
    feed: Feed
    plan: Plan
    parts: list[Program]

    def run(self, rows: int) -> None:
        for part in self.parts:
            part(rows)

    @property
    def steps(self) -> list[tuple[Backend, Step]]:
        if self.stage.offload:
            return list(self.stage.offload.placed(self.plan.steps))
        return [(self.stage.backend, step) for step in self.plan.steps]


class Stage:
    """One device's part of prefills of up to `chunk_rows` tokens, or without those, of decode passes.

    `index` is its place among a sequence's memories. The stage that has no `next` makes the output.
    """

    def __init__(
        self, share: Share, workspace: Workspace, network: Network, index: int, context: int, chunk_rows: int
    ) -> None:
        self.workspace, self.backend, self.layers = workspace, workspace.backend, share.layers
        self.offload, self.expert_cache = share.offload if chunk_rows else None, share.expert_cache
        self.next: Stage | None = None
        self.markers = [self.backend.marker() for _ in range(2 * bool(chunk_rows))]
        self._network, self._index, self._context, self._prefill = network, index, context, chunk_rows > 0
        self._shape = chunk_rows or DECODE_ROWS, network.streams, network.width
        self._feed_memory = FeedMemory(self.backend, network, self._shape[0], prefill=self._prefill)
        self._residual = None if chunk_rows else self.backend.allocate(self._shape, np.float32)
        self._pinned: dict[int, tuple[Buffer, NDArray[np.float32]]] = {}

    def pinned(self, layer: int) -> Buffer:
        """Host memory for the residual that enters a layer. A card can reach only what it pinned itself."""
        if layer not in self._pinned:
            self._pinned[layer] = self.backend.allocate_shared(self._shape, np.float32)
        return self._pinned[layer][0]

    def begin(
        self, rows: int, step: int = 0, *, two_way: bool = False
    ) -> tuple[Feed, Plan, Inputs, Residual]:
        """A plan that has fetched its inputs, and the residual if an earlier device makes that."""
        memory = FeedMemory(self.backend, self._network, rows, prefill=False) if step else self._feed_memory
        plan = Plan(self.workspace, rows, context=self._context, prefill=self._prefill)
        feed = Feed(memory, self._network, plan, self._index)
        values = self._residual[:rows] if self._residual else plan.scratch(rows, self._shape[1:])
        inputs, residual = feed.record(plan, self.layers, step, two_way=two_way), Residual.over(plan, values)
        if self.layers.start:
            copy(plan, self.pinned(self.layers.start)[:rows], residual.values, by_row=True)
        return feed, plan, inputs, residual

    def finish(self, feed: Feed, plan: Plan) -> StagePass:
        if self.offload:
            self.offload.reserve(plan.steps)
        parts = plan.compile_parts(self.offload) if self._prefill else [plan.compile(wait=False)]
        return StagePass(self, feed, plan, parts)

    def record(self, rows: int, taps: abc.Collection[int], *, two_way: bool) -> StagePass:
        """Records its layers, leaving the residual after them and each of their `taps` for `hand_over`."""
        feed, plan, inputs, residual = self.begin(rows, two_way=two_way)
        leaving = {self.layers.stop, *(layer for layer in taps if layer < self.layers.stop)}

        def keep(layer: int) -> None:
            if layer in self.layers[1:]:
                plan.pause()
            if layer in leaving:
                copy(plan, residual.values, self.pinned(layer), by_row=True)

        self._network.record(plan, inputs, residual, keep, slice(None))
        keep(self.layers.stop)
        assert self.next
        for layer in leaving:
            self.next.pinned(layer)
        return self.finish(feed, plan)

    def hand_over(self, rows: int) -> None:
        """Waits for this device. The next must be idle. Copies from card to card are not safe on RDNA."""
        self.backend.wait()
        if self.next:
            for layer, (_, theirs) in self.next._pinned.items():  # noqa: SLF001
                if layer <= self.layers.stop:
                    theirs[:rows] = self._pinned[layer][1][:rows]

"""One device's share of a network's layers, and how the residual goes from it to the next device."""

from collections import abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.base import Backend, Program, Step
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.runtime.feed import Feed, FeedMemory
from hipfire_cli.runtime.offload import Offload


class Share(NamedTuple):
    workspace: Workspace
    layers: range
    layout: StateLayout
    offload: Offload | None = None

    @property
    def chunk_rows(self) -> int:
        return (self.offload.card if self.offload else self.workspace).backend.chunk_rows


class StagePass(NamedTuple):
    stage: "Stage"
    feed: Feed
    plan: Plan
    run: Program

    @property
    def steps(self) -> list[tuple[Backend, Step]]:
        """Those of a whole chunk, in a prefill."""
        if self.stage.offload and self.plan.prefill:
            return list(self.stage.offload.placed(self.plan.steps))
        return [(self.stage.backend, step) for step in self.plan.steps]


class Stage:
    """`index` is its place among a sequence's memories. The stage that has no `next` makes the output."""

    def __init__(self, share: Share, network: Network, index: int, context: int, chunk_rows: int) -> None:
        self.workspace, self.layers, self.layout, self.offload = share
        self.backend = share.workspace.backend
        self.next: Stage | None = None
        self._network, self._index, self._context = network, index, context
        self._feed_memory = FeedMemory(self.backend, network, chunk_rows)
        shape = max(chunk_rows, DECODE_ROWS), network.streams, network.width
        self.residual = self.backend.allocate(shape, np.float32)
        self._pinned: dict[int, tuple[Buffer, NDArray[np.float32]]] = {}

    def pinned(self, layer: int) -> Buffer:
        """Host memory for the residual that enters a layer. A card can reach only what it pinned itself."""
        if layer not in self._pinned:
            self._pinned[layer] = self.backend.allocate_shared(self.residual.shape, np.float32)
        return self._pinned[layer][0]

    def begin(self, rows: int, *, prefill: bool, step: int = 0) -> tuple[Feed, Plan, Inputs, Residual]:
        """A plan that has fetched its inputs, and the residual if an earlier device makes that."""
        memory = FeedMemory(self.backend, self._network, 0, rows) if step else self._feed_memory
        feed = Feed(memory, self._network, rows, self._index, prefill=prefill)
        plan = Plan(self.workspace, rows, feed.spans, context=self._context, prefill=prefill)
        inputs, residual = feed.record(plan, self.layers, step), Residual.over(plan, self.residual[:rows])
        if self.layers.start:
            copy(plan, self.pinned(self.layers.start)[:rows], residual.values, by_row=True)
        return feed, plan, inputs, residual

    def record(self, rows: int, taps: abc.Collection[int], *, prefill: bool) -> StagePass:
        """Its layers, leaving the residual after them and each of their `taps` for `hand_over`."""
        feed, plan, inputs, residual = self.begin(rows, prefill=prefill)
        leaving = {self.layers.stop, *(layer for layer in taps if layer < self.layers.stop)}

        def keep(layer: int) -> None:
            if layer in leaving:
                copy(plan, residual.values, self.pinned(layer), by_row=True)

        self._network.record(plan, inputs, residual, keep, slice(None))
        keep(self.layers.stop)
        assert self.next
        for layer in leaving:
            self.next.pinned(layer)
        return StagePass(self, feed, plan, plan.compile(wait=False, by=self.offload if prefill else None))

    def hand_over(self, rows: int) -> None:
        """Waits for this device. The next must be idle. Copies from card to card are not safe on RDNA."""
        self.backend.wait()
        if self.next:
            for layer, (_, theirs) in self.next._pinned.items():  # noqa: SLF001
                if layer <= self.layers.stop:
                    theirs[:rows] = self._pinned[layer][1][:rows]

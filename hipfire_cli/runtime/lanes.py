"""Lanes: the memory in which a runner's prefills run, layer by layer, so that each can pause for others."""

import time
from collections import abc
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from hipfire_cli.backends.base import Marker
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.network import Network
from hipfire_cli.ops.disk_tier import AnyCache
from hipfire_cli.ops.plan import Workspace
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.stage import Share, Stage, StagePass

# A layer or two may start before this is noticed, and three prefills may each take their turn.
SLICE_S = 0.3
_SPARE_SHARE = 8  # The spare lane has this many times fewer rows than a usual chunk.
_BOUNDLESS = Buffer(0, (1 << 60,), np.dtype(np.uint8), None)


class ChunkRows(NamedTuple):
    """The tokens of a prefill in the runner's `own` scratch, and in room `borrowed` from the expert cache.

    0 stands for the back end's usual chunk, and for none. A runner that `pauses` has a spare lane too.
    """

    own: int = 0
    borrowed: int = 0
    pauses: bool = False


def spare_rows(usual_rows: int) -> int:
    return max(usual_rows // _SPARE_SHARE, 1)


def chained(
    shares: abc.Sequence[Share],
    workspaces: abc.Iterable[Workspace],
    network: Network,
    context: int,
    rows: int = 0,
) -> list[Stage]:
    """A stage on each device, for a prefill of up to so many `rows`, or else for decode."""
    stages = [
        Stage(share, workspace, network, index, context, rows)
        for index, (share, workspace) in enumerate(zip(shares, workspaces, strict=True), -len(shares))
    ]
    for stage, following in pairwise(stages):
        stage.next = following
    return stages


@dataclass(eq=False)
class Lane:
    stages: list[Stage]
    rows: int
    lender: AnyCache | None = None
    busy: bool = False


class Lanes:
    """A runner's own lane, a small spare one for prompts that arrive meanwhile, and a borrowed one."""

    def __init__(
        self, shares: abc.Sequence[Share], network: Network, context: int, chunks: ChunkRows
    ) -> None:
        usual = min(network.most_chunk_rows, *(share.chunk_rows for share in shares))
        self.usual_rows = min(max(usual, network.two_way_rows), context)
        self.caches = [share.expert_cache for share in shares if share.expert_cache]
        self._borrowers: WeakSet[Sequence] = WeakSet()  # that are about to borrow again

        def lane(rows: int, lender: AnyCache | None = None) -> Lane:
            workspaces = (_workspace(share, rows, lender) for share in shares)
            return Lane(chained(shares, workspaces, network, context, rows), rows, lender)

        self.own = lane(chunks.own or self.usual_rows)
        self._spare = [lane(spare_rows(self.usual_rows))] if chunks.pauses else []
        self._borrowed = [lane(chunks.borrowed, self.caches[-1])] if chunks.borrowed else []
        self.longest = (*self._borrowed, self.own)[0]

    def free(self, tokens: int, least: int = 0) -> Lane | None:
        """The best for a prefill of so many tokens, which may have room for only the `least` of them."""
        borrowed = self._borrowed if tokens > self.own.rows or self.own.busy else []
        return next(
            (lane for lane in (*borrowed, self.own, *self._spare) if not lane.busy and lane.rows >= least),
            None,
        )

    def plan_rows(self, lane: Lane, tokens: int) -> int:
        """What is borrowed must be fetched again, so a shorter prefill has a smaller plan there."""
        rows = 2 * self.own.rows if lane.lender else lane.rows
        while rows < min(tokens, lane.rows):
            rows *= 2
        return min(rows, lane.rows)

    def expect(self, sequence: Sequence, tokens: int) -> None:
        """Says how many more of its tokens are to be read."""
        if self._borrowed and tokens > self.own.rows:
            self._borrowers.add(sequence)
        else:
            self._borrowers.discard(sequence)

    def give_back(self) -> bool:
        """Refills the expert caches, unless their room is still wanted. Returns whether any had gaps."""
        lacking = [cache for cache in self.caches if cache.has_gaps]
        if not lacking or self._borrowers or any(lane.busy for lane in self._borrowed):
            return False
        for cache in lacking:
            cache.refill()
        return True


def _workspace(share: Share, rows: int, lender: AnyCache | None) -> Workspace:
    backend = share.backend
    if not (backend.is_gpu and rows):
        return Workspace(backend, pinned_by=share.offload.card if share.offload else None)
    if lender:
        return Workspace(backend, arena=lender.room)
    size = share.arena
    return Workspace(
        backend, arena=backend.allocate((size.bytes_for(rows),), np.uint8) if size else _BOUNDLESS
    )


def run_paced(busy: abc.Sequence[tuple[StagePass, int]]) -> abc.Iterator[float]:
    """Runs each device's pass, on so many tokens. Whenever a slice of time is over, it waits for the devices
    and yields the share that is done. It does not wait at the end.

    The host queues one round of layers ahead of the devices, so they never idle for it.
    """
    # Cards start first, as the CPU returns only when it is done.
    busy = sorted(busy, key=lambda each: each[0].stage.backend.kind == "cpu")
    rounds, began = min(len(each.parts) for each, _ in busy), None
    running: list[Marker] = []
    for done in range(rounds):
        if began is None:
            began = time.perf_counter()
            for each, tokens in busy:
                if cache := each.stage.expert_cache:
                    cache.expect(tokens)
        for each, tokens in busy:
            for part in each.parts[done * len(each.parts) // rounds : (done + 1) * len(each.parts) // rounds]:
                part(tokens)
        earlier, running = running, [each.stage.markers[done % 2] for each, _ in busy]
        for marker in running:
            marker.set()
        for marker in earlier:
            marker.wait()
        if done + 1 < rounds and time.perf_counter() - began > SLICE_S:
            for each, _ in busy:
                each.stage.backend.wait()
            began = None
            yield (done + 1) / rounds

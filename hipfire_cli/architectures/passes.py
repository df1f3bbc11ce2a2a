"""What the trunk and the head share: recorded passes, the residual, and the way back to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from hipfire_cli.architectures.feed import Feed, FeedView
from hipfire_cli.architectures.network import Inputs, Network
from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.sampling.candidates import Candidates


class Result(Enum):
    """How far a pass goes."""

    CACHES = auto()
    LOGITS = auto()
    CANDIDATES = auto()


@dataclass(frozen=True)
class Pass:
    feed: FeedView
    plan: Plan
    run: Callable[[], None]
    logits: Buffer | None


# Records the ops for some rows, and returns their logits if the result has them.
Recorder = Callable[[Plan, Inputs, int, Result], Buffer | None]


class Stage:
    """The device memory that every pass of one model works in."""

    def __init__(self, backend: Backend, network: Network, context: int) -> None:
        self.backend, self.network, self.context = backend, network, context
        self.workspace = Workspace(backend)
        self.feed = Feed(backend, network)
        # The trunk's rows and then the head's, so that one row number tells the head which to continue.
        self.residuals = backend.allocate(
            (2 * backend.chunk_rows, network.streams, network.embedding.width), np.float32
        )

    def check(self, ids: Sequence[int], position: int, *, prefill: bool) -> None:
        """The kernels trust these bounds."""
        most = self.backend.chunk_rows if prefill else DECODE_ROWS
        if not 1 <= len(ids) <= most:
            raise ValueError(f"a pass takes 1 to {most} tokens, not {len(ids)}")
        if position + len(ids) > self.context:
            raise ValueError(f"{position + len(ids)} tokens do not fit a context of {self.context}")
        if min(ids) < 0 or max(ids) >= self.network.embedding.rows:
            raise ValueError(f"token ids must be from 0 to {self.network.embedding.rows - 1}")


class Passes:
    """Records each kind of pass when it is first needed."""

    def __init__(self) -> None:
        self._recorded: dict[tuple[int, Result, bool], Pass] = {}

    def get(self, stage: Stage, record: Recorder, rows: int, result: Result, prefill: bool) -> Pass:
        key = rows, result, prefill
        if key not in self._recorded:
            if prefill:  # a prompt's last chunk can have any length, so only whole chunks are kept
                whole = stage.backend.chunk_rows
                self._recorded = {k: kept for k, kept in self._recorded.items() if not k[2] or k[0] == whole}
            plan = Plan(stage.workspace, prefill=prefill)
            feed = FeedView(stage.feed, plan, rows)
            logits = record(plan, feed.inputs, rows, result)
            self._recorded[key] = Pass(feed, plan, plan.compile(), logits)
        return self._recorded[key]


class Shortlist:
    """Each row's best ids and logits, which the device writes straight into host memory."""

    def __init__(self, backend: Backend, count: int) -> None:
        self.ids, self._ids = backend.allocate_shared((DECODE_ROWS, count), np.int32)
        self.logits, self._logits = backend.allocate_shared((DECODE_ROWS, count), np.float32)
        self._row_starts = np.arange(0, DECODE_ROWS * count, count)[:, None]

    def read(self, rows: int) -> list[Candidates]:
        # They arrive in id order, so a stable sort gives ties to the lower id. fmax puts a NaN first.
        order = np.fmax(-self._logits[:rows], -np.inf).argsort(kind="stable") + self._row_starts[:rows]
        return list(map(Candidates, self._ids.take(order), self._logits.take(order)))

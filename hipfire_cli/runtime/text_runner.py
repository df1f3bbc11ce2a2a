"""Runs the passes of an embedder or a reranker, each of which holds as many texts as fit."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import GROUP, TILE, divide_up, round_up
from hipfire_cli.backends.base import Backend
from hipfire_cli.families.pooled import PooledNetwork
from hipfire_cli.ops.movement import CELL_BYTES, copy
from hipfire_cli.ops.plan import SPAN, Plan, Workspace
from hipfire_cli.ops.texts import TEXT_GROUP
from hipfire_cli.runtime.feed import TableReader

# Tokens in a pass of short texts: on a GPU, enough to fill it; on the CPU, few enough to stay in its caches.
_USUAL_ROWS = {True: 8192, False: 1024}
_OVERREAD = 2  # rows, since `expand` may read a little too far


class Text(NamedTuple):
    """What one row is pooled from. In a pair, the `second` text starts at that position."""

    ids: Sequence[int]
    second: int = 1 << 30


class TextRunner:
    """One plan, for any texts of up to `context` tokens each."""

    def __init__(self, backend: Backend, network: PooledNetwork, context: int) -> None:
        self.backend, self.network, self.usual_rows = backend, network, _USUAL_ROWS[backend.is_gpu]
        rows, row_bytes = round_up(max(context, self.usual_rows), GROUP), network.embedding.row_bytes
        span, self._span = backend.allocate_shared((CELL_BYTES,), SPAN)  # so that whole cells can be copied
        groups, self._groups = backend.allocate_shared((rows // TILE,), TEXT_GROUP)
        token_rows = backend.allocate_shared((rows + _OVERREAD, 1, row_bytes), np.uint8)[0][:rows]
        self._embedding = TableReader(network.embedding, token_rows)

        # Every kernel reads the two tables, so those are fetched to the device.
        fetched = [backend.allocate(each.shape, each.dtype) for each in (span, groups)]
        plan = Plan(Workspace(backend), rows, fetched[0], prefill=True)
        for source, target in zip((span, groups), fetched, strict=True):
            copy(plan, source, target)
        self._pooled = network.record(plan, token_rows, fetched[1])
        self._parts = plan.compile_parts()

    def fitting(self, texts: Iterable[Text]) -> list[Text]:
        """The first of them, as many as make a pass."""
        taken: list[Text] = []
        rows = groups = 0
        for text in texts:
            rows, groups = rows + len(text.ids), groups + divide_up(len(text.ids), GROUP)
            if taken and (rows > self.usual_rows or groups > len(self._groups)):
                break
            taken.append(text)
        return taken

    def run(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        """The pooled rows of texts that are `fitting`."""
        groups: list[tuple[int, int, int, int]] = []
        firsts, rows = [], 0
        for ids, second in texts:
            firsts.append(len(groups))
            groups += ((rows, len(ids), position, second) for position in range(0, len(ids), GROUP))
            rows += len(ids)
        self._span["rows"], self._groups[: len(groups)], self._groups[len(groups) :] = rows, groups, 0
        self._embedding.read(list(chain.from_iterable(text.ids for text in texts)))
        try:
            for part in self._parts:
                part(rows)
        finally:
            self.backend.wait()
        return self.backend.download(self._pooled[: firsts[-1] + 1])[firsts]

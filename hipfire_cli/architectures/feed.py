"""The one block of pinned memory through which the host gives a pass its inputs."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.network import Inputs, Network
from hipfire_cli.backends.abi import STRUCTS, round_up
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer, Shape
from hipfire_cli.backends.rows import RowReader
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.select import PENALTY

ALIGNMENT = 32
CURSOR, BYTE, FLOAT = np.dtype(STRUCTS["Cursor"]), np.dtype(np.uint8), np.dtype(np.float32)

Field = tuple[int, Shape, np.dtype[Any]]


def _lay_out(network: Network, rows: int) -> tuple[dict[str, Field], int]:
    """Offsets for a row count, so that a pass copies no more than it uses."""
    rope, ngrams = network.rope, network.ngrams
    arrays: dict[str, tuple[Shape, np.dtype[Any]]] = {
        "cursor": ((), CURSOR),
        "angles": ((rope.look_back + rows, rope.pairs, 2), FLOAT),
        "token_rows": ((rows, 1, network.embedding.row_bytes), BYTE),
        "penalty": ((), PENALTY),
        "ngram_rows": ((rows, ngrams.heads, ngrams.table.row_bytes) if ngrams else (0,), BYTE),
    }
    fields, offset = {}, 0
    for name, (shape, dtype) in arrays.items():
        fields[name] = offset, shape, dtype
        offset += round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
    return fields, offset


class Feed:
    def __init__(self, backend: Backend, network: Network) -> None:
        nbytes = _lay_out(network, backend.chunk_rows)[1] + ALIGNMENT  # `expand` may read a little too far
        self.network = network
        self.pinned, self.host = backend.allocate_shared((nbytes,), BYTE)
        self.device = backend.allocate((nbytes,), BYTE)


class FeedView:
    """A feed, laid out for one plan, whose first op brings all but the n-gram rows to the device."""

    def __init__(self, feed: Feed, plan: Plan, rows: int) -> None:
        fields, end = _lay_out(feed.network, rows)
        device = {name: feed.device.view(*field) for name, field in fields.items()}
        self._host: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype, feed.host, offset)
            for name, (offset, shape, dtype) in fields.items()
        }
        pinned = {name: feed.pinned.view(*field) for name, field in fields.items()}
        self._rope, ngrams = feed.network.rope, feed.network.ngrams
        self._embedding = RowReader(feed.network.embedding, pinned["token_rows"])
        self._earlier: Sequence[int] = ()
        self._ids: Sequence[int] = ()
        self.penalty: NDArray[np.void] = self._host["penalty"]
        ngram_start, ngram_rows = fields["ngram_rows"][0], device.pop("ngram_rows")

        @cache
        def fetch_ngrams() -> Buffer:
            assert ngrams
            table = RowReader(ngrams.table, pinned["ngram_rows"])
            plan.meanwhile(lambda: table.read(ngrams.rows(self._earlier, self._ids)))
            copy(plan, feed.pinned[ngram_start:end], ngram_rows)
            return ngram_rows

        copy(plan, feed.pinned[:ngram_start], feed.device)
        self.inputs = Inputs(**device, ngram_rows=fetch_ngrams)

    def write(
        self,
        ids: Sequence[int],
        position: int,
        *,
        earlier: Sequence[int] = (),
        replay: int = 0,
        source_row: int = 0,
    ) -> None:
        self._earlier, self._ids = earlier, ids
        self._host["cursor"][()] = position, replay, source_row
        self._host["angles"][:] = self._rope.angles(position, len(ids))
        self._embedding.read(ids)

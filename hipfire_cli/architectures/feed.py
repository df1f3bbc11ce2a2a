"""The one block of pinned memory through which the host gives a pass its inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.network import Inputs, Network
from hipfire_cli.backends.abi import STRUCTS, round_up
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Shape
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
        "ngram_rows": ((rows, ngrams.heads, ngrams.table.row_bytes) if ngrams else (0,), BYTE),
        "penalty": ((), PENALTY),  # last, since `expand` may read a little past the rows
    }
    fields, offset = {}, 0
    for name, (shape, dtype) in arrays.items():
        fields[name] = offset, shape, dtype
        offset += round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
    return fields, offset


class Feed:
    def __init__(self, backend: Backend, network: Network) -> None:
        nbytes = _lay_out(network, backend.chunk_rows)[1]
        self.network = network
        self.pinned, self.host = backend.allocate_shared((nbytes,), BYTE)
        self.device = backend.allocate((nbytes,), BYTE)


class FeedView:
    """A feed, laid out for one plan. Its first op brings the block to the device."""

    def __init__(self, feed: Feed, plan: Plan, rows: int) -> None:
        fields, nbytes = _lay_out(feed.network, rows)
        copy(plan, feed.pinned[:nbytes], feed.device)
        self.inputs = Inputs(**{name: feed.device.view(*field) for name, field in fields.items()})
        self._network = feed.network
        self._host: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype, feed.host, offset)
            for name, (offset, shape, dtype) in fields.items()
        }
        self.penalty: NDArray[np.void] = self._host["penalty"]

    def write(self, ids: Sequence[int], position: int, *, replay: int = 0, source_row: int = 0) -> None:
        self._host["cursor"][()] = position, replay, source_row
        self._network.rope.write(position, self._host["angles"])
        self._network.embedding.read(ids, self._host["token_rows"])

    def write_ngrams(self, earlier: Sequence[int], ids: Sequence[int]) -> None:
        if ngrams := self._network.ngrams:
            ngrams.table.read(ngrams.rows(earlier, ids), self._host["ngram_rows"])

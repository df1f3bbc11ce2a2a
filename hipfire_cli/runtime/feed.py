"""A pass's inputs: the host writes them into a block of pinned memory, and the plan fetches that first."""

import ctypes
import math
from collections import abc
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import STRUCTS, pack, round_up
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer, Shape
from hipfire_cli.errors import ModelError
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.pictures import Pictures
from hipfire_cli.kernel_files import host_library
from hipfire_cli.ops.attention import Angles
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import SPAN, Plan
from hipfire_cli.ops.select import MAX_PENALTY_WINDOW
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Penalties, Steering
from hipfire_cli.weights.tensor import Table

# The lookup's rows are written while a pass runs, so they may share no cache line with what it has read
# already: RDNA4 under ROCm before 7.2 would see that line stale.
ALIGNMENT = 256
BYTE, INT, FLOAT = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float32)

Field = tuple[int, Shape, np.dtype[Any]]


class Tapped(NamedTuple):
    """Hidden states on the device. The one for a span's row i is `rows[(first + i) & mask]`.

    The rows of the layers that were exposed with this one follow them in memory.
    """

    rows: Buffer
    first: int
    mask: int

    @property
    def prefilled(self) -> bool:
        """Whether they are a prefill's own rows, and not a sequence's ring buffer."""
        return self.mask == -1


class Span(NamedTuple):
    """One sequence's rows in a pass: `ids` are tried from its position on."""

    sequence: Sequence
    ids: list[int]
    penalties: Penalties = Penalties()
    source: Tapped | None = None  # for a network that reads taps
    ahead: int = 0  # rows tried in earlier passes that these follow; then none of them can be committed
    steering: Steering | None = None
    lender: Sequence | None = None  # whose position and memory the rows use instead, and leave unchanged

    @property
    def history(self) -> list[int]:
        """The tokens before `ids` that its penalties count."""
        position = self.sequence.position
        return self.sequence.pictures.plain(
            self.sequence.tokens[max(position - self.penalties.window, 0) : position]
        )


def _lay_out(network: Network, rows: int, prefill: bool) -> tuple[dict[str, Field], int]:
    """Offsets for a row count, so that a pass copies no more than it uses."""
    rope, lookup = network.rope, network.lookup
    arrays: dict[str, tuple[Shape, np.dtype[Any]]] = {
        "spans": ((1 if prefill else rows,), SPAN),
        "history": ((0 if prefill else rows * (MAX_PENALTY_WINDOW + 1),), INT),
        "angles": ((rows, len(rope.look_backs), rope.pairs, 2), FLOAT),
        "token_rows": ((rows, 1, network.embedding.row_bytes), BYTE),
        "pictures": ((rows * (prefill and network.sees),), np.dtype(np.int64)),
        "table_rows": ((rows, lookup.heads, lookup.table.row_bytes) if lookup else (0,), BYTE),
    }
    fields, offset = {}, 0
    for name, (shape, dtype) in arrays.items():
        fields[name] = offset, shape, dtype
        offset += round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
    return fields, offset + ALIGNMENT  # `expand` may read a little too far


class FeedMemory:
    """Room for the inputs of a network's passes of up to `rows`: on the host, and for decode the device."""

    def __init__(self, backend: Backend, network: Network, rows: int, *, prefill: bool) -> None:
        nbytes = _lay_out(network, rows, prefill)[1]
        self.pinned, self.host = backend.allocate_shared((nbytes,), BYTE)
        self.device = None if prefill else backend.allocate((nbytes,), BYTE)
        self._backend, self._width = backend, network.width
        self._picture_rows: tuple[Buffer, NDArray[np.float32]] | None = None

    def picture_rows(self, count: int) -> tuple[Buffer, NDArray[np.float32]]:
        """Room for at least that many, which is pinned only once a picture comes."""
        if not self._picture_rows or len(self._picture_rows[0]) < count:
            self._picture_rows = self._backend.allocate_shared((count, self._width), FLOAT)
        return self._picture_rows


class Feed:
    """A `FeedMemory` laid out for one plan, which gets its row table here.

    `device` is its place among a sequence's memories.
    """

    def __init__(self, memory: FeedMemory, network: Network, plan: Plan, device: int) -> None:
        self._memory, self._network, self._index, self._prefill = memory, network, device, plan.prefill
        fields, nbytes = _lay_out(network, plan.rows, plan.prefill)
        self._fields, self._on_device = fields, memory.device or plan.buffer((nbytes,), BYTE)
        self._pinned = {name: memory.pinned.view(*field) for name, field in fields.items()}
        self._device = {name: self._on_device.view(*field) for name, field in fields.items()}
        self._host: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype, memory.host, offset)
            for name, (offset, shape, dtype) in fields.items()
        }
        self._table = memory.host.data[: self._pinned["spans"].nbytes]
        self._embedding = TableReader(network.embedding, self._pinned["token_rows"])
        self._looked_up: list[tuple[list[int], list[int]]] = []
        plan.spans, self.token_rows = self._device["spans"], self._pinned["token_rows"]

    def record(self, plan: Plan, layers: range, step: int, *, two_way: bool) -> Inputs:
        """Records the fetch of all but the lookup's rows, which the host reads while the first layer runs."""
        pinned, device, lookup = self._pinned, self._device, self._network.lookup
        if self._prefill:
            for name in "spans", "angles", "token_rows":
                copy(plan, pinned[name], device[name], by_row=name != "spans")
        else:
            copy(plan, self._memory.pinned[: self._fields["table_rows"][0]], self._on_device)

        @cache
        def fetch_table_rows() -> Buffer:
            assert lookup
            table = TableReader(lookup.table, pinned["table_rows"])
            plan.meanwhile(lambda: table.read(lookup.rows(self._looked_up)))
            copy(plan, pinned["table_rows"], device["table_rows"], by_row=True)
            return device["table_rows"]

        angles = Angles(device["angles"], self._network.rope.look_backs)
        pictures = pinned["pictures"] or None
        return Inputs(
            angles, device["token_rows"], device["history"], fetch_table_rows, layers, pictures, two_way, step
        )

    def write(self, spans: abc.Sequence[Span], *, penalize: bool) -> None:
        ids: list[int] = []
        history: list[int] = []
        table, lookup, self._looked_up = b"", self._network.lookup, []
        for span in spans:
            sequence = span.lender or span.sequence
            rows, position = len(span.ids), sequence.position + span.ahead
            memory, replay = sequence.memories[self._index], 0 if self._prefill else sequence.replay
            entry = STRUCTS["Span"](
                state=memory.state.address, cache=memory.cache.address, capacity=sequence.cache_positions,
                rows=rows, first_row=len(ids), position=position, replay=replay,
            )  # fmt: skip
            if span.sequence.taps:
                entry.taps = span.sequence.taps.address
            if source := span.source:
                entry.source, entry.source_row, entry.source_mask = source.rows.address, *source[1:]
                entry.source_rows = len(source.rows)
            if penalize and (penalties := span.penalties).active:
                entry.repeat, entry.presence = penalties.repeat, penalties.presence
                entry.frequency, entry.penalty_window = penalties.frequency, penalties.window
                entry.history_start = len(history)
                history += span.history + span.ids
                entry.history_end = len(history) - rows + 1
            pictures = sequence.pictures
            if lookup:
                earlier, token = (
                    sequence.tokens[max(position - lookup.size, 0) : position],
                    lookup.picture_token,
                )
                self._looked_up.append((pictures.plain(earlier, token), pictures.plain(span.ids, token)))
            self._network.rope.write(position, self._host["angles"][len(ids) : len(ids) + rows], pictures)
            if len(self._host["pictures"]):
                self._write_pictures(pictures, position + self._network.token_lead, rows)
            table += bytes(entry) * (1 if self._prefill else rows)
            ids += pictures.plain(span.ids)
        self._table[:] = table
        if history:
            self._host["history"][: len(history)] = history
        self._embedding.read(ids)

    def _write_pictures(self, pictures: Pictures, start: int, rows: int) -> None:
        addresses, used = self._host["pictures"], 0
        addresses[:rows] = 0
        runs = list(pictures.rows_between(start, start + rows))
        for first, run in runs:
            pinned, host = self._memory.picture_rows(sum(len(each) for _, each in runs))
            host[used : used + len(run)] = run
            addresses[first : first + len(run)] = (
                pinned.address + np.arange(used, used + len(run)) * run[0].nbytes
            )
            used += len(run)


class TableReader:
    """Reads rows of a table on disk, in their stored type, into the start of `target` in host memory."""

    def __init__(self, table: Table, target: Buffer) -> None:
        self._rows = np.zeros(target.nbytes // table.row_bytes, np.uint64)
        self._table = table
        self._arguments = pack(
            "TableRead", rows=self._rows.ctypes.data, target=target, start=table.offset,
            file=table.handle, row_bytes=table.row_bytes,
        )  # fmt: skip
        self._call, self._pointer = host_library().read_rows, ctypes.byref(self._arguments)

    def read(self, rows: list[int] | NDArray[np.uint64]) -> None:
        self._rows[: len(rows)] = rows
        self._arguments.count = len(rows)
        if not self._call(self._pointer):
            raise ModelError(f"{self._table.path} was cut short or became unreadable while it was in use")

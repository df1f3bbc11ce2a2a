"""Experts that live in host memory, and the card's cache of those that were chosen lately.

Kernels decide what a pass reads and evicts (kernels/gpu/expert_cache.hip). Between passes the host lends the
cache's room to a long prefill, fills it again, and picks what a prefill should be sent ahead of its routers.
"""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import PLAIN_THREADS, Arguments, divide_up, pack
from hipfire_cli.backends.base import Backend, Interlude, Launch, Marker, Program, Step
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.movement import CELL_BYTES
from hipfire_cli.ops.plan import Plan

Counts = NDArray[np.int32]

_LEAST_TOKENS = 256  # of a prefill that is sent experts ahead
_WORTH_SENDING = 2  # rows that are expected to choose an expert
_UNSEEN_USES = 1 / 32  # so that with no history, only a prefill of some thousand tokens is sent them all
REMEMBERED_USES = 1 << 20  # in a layer; past this, the older ones count half
_RAISING, _LOWERING = slice(2), slice(2, 3)  # of an expert's parts


def likely_experts(uses: Counts, pairs: int) -> NDArray[np.bool_]:
    """The experts that `pairs` more choices will probably include, by each layer's `uses` so far."""
    total = uses.sum(-1, keepdims=True, dtype=np.int64) + uses.shape[-1]
    return np.asarray(pairs * (uses + _UNSEEN_USES) / total >= _WORTH_SENDING)


class Lookups(NamedTuple):
    """How many experts decode has `chosen`, how many of them the card lacked, and how many RAM did too."""

    chosen: int = 0
    missed: int = 0
    read: int = 0

    def plus(self, other: "Lookups", times: int = 1) -> "Lookups":
        return Lookups(*(own + times * more for own, more in zip(self, other, strict=True)))


class _Tables(NamedTuple):
    """The host's copy of every layer's CacheTable, and its columns. Slots and experts are stored plus one."""

    whole: Counts
    lent: Counts
    slot_of: Counts
    uses: Counts
    owners: Counts
    stamps: Counts


class _Turn(NamedTuple):
    """Some parts' room in the landing: the kernels have left it `free`, or experts have `landed` in it."""

    free: Marker
    landed: Marker


class ExpertCache:
    """One card's, for layers with `layer_bytes` of experts each. A slot holds one expert of every layer.

    With no slots there is only the *landing*: room for one layer's experts, which a prefill reads there.
    """

    def __init__(self, backend: Backend, layer_bytes: Sequence[int], experts: int, slots: int) -> None:
        self.backend, self.experts, self.slots = backend, experts, slots
        self.slot_bytes = sum(layer_bytes) // experts
        self.room = backend.allocate((slots * self.slot_bytes,), np.uint8)
        self.landing = backend.allocate((max(layer_bytes),), np.uint8)
        self.tally = backend.allocate((2,), np.int64, zeroed=True)  # decode's lookups and misses
        self.tables = backend.allocate((len(layer_bytes), 2 + 2 * experts + 2 * slots), np.int32, zeroed=True)
        self.landed, self.host_landed = backend.allocate_shared((len(layer_bytes), experts), np.bool_)
        self.turns = [_Turn(backend.marker(), backend.marker()) for _ in (_RAISING, _LOWERING)]
        self.layers: dict[str, CachedLayer] = {}
        self.pairs_per_token = 0
        self._moves = backend.allocate((len(layer_bytes), 1 + 2 * experts), np.int32)
        self.has_gaps = False  # which `refill` may be able to fill
        self._lent = 0

    def add(self, name: str, gate: Matrix, up: Matrix, down: Matrix) -> "CachedLayer":
        last = next(reversed(self.layers.values()), None)
        self.layers[name] = CachedLayer(self, len(self.layers), (gate, up, down), last)
        return self.layers[name]

    def lookups(self) -> Lookups:
        return Lookups(*self.backend.download(self.tally).tolist()) if self.slots else Lookups()

    def lend(self, nbytes: int) -> None:
        """Gives up the start of `room`, where the last slots lie, until `refill`."""
        if (lent := divide_up(nbytes, self.slot_bytes)) > self._lent:
            tables, kept = self._read(), self.slots - lent
            tables.slot_of[tables.slot_of > kept] = 0
            tables.owners[:, kept:] = tables.stamps[:, kept:] = 0
            tables.lent[:], self.has_gaps = lent, True
            self._write(tables)
            self._lent = lent

    def expect(self, tokens: int) -> None:
        """Picks what a prefill of so many tokens is sent ahead. That changes no result."""
        self.host_landed[:] = False
        if tokens >= _LEAST_TOKENS:
            tables = self._read()
            self.host_landed[:] = likely_experts(tables.uses, tokens * self.pairs_per_token) & (
                tables.slot_of == 0
            )
            self.has_gaps |= not tables.owners.all()  # What is sent ahead takes no slot.

    def refill(self) -> None:
        """Takes back what was lent, and fills the empty slots with the busiest experts that have none."""
        if not self.has_gaps:
            return
        tables, moves = self._read(), np.zeros(self._moves.shape, np.int32)
        for own, uses, slot_of, owners in zip(moves, tables.uses, tables.slot_of, tables.owners, strict=True):
            lacking, empty = np.flatnonzero((slot_of == 0) & (uses > 0)), np.flatnonzero(owners == 0)
            busiest = lacking[np.argsort(-uses[lacking], kind="stable")][: len(empty)]
            own[0] = len(busiest)
            own[1:][: 2 * len(busiest)] = np.stack([busiest, empty[: len(busiest)]], 1).ravel()
            uses >>= uses.sum(dtype=np.int64) > REMEMBERED_USES
        tables.lent[:] = self._lent = 0
        self._write(tables)
        self.backend.write(moves.reshape(-1).view(np.uint8), self._moves)
        self._fetch_moves()
        self.backend.wait()
        self.has_gaps = False

    def uses(self) -> dict[str, Counts]:
        """For each layer, how many rows have chosen each expert."""
        return dict(zip(self.layers, self._read().uses, strict=True))

    def start_from(self, uses: Mapping[str, Counts]) -> None:
        """Forgets what it holds, and takes the busiest by these `uses`."""
        tables = self._read()
        tables.whole[:] = 0
        for own, name in zip(tables.uses, self.layers, strict=True):
            own[:] = uses.get(name, 0)
        self._write(tables)
        self.has_gaps = True
        self.refill()

    def _read(self) -> _Tables:
        whole = self.backend.download(self.tables)
        return _Tables(
            whole, *np.split(whole, np.cumsum([1, 1, self.experts, self.experts, self.slots]), 1)[1:]
        )

    def _write(self, tables: _Tables) -> None:
        self.backend.write(tables.whole.reshape(-1).view(np.uint8), self.tables)

    @cached_property
    def _fetch_moves(self) -> Program:
        each = [
            (layer, layer.arguments(moves=self._moves[at:][:1]))
            for at, layer in enumerate(self.layers.values())
        ]
        return self.backend.compile([Step("", own, [layer.fetch(own)]) for layer, own in each], graph=False)


class CachedLayer:
    """One layer's part of the cache. `matrices` are its gate, up and down."""

    def __init__(
        self, cache: ExpertCache, index: int, matrices: Sequence[Matrix], last: "CachedLayer | None"
    ) -> None:
        self._cache, self._index, self._parts = weakref.proxy(cache), index, []
        # The slots go down from the end of the room, so that those which are lent first are at its start.
        self.start: int = last.start + last.expert_bytes if last else cache.room.nbytes - cache.slot_bytes
        self.expert_bytes: int = 0
        offset = 0
        for at, matrix in enumerate(matrices):
            # The second half of a merged gate and up travels with the first.
            is_half = at > 0 and matrix.data.owner is matrices[at - 1].data.owner
            within = matrix.data.address - matrices[at - 1].data.address if is_half else 0
            offset = offset if is_half else self.expert_bytes
            self.expert_bytes += 0 if is_half else matrix.expert_bytes
            part = pack(
                "ExpertPart", host=matrix.data, expert_bytes=matrix.expert_bytes,
                slots=cache.room.address + self.start + offset + within if cache.slots else None,
                landing=cache.landing.address + offset * cache.experts + within,
                cells=0 if is_half else matrix.expert_bytes // CELL_BYTES,
            )  # fmt: skip
            self._parts.append(part)
        self.down_offset: int = offset
        # A larger gate and up reach into the room of the last layer's down.
        self._first_turn = int(bool(last and offset > last.down_offset))

    def arguments(self, **fields: object) -> Arguments:
        cache = self._cache
        return pack(
            "ExpertCache", part=self._parts, table=cache.tables[self._index :][:1], tally=cache.tally,
            slot_bytes=-cache.slot_bytes, experts=cache.experts, slots=cache.slots,
            rows_in_place=CONSTANTS["PREFILL_ROWS"], **fields,
        )  # fmt: skip

    def fetch(self, arguments: Arguments) -> Launch:
        blocks = divide_up(max(part.cells for part in self._parts), CONSTANTS["FETCH_CELLS"] * PLAIN_THREADS)
        return Launch("expert_cache", "cache_fetch", (blocks, len(self._parts)), PLAIN_THREADS, arguments)

    def around(
        self, plan: Plan, up: list[Launch], down: list[Launch], choices: Buffer, counts: Buffer | None
    ) -> tuple[list[Launch | Interlude], Buffer | None]:
        """What runs after routing, the products among it, and where it says that each expert now lies."""
        cache = self._cache
        if not (cache.slots or plan.prefill):
            return [*up, *down], None
        shifts, cache.pairs_per_token = (
            plan.buffer((cache.experts, len(self._parts)), np.int64),
            choices.shape[1] - 1,
        )
        arguments = self.arguments(
            choices=choices, counts=counts, shifts=shifts, pairs=len(choices.flat()),
            moves=plan.buffer((1 + 2 * cache.experts,), np.int32), landed=cache.landed[self._index :][:1],
        )  # fmt: skip
        placing = (
            Launch("expert_cache", "cache_assign", (1,), PLAIN_THREADS, arguments),
            self.fetch(arguments),
        )
        if not plan.prefill:
            return [*placing, *up, *down], shifts
        raising, lowering = cache.turns
        return [
            *placing, partial(self._send, _RAISING, cache.turns[self._first_turn].free, raising.landed), *up,
            raising.free.set, partial(self._send, _LOWERING, lowering.free, lowering.landed), *down,
            lowering.free.set,
        ], shifts  # fmt: skip

    def _send(self, parts: slice, free: Marker, landed: Marker) -> None:
        """The host queues a layer while the last one runs, so the copies start once their room is `free`."""
        cache = self._cache
        flags = cache.host_landed[self._index]
        if not flags.any():
            return
        runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
        free.hold(aside=True)
        for part in self._parts[parts]:
            host, landing, size = part.host, part.landing, part.expert_bytes
            for first, end in runs if part.cells else ():
                cache.backend.copy_aside(host + first * size, landing + first * size, (end - first) * size)
        landed.set(aside=True)
        landed.hold()

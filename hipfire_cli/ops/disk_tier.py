"""Experts that stay in the model's file, behind a cache on the card and another in RAM.

After each router the host waits for its choices, and brings the experts that the card lacks. So no kernel
ever waits for the disk. RAM holds experts as the file does, and the card tiles them as they arrive. Each
cache keeps what is chosen most, and RAM leaves to the card what that holds. No result depends on any of it.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import divide_up
from hipfire_cli.backends.base import Interlude, Launch
from hipfire_cli.backends.gpu import GpuBackend
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.errors import PinningError
from hipfire_cli.ops.expert_cache import REMEMBERED_USES, Counts, ExpertCache, Lookups, likely_experts
from hipfire_cli.ops.expert_reads import ExpertReader, Place, Read
from hipfire_cli.ops.plan import Plan

Experts = NDArray[np.intp]

LEAST_SPARE = 2  # places for reads that the RAM does not keep: one for decode, and one to read ahead
_SPARE_SHARE = 16  # They take this many times less than the RAM's share, and at most a layer's worth.
_DECODE_SPARE = 16  # that reading ahead leaves free
_OTHER_BYTES = 384 << 20  # of the RAM's share, for the rest of a model: its inputs, tokenizer and transfers
_SLAB_BYTES = 256 << 20  # of the RAM's cache, pinned at a time
_RECENT_DECAY = 0.5 ** (1 / 128)  # for each row of decode
_CARD_MARGIN = (
    1.25  # What leaves the card must be read from the disk again, so a rival must be clearly better.
)
_EMPTY = -1


class Slots:
    """Which expert each slot of one layer's cache holds."""

    def __init__(self, experts: int, count: int) -> None:
        self.owners, self.slot_of = np.full(count, _EMPTY), np.full(experts, _EMPTY)
        self.usable = count

    def lacking(self, experts: Experts) -> Experts:
        return np.compress(self.slot_of[experts] == _EMPTY, experts)

    def admit(
        self, rivals: Experts, worth: NDArray[np.float64], busy: Sequence[int] | Experts, margin: float = 1
    ) -> dict[int, int]:
        """Empties a slot for each of the `rivals` that is worth more than an owner who is not `busy`."""
        held = np.append(worth * margin, -np.inf)  # The last is an empty slot's.
        held[np.asarray(busy, np.intp)] = np.inf
        held = held[self.owners[: self.usable]]
        best, worst = rivals[np.argsort(-worth[rivals], kind="stable")], np.argsort(held, kind="stable")
        best, worst = best[: len(worst)], worst[: len(best)]
        wins = worth[best] > held[worst]
        self.empty(worst[wins])
        return dict(zip(best[wins].tolist(), worst[wins].tolist(), strict=True))

    def put(self, expert: int, slot: int) -> None:
        self.owners[slot], self.slot_of[expert] = expert, slot

    def empty(self, slots: Experts | slice | list[int]) -> None:
        self.slot_of[(owners := self.owners[slots])[owners != _EMPTY]] = _EMPTY
        self.owners[slots] = _EMPTY


class DiskTier:
    """One card's, for layers with `layer_bytes` of experts each. It stands where an `ExpertCache` would.

    A slot, on the card or in RAM, holds one expert of every layer. An expert that gets none on the card
    goes to the *landing*, which has room for one layer's.
    """

    def __init__(
        self, backend: GpuBackend, layer_bytes: Sequence[int], experts: int, slots: int, ram_bytes: int
    ) -> None:
        self.backend, self.experts, self.slots = backend, experts, slots
        self.slot_bytes, largest = sum(layer_bytes) // experts, max(layer_bytes) // experts
        self.room = backend.allocate((slots * self.slot_bytes,), np.uint8)
        self.landing = backend.allocate((max(layer_bytes),), np.uint8)
        self.shifts, self.host_shifts = backend.allocate_shared((experts, 3), np.int64)
        spare = max(min(ram_bytes // _SPARE_SHARE // largest, experts), LEAST_SPARE)
        self.reader = ExpertReader(backend, spare, largest)
        ram_bytes -= spare * largest + min(ram_bytes // _SPARE_SHARE, _OTHER_BYTES)
        self.planned_ram_slots = min(max(ram_bytes, 0) // self.slot_bytes, experts)
        self.ram: list[Place] = []
        self.layers: dict[str, DiskLayer] = {}
        self.has_gaps = False  # some of the room is lent
        self.tally, self.stalled_s = Lookups(), 0.0  # of decode
        self.expected_tokens = 0

    def place(self, name: str, matrix: HostMatrix) -> Matrix:
        """Takes a matrix of a layer's experts. Kernels find each in the landing, unless it is shifted."""
        if name not in self.layers:
            self.layers[name] = DiskLayer(self, next(reversed(self.layers.values()), None))
        return self.layers[name].place(matrix)

    def add(self, name: str, gate: Matrix, up: Matrix, down: Matrix) -> "DiskLayer":
        self.layers[name].bind((gate, up, down))
        return self.layers[name]

    def pin(self) -> None:
        """Makes the RAM's cache, as large as the system allows. That is done last, as it may take all."""
        step, slabs = max(_SLAB_BYTES // self.slot_bytes, 1), []
        try:
            for first in range(0, self.planned_ram_slots, step):
                slabs.append(
                    Place(
                        *self.backend.pin(
                            min(step, self.planned_ram_slots - first) * self.slot_bytes, read_only=True
                        )
                    )
                )
        except PinningError:
            del slabs[-1:]  # Checkpoints and later plans pin a little too.
        size = self.slot_bytes
        self.ram = [slab.part(start, size) for slab in slabs for start in range(0, len(slab.array), size)]
        for layer in self.layers.values():
            layer.in_ram = Slots(self.experts, len(self.ram))

    def lookups(self) -> Lookups:
        return self.tally

    def lend(self, nbytes: int) -> None:
        """Gives up the start of `room`, where the last slots lie, until `refill`."""
        self.has_gaps = True
        for layer in self.layers.values():
            layer.keep_only(self.slots - divide_up(nbytes, self.slot_bytes))

    def refill(self) -> None:
        """Takes back what was lent. It fills as experts are chosen: the disk is too slow for guesses."""
        for layer in self.layers.values():
            layer.on_card.usable = self.slots
        self.has_gaps = False

    def expect(self, tokens: int) -> None:
        """Says how many tokens a prefill has, which tells what is worth reading ahead."""
        self.expected_tokens = tokens

    def uses(self) -> dict[str, Counts]:
        return {name: layer.uses.astype(np.int32) for name, layer in self.layers.items()}

    def start_from(self, uses: Mapping[str, Counts]) -> None:
        for name, layer in self.layers.items():
            layer.uses[:] = uses.get(name, 0)


class DiskLayer:
    """One layer's part of the tier."""

    def __init__(self, tier: DiskTier, last: "DiskLayer | None") -> None:
        self._tier: DiskTier = weakref.proxy(tier)
        self.next: DiskLayer | None = None
        self.start: int = last.start + last.nbytes if last else 0  # within a slot
        self.nbytes: int = 0  # of an expert
        if last:
            last.next = self
        self._matrices: list[HostMatrix] = []
        self._tilers: list[
            tuple[Callable[[int, int], None], int, int]
        ] = []  # with each one's offset and size
        self._shifts, self._shifted = tier.backend.allocate((tier.experts, 3), np.int64, zeroed=True), False
        self.reading: dict[int, Read] = {}
        self._spoilt = False  # its last pass ended in mid-read
        self._used = 0  # experts, by each token
        self.on_card, self.in_ram = Slots(tier.experts, tier.slots), Slots(tier.experts, 0)
        self.uses, self._recent = np.zeros(tier.experts), np.zeros(tier.experts)

    def place(self, matrix: HostMatrix) -> Matrix:
        tier, offset = self._tier, self.nbytes
        tier.reader.open(matrix)
        self._matrices.append(matrix)
        self.nbytes += (size := matrix.tiled_bytes // tier.experts)
        self._tilers.append((tier.backend.tiler(matrix, matrix.rows[0].size), offset, size))
        return matrix.placed(tier.landing[offset * tier.experts :][: matrix.tiled_bytes])

    def bind(self, matrices: Sequence[Matrix]) -> None:
        """Finds each expert's shifts from the landing to slot 0. The gate and up may be one part."""
        tier = self._tier
        offsets, sizes = np.array([each[1:] for each in self._tilers]).T
        landed = tier.landing.address + offsets * tier.experts
        parts = np.searchsorted(landed, [matrix.data.address for matrix in matrices], "right") - 1
        to_slot = self._slot_address(0) + offsets - landed - np.arange(tier.experts)[:, None] * sizes
        self._to_first_slot = to_slot[:, parts]

    def _slot_address(self, slot: int) -> int:
        room = self._tier.room
        return room.address + room.nbytes - (slot + 1) * self._tier.slot_bytes + self.start

    def keep_only(self, slots: int) -> None:
        self.on_card.empty(slice(slots, None))
        self.on_card.usable, self._shifted = min(slots, self.on_card.usable), True

    def around(
        self, plan: Plan, up: list[Launch], down: list[Launch], choices: Buffer, counts: Buffer | None
    ) -> tuple[list[Launch | Interlude], Buffer | None]:
        """What runs after routing, the products among it, and where it says that each expert now lies."""
        self._used = choices.shape[1] - 1
        bring = partial(self._for_prefill, counts) if counts else partial(self._for_decode, choices)
        return [bring, *up, *down], self._shifts

    def _for_decode(self, choices: Buffer) -> None:
        tier = self._tier
        demand = np.bincount(tier.backend.download(choices).ravel(), minlength=tier.experts)[: tier.experts]
        began = time.perf_counter()
        self._recent *= _RECENT_DECAY ** len(choices)
        self._recent += (1 - _RECENT_DECAY) / self._used * demand
        tier.tally = tier.tally.plus(self._bring(demand))
        tier.stalled_s += time.perf_counter() - began

    def _for_prefill(self, counts: Buffer) -> None:
        self._bring(self._tier.backend.download(counts)[:-1])
        for layer in self._tier.layers.values():
            layer.forget_reads(list(layer.reading))
        if self.next:
            self.next.read_ahead()

    def _worth(self) -> NDArray[np.float64]:
        """Each expert's share of all choices so far, plus its share of decode's latest."""
        return np.asarray(self.uses / max(self.uses.sum(), 1) + self._recent)

    def _bring(self, demand: NDArray[np.integer]) -> Lookups:
        """Queues the copy to the card of each expert that is chosen and not there."""
        tier, chosen = self._tier, np.flatnonzero(demand)
        self.uses += demand
        if self.uses.sum() > REMEMBERED_USES:
            self.uses /= 2
        self.forget_reads([expert for expert, read in self.reading.items() if self._spoilt or read.failed])
        self._spoilt = False
        lacking = self.on_card.lacking(chosen)
        unread = [expert for expert in self.in_ram.lacking(lacking).tolist() if expert not in self.reading]
        try:
            if len(lacking):
                self._fetch(chosen, lacking, unread)
        except BaseException:  # The reads that have begun end by themselves, and are then forgotten.
            for read in self.reading.values():
                read.cancel()
            self._spoilt = True
            raise
        if self._shifted:
            slots = self.on_card.slot_of[:, None]
            tier.host_shifts[:] = np.where(slots == _EMPTY, 0, self._to_first_slot - slots * tier.slot_bytes)
            tier.backend.queue_copy(tier.shifts, self._shifts)
            self._shifted = False
        return Lookups(len(chosen), len(lacking), len(unread))

    def _fetch(self, chosen: Experts, lacking: Experts, unread: list[int]) -> None:
        reader, worth = self._tier.reader, self._worth()
        to_card = self.on_card.admit(lacking, worth, chosen, _CARD_MARGIN)
        self._shifted |= bool(to_card)
        rivals = [expert for expert in self.in_ram.lacking(lacking).tolist() if expert not in to_card]
        to_ram = self._admit_to_ram(rivals, worth, lacking)
        waiting, coming = deque(unread), deque(each for each in lacking.tolist() if each in self.reading)
        at_hand = sorted(set(lacking.tolist()) - {*waiting, *coming})

        def start_more() -> None:
            while waiting:
                if not (waiting[0] in to_ram or reader.free or self._made_room(bool(coming))):
                    return
                self._start_read(waiting[0], to_ram)
                coming.append(waiting.popleft())

        start_more()
        for expert in at_hand:
            self._send(expert, self._ram_place(self.in_ram.slot_of[expert]), to_card)
        while coming:
            read = self.reading[expert := coming.popleft()]
            read.finish()
            self._send(expert, read.place, to_card)
            if read.spare and expert in to_ram:  # It was read ahead.
                np.copyto(self._ram_place(to_ram[expert]).array, read.place.array[: self.nbytes])
                self.in_ram.put(expert, to_ram[expert])
            reader.release(self.reading.pop(expert))
            start_more()

    def _made_room(self, can_wait: bool) -> bool:
        """Frees a spare place. If none is to come, reads that another pass left behind give up theirs."""
        reader = self._tier.reader
        reader.recycle()
        if not (reader.free or can_wait):
            for layer in self._tier.layers.values():
                layer.forget_reads([expert for expert, read in layer.reading.items() if read.spare])
            reader.recycle()
        return bool(reader.free)

    def read_ahead(self) -> None:
        """Starts on the experts that a prefill will probably choose here, while the layer before computes."""
        reader = self._tier.reader
        likely = np.flatnonzero(
            likely_experts(self.uses.astype(np.int32), self._tier.expected_tokens * self._used)
        )
        reader.recycle()
        count = len(reader.free) - min(_DECODE_SPARE, reader.count // 2)
        for expert in self.in_ram.lacking(self.on_card.lacking(likely))[: max(count, 0)].tolist():
            self._start_read(expert, {})

    def _admit_to_ram(self, rivals: list[int], worth: NDArray[np.float64], busy: Experts) -> dict[int, int]:
        if not rivals:
            return {}
        worth = np.where(self.on_card.slot_of == _EMPTY, worth, -1)
        return self.in_ram.admit(np.array(rivals), worth, [*busy, *self.reading])

    def _ram_place(self, slot: int) -> Place:
        return self._tier.ram[slot].part(self.start, self.nbytes)

    def _start_read(self, expert: int, to_ram: Mapping[int, int]) -> None:
        place = self._ram_place(to_ram[expert]) if expert in to_ram else None
        self.reading[expert] = self._tier.reader.start(self._matrices, expert, place)
        if place:
            self.in_ram.put(expert, to_ram[expert])

    def forget_reads(self, experts: list[int]) -> None:
        for expert in experts:
            if not self.reading[expert].spare:
                self.in_ram.empty([self.in_ram.slot_of[expert]])
            self._tier.reader.release(self.reading.pop(expert))

    def _send(self, expert: int, source: Place, to_card: Mapping[int, int]) -> None:
        tier, slot = self._tier, to_card.get(expert)
        for tile, offset, size in self._tilers:
            landed = tier.landing.address + offset * tier.experts + expert * size
            tile(
                source.buffer.address + offset, landed if slot is None else self._slot_address(slot) + offset
            )
        if slot is not None:
            self.on_card.put(expert, slot)


AnyCache = ExpertCache | DiskTier

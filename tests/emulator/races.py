"""Finds two waves that touch the same LDS between one barrier and the next, when one of them writes."""

import numpy as np

from .errors import Fault
from .memory import WindowedMemory

CELL_BYTES = 2  # the grain of the check; single bytes go unchecked
MOST_UNMARKED = 100
NOBODY, SEVERAL = -1, -2
CONFLICTS = {"read": ("write", "atomic"), "atomic": ("write", "read"), "write": ("write", "read", "atomic")}


class WatchedMemory(WindowedMemory):
    def __init__(self, name, size, owners):
        super().__init__(name, size, owners)
        self.touched_by = {}
        self.unmarked = []  # reads, which matter only if a write comes before the next barrier

    def pass_barrier(self):
        self.touched_by.clear()
        self.unmarked.clear()

    def offsets(self, waves, addresses, size, verb):
        offsets = super().offsets(waves, addresses, size, verb)
        if size >= CELL_BYTES:
            access = offsets, waves.of_enabled(waves.ids[:, None].astype(np.int16)), size
            if verb == "read" and not self.touched_by and len(self.unmarked) < MOST_UNMARKED:
                self.unmarked.append(access)
            else:
                while self.unmarked:
                    self._check(*self.unmarked.pop(), "read")
                self._check(*access, verb)
        return offsets

    def _check(self, offsets, wave, size, verb):
        # Neighbouring lanes often read the same address, and one of them is enough.
        fresh = np.ones(len(offsets), bool)
        fresh[1:] = (offsets[1:] != offsets[:-1]) | (wave[1:] != wave[:-1])
        cells = np.arange(size // CELL_BYTES)[:, None] + offsets[fresh] // CELL_BYTES
        wave = wave[fresh]
        if verb not in self.touched_by:
            self.touched_by[verb] = np.full(self.region.size // CELL_BYTES + 1, NOBODY, np.int16)
        marks = self.touched_by[verb]
        before = marks.take(cells)
        marks[cells] = wave
        marks[cells[(marks.take(cells) != wave) | (before != NOBODY) & (before != wave)]] = SEVERAL
        for earlier in CONFLICTS[verb]:
            if earlier in self.touched_by:
                others = self.touched_by[earlier].take(cells)
                if np.count_nonzero(clashes := (others != NOBODY) & (others != wave)):
                    address = cells[clashes][0] * CELL_BYTES % self.size
                    raise Fault(f"race at {self.name} {address}: this {verb} and another wave's {earlier}")

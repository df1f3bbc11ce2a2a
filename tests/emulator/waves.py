"""The registers of many waves, and which of those waves are running."""

from functools import cache
from operator import itemgetter

import numpy as np

WAVE = 32
LANES = np.arange(WAVE, dtype=np.uint32)
ALL_LANES = 0xFFFFFFFF
# A NaN as a float and as two halves, and far out of bounds as an index.
POISON = 0x7FDE7FAD

SGPRS = 106
TTMP = 108
SPECIAL = {"vcc_lo": 106, "vcc_hi": 107, "m0": 125, "exec_lo": 126, "scc": 128}
EXEC = SPECIAL["exec_lo"]


def to_lanes(words):
    """[waves, 1] words to [waves, 32] booleans."""
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool).reshape(-1, WAVE)


def to_words(lanes):
    if lanes.shape[1] == 1:
        return lanes * np.uint32(ALL_LANES)
    return np.packbits(lanes, bitorder="little").view(np.uint32).reshape(-1, 1)


@cache
def view(file, register, dtype=np.uint32, half=None):
    """A function that gives the running waves' part of a register, to read or to assign to."""
    words = _words(file, register)
    if half is not None:
        return itemgetter(lambda waves: words(waves).view(dtype)[:, half::2])
    return words if dtype == np.uint32 else itemgetter(lambda waves: words(waves).view(dtype))


@cache
def _words(file, register):
    """One for each register, so that all its views share one copy."""
    return itemgetter(lambda waves: waves.fetch(file, register))


class Waves(dict):
    """Vector values are [running waves, 32] and scalar ones [running waves, 1], so that they broadcast.

    As a dictionary it keeps each `view` until other waves run: making one costs as much as the arithmetic.
    """

    def __init__(self, count, vgprs, memory, lds, scratch):
        self.vgprs = np.full((vgprs, count, WAVE), POISON, np.uint32)
        self.sgprs = np.full((max(SPECIAL.values()) + 1, count, 1), POISON, np.uint32)
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self._copies = []

    def __missing__(self, make):
        self[make] = made = make(self)
        return made

    def select(self, ids):
        """Run these waves, given in ascending order. A slice spares a copy of each register in use."""
        self.write_back()
        self.clear()
        self.ids = ids
        self.shape = (len(ids), WAVE)
        first, last = int(ids[0]), int(ids[-1])
        self.running = slice(first, last + 1) if last - first + 1 == len(ids) else ids
        self._all_on = b"\xff" * 4 * len(ids)
        self.read_exec()

    def fetch(self, file, register):
        whole = (self.vgprs if file == "v" else self.sgprs)[register]
        if self.running is not self.ids:
            return whole[self.running]
        self._copies.append((whole, copy := whole.take(self.ids, 0)))
        return copy

    def write_back(self):
        """Must come before any direct use of `vgprs` or `sgprs`."""
        if self._copies:
            for whole, copy in self._copies:
                whole[self.ids] = copy
            self._copies.clear()
            self.clear()

    def read_exec(self):
        """`enabled` is EXEC by lane, or None in the common case that every lane is on."""
        words = self.scalar(EXEC)
        self.enabled = None if words.tobytes() == self._all_on else to_lanes(words)

    def scalar(self, register):
        return _words("s", register)(self)

    def vector(self, register):
        return _words("v", register)(self)

    def spread(self, values):
        """A value for every lane, even if it is uniform."""
        if values.shape == self.shape:
            return values
        spread = np.empty(self.shape, values.dtype)
        spread[...] = values
        return spread

    def of_enabled(self, values):
        """The enabled lanes' values, flat."""
        values = self.spread(values)
        return values.ravel() if self.enabled is None else values[self.enabled]

"""The registers of many waves, and which of those waves are running."""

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
    return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)


def to_words(lanes):
    if lanes.shape[1] == 1:
        return lanes * np.uint32(ALL_LANES)
    return np.packbits(lanes, bitorder="little").view(np.uint32).reshape(-1, 1)


class Waves:
    """Vector values are [running waves, 32] and scalar ones [running waves, 1], so that they broadcast."""

    def __init__(self, count, vgprs, memory, lds, scratch):
        self.vgprs = np.full((vgprs, count, WAVE), POISON, np.uint32)
        self.halves = self.vgprs.view(np.uint16).reshape(vgprs, count, WAVE, 2)
        self.sgprs = np.full((max(SPECIAL.values()) + 1, count, 1), POISON, np.uint32)
        self.memory, self.lds, self.scratch = memory, lds, scratch

    def select(self, ids):
        """Run these waves, given in ascending order. A slice spares a copy of every operand."""
        self.ids = ids
        self.shape = (len(ids), WAVE)
        first, last = int(ids[0]), int(ids[-1])
        self.running = slice(first, last + 1) if last - first + 1 == len(ids) else ids
        self._read_exec()

    def _read_exec(self):
        """`enabled` is EXEC by lane, or None in the common case that every lane is on."""
        words = self.scalar(EXEC)
        self.enabled = None if words.min() == ALL_LANES else to_lanes(words)

    def scalar(self, register):
        return self.sgprs[register][self.running]

    def set_scalar(self, register, words):
        self.sgprs[register][self.running] = words
        if register == EXEC:
            self._read_exec()

    def vector(self, register):
        return self.vgprs[register][self.running]

    def set_vector(self, register, words):
        self._set_enabled(self.vgprs[register], words)

    def half(self, register, high):
        return self.halves[register, :, :, high][self.running]

    def set_half(self, register, high, halves):
        self._set_enabled(self.halves[register, :, :, high], halves)

    def _set_enabled(self, target, values):
        if self.enabled is not None:
            values = np.where(self.enabled, values, target[self.running])
        target[self.running] = values

    def spread(self, values):
        """A value for every lane, even if it is uniform."""
        return values if values.shape == self.shape else np.broadcast_to(values, self.shape)

    def of_enabled(self, values):
        """The enabled lanes' values, flat."""
        values = self.spread(values)
        return values.ravel() if self.enabled is None else values[self.enabled]

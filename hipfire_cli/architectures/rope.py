"""Rotary position angles. The host makes them: a GPU's sine is poor at long positions."""

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.loader import Keys, Loader

HIGHEST_FREQUENCY = 1e6  # radians a position; trained models stay at or below 1
MARGIN = 32  # positions made on either side of a pass, for the passes that follow


class Rope:
    def __init__(self, keys: Keys, load: Loader, head_size: int, look_back: int = 0) -> None:
        """A pass also needs the angles of `look_back` positions before its first row."""
        rule = f"even and at most {head_size}"
        dimensions = keys.one_of("rope.dimension_count", range(2, head_size + 1, 2), rule, head_size)
        self.pairs, self.look_back = dimensions // 2, look_back
        scaling = keys.values.string("rope.scaling.type", "none")
        keys.require(scaling in ("none", "linear"), f"rope.scaling.type = {scaling[:40]!r}", "none or linear")
        with np.errstate(all="ignore"):
            frequencies = keys.positive("rope.freq_base", 10000.0) ** (-np.arange(self.pairs) / self.pairs)
            if scaling == "linear":
                frequencies /= keys.positive("rope.scaling.factor", 1.0)
            if "rope_freqs" in load:
                frequencies /= load.tensor("rope_freqs", (self.pairs,)).floats()
        if not (abs(frequencies) < HIGHEST_FREQUENCY).all():
            raise keys.refuse(
                "its RoPE base, scaling factor or rope_freqs give a frequency that is out of range"
            )
        self._turns = 1j * frequencies
        self._first, self._table = 0, np.empty((0, self.pairs, 2), np.float32)

    def angles(self, position: int, rows: int) -> NDArray[np.float32]:
        """Cosines and sines, [look_back + rows, pairs, 2], for a pass whose first row is at `position`."""
        first, end = position - self.look_back, position + rows
        if first < self._first or end > self._first + len(self._table):
            self._first = first - MARGIN
            positions = np.arange(self._first, end + MARGIN, dtype=np.float64)
            self._table = (
                np.exp(positions[:, None, None] * self._turns[:, None]).astype(np.complex64).view(np.float32)
            )
        return self._table[first - self._first : end - self._first]

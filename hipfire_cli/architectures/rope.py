"""Rotary position angles. The host makes them: a GPU's sine is poor at long positions."""

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.loader import Keys, Loader


class Rope:
    def __init__(self, keys: Keys, load: Loader, head_size: int, look_back: int = 0) -> None:
        """A pass also needs the angles of `look_back` positions before its first row."""
        rule = f"even and at most {head_size}"
        dimensions = keys.one_of("rope.dimension_count", range(2, head_size + 1, 2), rule, head_size)
        self.pairs, self.look_back = dimensions // 2, look_back
        frequencies = keys.positive("rope.freq_base", 10000.0) ** (-np.arange(self.pairs) / self.pairs)
        scaling = keys.values.string("rope.scaling.type", "none")
        keys.require(scaling in ("none", "linear"), f"rope.scaling.type = {scaling!r}", "none or linear")
        if scaling == "linear":
            frequencies /= keys.positive("rope.scaling.factor", 1.0)
        if "rope_freqs" in load:
            frequencies /= load.tensor("rope_freqs", (self.pairs,)).floats()
        self._turns = 1j * frequencies

    def write(self, position: int, angles: NDArray[np.float32]) -> None:
        """Fill [positions, pairs, 2] with cosines and sines, for a pass whose first row is at `position`."""
        first = position - self.look_back
        positions = np.arange(first, first + len(angles), dtype=np.float64)
        angles.view(np.complex64)[..., 0] = np.exp(positions[:, None] * self._turns)

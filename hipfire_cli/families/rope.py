"""Rotary position angles. The host makes them: a GPU's sine is poor at long positions."""

from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.families.loader import Loader
from hipfire_cli.families.sizes import Keys

HIGHEST_FREQUENCY = 1e6  # radians a position; trained models stay at or below 1
PAGE = 64  # positions that are computed together
CACHED_PAGES = 64  # enough for a drafter to follow a prefill chunk
_FACTOR_KEYS = ("rope.scaling.factor", "rope.scale_linear", "rope.scale")


class Rope:
    def __init__(self, keys: Keys, load: Loader, head_size: int, look_backs: Iterable[int] = ()) -> None:
        """A row also needs the angles of the position at each of these distances before its own."""
        rule = f"even and at most {head_size}"
        dimensions = keys.one_of("rope.dimension_count", range(2, head_size + 1, 2), rule, head_size)
        self.pairs, self.look_backs = dimensions // 2, tuple(sorted({0, *look_backs}))
        # Text has one position on the first three axes, so they come to plain RoPE. On a fourth it has 0.
        sections = keys.values.integers("rope.dimension_sections", [])
        keys.require(not any(sections[3:]), "rope.dimension_sections", "three sections")
        scaling = keys.values.string("rope.scaling.type", "linear")
        keys.require(scaling in ("none", "linear"), f"rope.scaling.type = {scaling[:40]!r}", "none or linear")
        with np.errstate(all="ignore"):
            frequencies = keys.positive("rope.freq_base", 10000.0) ** (-np.arange(self.pairs) / self.pairs)
            if scaling == "linear":
                frequencies /= _linear_factor(keys)
            if "rope_freqs" in load:
                frequencies /= load.tensor("rope_freqs", (self.pairs,)).floats()
            if keys.file.unquantized and "rope.multipliers" in keys.values:
                frequencies *= np.asarray(keys.values.value("rope.multipliers"))
        if not (abs(frequencies) < HIGHEST_FREQUENCY).all():
            raise keys.refuse(
                "its RoPE base, scaling factor or rope_freqs give a frequency that is out of range"
            )
        self._page = lru_cache(CACHED_PAGES)(partial(_page, frequencies, self.look_backs))

    def write(self, position: int, angles: NDArray[np.float32]) -> None:
        """Fills [rows, look-backs, pairs, cosine and sine] for rows from `position` on."""
        while len(angles):
            part = self._page(position // PAGE)[position % PAGE :][: len(angles)]
            angles[: len(part)] = part
            position, angles = position + len(part), angles[len(part) :]


def _linear_factor(keys: Keys) -> float:
    """Under any of the format's three names for it. As in llama.cpp, 0 is no scaling."""
    key = next((key for key in _FACTOR_KEYS if key in keys.values), _FACTOR_KEYS[0])
    return keys.positive(key) if keys.values.number(key, 0) else 1.0


def _page(frequencies: NDArray[np.float64], look_backs: tuple[int, ...], index: int) -> NDArray[np.float32]:
    positions = np.arange(index * PAGE - look_backs[-1], (index + 1) * PAGE, dtype=np.float64)
    table = (
        np.exp(positions[:, None, None] * (1j * frequencies[:, None])).astype(np.complex64).view(np.float32)
    )
    return np.stack([table[look_backs[-1] - back :][:PAGE] for back in look_backs], 1)

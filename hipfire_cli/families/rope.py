"""Rotary position angles. The host makes them: a GPU's sine is poor at long positions."""

from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.pictures import NO_PICTURES, Pictures
from hipfire_cli.families.sizes import Keys

HIGHEST_FREQUENCY = 1e6  # radians a position; trained models stay at or below 1
PAGE = 64  # positions that are computed together
CACHED_PAGES = 64  # enough for a drafter to follow a prefill chunk
_HIGHEST_GAIN = 100
_FACTOR_KEYS = ("rope.scaling.factor", "rope.scale_linear", "rope.scale")

Floats = NDArray[np.float64]
Turns = NDArray[np.complex128]


class Rope:
    def __init__(
        self,
        keys: Keys,
        load: Loader,
        head_size: int,
        look_backs: Iterable[int] = (),
        *,
        sliding_head: int = 0,
    ) -> None:
        """A row also needs the angles of the position at each of these distances before its own.

        With a `sliding_head`, sliding layers have their own angles, which follow the others'.
        """
        # Text has one position on the first three axes, so they come to plain RoPE. On a fourth it has 0.
        sections = keys.values.integers("rope.dimension_sections", [])
        keys.require(not any(sections[3:]), "rope.dimension_sections", "three sections")
        with np.errstate(all="ignore"):
            full, gain = _scaled(keys, _unscaled(keys, head_size))
            if "rope_freqs" in load:
                divisors = load.tensor("rope_freqs", (len(full),))
                if not isinstance(load.backend, DryRun):  # which judges by the header alone
                    full /= divisors.floats()
            if keys.file.unquantized and "rope.multipliers" in keys.values:
                full *= np.asarray(keys.values.value("rope.multipliers"))
            frequencies = np.append(full, _unscaled(keys, sliding_head, "_swa") if sliding_head else [])
        if not ((abs(frequencies) < HIGHEST_FREQUENCY).all() and 0 < gain < _HIGHEST_GAIN):
            raise keys.refuse(
                "its RoPE base, scaling factor or rope_freqs give a frequency that is out of range"
            )
        self.pairs, self.look_backs = len(frequencies), tuple(sorted({0, *look_backs}))
        self.full_pairs, self.sliding_pairs = range(len(full)), range(len(full), self.pairs)
        gains = np.where(np.arange(self.pairs) < len(full), gain, 1)
        first_page = np.stack([_turns(range(-back, PAGE - back), frequencies) for back in self.look_backs], 1)
        self._page = lru_cache(CACHED_PAGES)(partial(_page, frequencies, first_page * gains[:, None]))
        self._frequencies, self._gains, self._axes = frequencies, gains, _axes(sections, self.pairs)

    def write(self, position: int, angles: NDArray[np.float32], pictures: Pictures = NO_PICTURES) -> None:
        """Fills [rows, look-backs, pairs, cosine and sine] for rows from `position` on."""
        start, end = position, position + len(angles)
        frames = pictures.frames if self._axes.any() else ()
        for frame, lag in zip(frames, pictures.lags, strict=False):
            first, last = (min(max(at, start), end) for at in (frame.start, frame.end + self.look_backs[-1]))
            self._write_text(start - lag, angles[start - position : first - position])
            if first < last:
                indices = np.arange(first, last)[:, None] - self.look_backs
                self._write_axes(pictures.positions(indices), angles[first - position : last - position])
            start = last
        self._write_text(start - pictures.lags[len(frames)], angles[start - position :])

    def _write_axes(self, positions: NDArray[np.int64], angles: NDArray[np.float32]) -> None:
        """For a picture's rows and those that look back at one, where each pair turns by its own axis."""
        first, last = positions.min(), positions.max()
        table = _turns(range(first, last + 1), self._frequencies)[..., 0] * self._gains
        turned = table.astype(np.complex64)[positions[..., self._axes] - first, np.arange(self.pairs)]
        angles[..., 0], angles[..., 1] = turned.real, turned.imag

    def _write_text(self, position: int, angles: NDArray[np.float32]) -> None:
        while len(angles):
            part = self._page(position // PAGE)[position % PAGE :][: len(angles)]
            angles[: len(part)] = part
            position, angles = position + len(part), angles[len(part) :]


def _axes(sections: list[int], pairs: int) -> NDArray[np.int64]:
    """Whether each pair takes the time (0), y or x. They take turns, while y's and x's sections last."""
    index = np.arange(pairs)
    return np.where(index < 3 * np.array([*sections, 0, 0, 0])[index % 3], index % 3, 0)


def _unscaled(keys: Keys, head_size: int, suffix: str = "") -> Floats:
    rule = f"even and at most {head_size}"
    pairs = keys.one_of(f"rope.dimension_count{suffix}", range(2, head_size + 1, 2), rule, head_size) // 2
    return keys.positive(f"rope.freq_base{suffix}", 10000.0) ** (-np.arange(pairs) / pairs)


def _scaled(keys: Keys, frequencies: Floats) -> tuple[Floats, float]:
    """The frequencies for a longer context, and what to multiply queries and keys by."""
    scaling, values = keys.values.string("rope.scaling.type", "linear"), keys.values.scoped("rope.scaling")
    keys.require(
        scaling in ("none", "linear", "yarn"), f"rope.scaling.type = {scaling[:40]!r}", "none, linear or yarn"
    )
    factor, gain = 1 if scaling == "none" else _linear_factor(keys), values.number("attn_factor", 0) or 1
    if scaling != "yarn":
        return frequencies / factor, gain

    def pair_turning(times: str, usual: float) -> float:
        """The pair that turns that many times in the original context."""
        context = keys.positive(
            key if (key := "rope.scaling.original_context_length") in keys.values else "context_length"
        )
        turns = keys.positive(f"rope.scaling.yarn_{times}", keys.positive(f"rope.scaling.{times}", usual))
        return float(
            len(frequencies)
            * np.log(context / (2 * np.pi * turns))
            / np.log(keys.positive("rope.freq_base", 10000.0))
        )

    # YaRN leaves fast pairs alone, slows slow ones by the factor, and blends those between.
    keys.neutral("rope.scaling.yarn_ext_factor", (1, -1))
    fast, slow = pair_turning("beta_fast", 32), pair_turning("beta_slow", 1)
    if values.flag("yarn_truncate", True):
        fast, slow = np.floor(fast), np.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(frequencies) - 1)
    slowed = np.clip((np.arange(len(frequencies)) - fast) / max(slow - fast, 0.001), 0, 1)
    growth, all_dimensions = 0.1 * np.log(max(factor, 1)), values.number("mscale_all_dim", 0)
    usual = (1 + growth) / (1 + growth * values.number("yarn_log_multiplier", all_dimensions))
    return frequencies * (1 - slowed + slowed / factor), gain * values.number("yarn_attn_factor", usual)


def _linear_factor(keys: Keys) -> float:
    """RoPE's linear scaling, under any of its three names. As in llama.cpp, 0 is none."""
    key = next((key for key in _FACTOR_KEYS if key in keys.values), _FACTOR_KEYS[0])
    return keys.positive(key) if keys.values.number(key, 0) else 1.0


def _turns(positions: range, frequencies: Floats) -> Turns:
    return np.exp(np.array(positions, np.float64)[:, None, None] * (1j * frequencies[:, None]))


def _page(frequencies: Floats, first_page: Turns, index: int) -> NDArray[np.float32]:
    """The first page turned on to this one's start, which is far quicker than a sine for each."""
    turned: Turns = first_page * np.exp(index * PAGE * 1j * frequencies[:, None])
    return turned.astype(np.complex64).view(np.float32)

"""The pictures in a prompt: where their rows lie, and which rotary positions that gives each token.

Each row has a negative token id, drawn from a hash of all that the row depends on. So whatever compares
tokens, as the prefix cache does, tells pictures apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.text.picture_file import Picture

Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Frame:
    """What a tower takes in one pass: a picture, or its tile number `index`. Its size is in tokens."""

    picture: Picture
    index: int
    start: int
    height: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.height * self.width


class Pictures:
    """One prompt's frames, and the `rows` of those that are being read. `token` stands in for their ids."""

    def __init__(self, frames: Sequence[Frame] = (), token: int = 0) -> None:
        self.frames, self.token = frames, token
        self.rows: dict[Frame, Rows] = {}
        # How far positions are behind indices, before each frame and after the last.
        saved = (each.height * each.width - max(each.height, each.width) for each in frames)
        self.lags = list(accumulate(saved, initial=0))

    def plain(self, ids: list[int], token: int | None = None) -> list[int]:
        """The ids with a token of the vocabulary for each picture's row."""
        stand_in = self.token if token is None else token
        return [each if each >= 0 else stand_in for each in ids] if self.frames else ids

    def between(self, start: int, end: int) -> list[Frame]:
        return [frame for frame in self.frames if frame.start < end and start < frame.end]

    def outside(self, position: int) -> int:
        """The position, or the end of the frame that it would cut."""
        return next((frame.end for frame in self.between(position, position)), position)

    def rows_between(self, start: int, end: int) -> Iterator[tuple[int, Rows]]:
        """Each run of rows at these positions, with its distance from `start`."""
        for frame in self.between(start, end):
            first = max(start, frame.start)
            yield first - start, self.rows[frame][first - frame.start : end - frame.start]

    def positions(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Their time, y and x, as a last axis. Text has the same on all three."""
        starts, ends, widths = np.array([(each.start, each.end, each.width) for each in self.frames]).T
        passed = np.searchsorted(ends, indices, side="right")
        frame = np.minimum(passed, len(ends) - 1)
        inside = np.where(indices < ends[frame], np.maximum(indices - starts[frame], 0), 0)
        time = indices - inside - np.array(self.lags)[passed]
        return np.stack([time, time + inside // widths[frame], time + inside % widths[frame]], -1)


NO_PICTURES = Pictures()

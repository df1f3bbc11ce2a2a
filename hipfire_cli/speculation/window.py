"""What one turn of the loop did, and the totals of a request."""

from dataclasses import dataclass, field
from typing import Literal

from hipfire_cli.settings import MAX_DEPTH

Source = Literal["ar", "mtp", "model", "ngram"]


@dataclass(slots=True)
class Window:
    """One target pass at `position`: it scored the last token and `drafts`, and produced `emitted`."""

    source: Source
    position: int
    drafts: list[int]
    emitted: list[int]
    draft_ms: float
    verify_ms: float

    @property
    def accepted(self) -> int:
        return len(self.emitted) - 1

    @property
    def ms(self) -> float:
        return self.draft_ms + self.verify_ms


@dataclass
class Tally:
    """Counts over windows. Index i of `drafted` and `accepted` is the draft at depth i + 1."""

    windows: int = 0
    ngram_windows: int = 0
    ar_windows: int = 0
    drafted: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)
    accepted: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)

    def add(self, window: Window) -> None:
        self.windows += 1
        self.ngram_windows += window.source == "ngram"
        self.ar_windows += window.source == "ar"
        for depth in range(len(window.drafts)):
            self.drafted[depth] += 1
            self.accepted[depth] += depth < window.accepted

    @property
    def acceptance_by_depth(self) -> list[float]:
        return [kept / made for kept, made in zip(self.accepted, self.drafted, strict=True) if made]

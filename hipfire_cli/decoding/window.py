"""A window is one turn of the loop: some drafts, and the pass that verifies them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hipfire_cli.sampling import Candidates
from hipfire_cli.settings import MAX_DEPTH

PLAIN = "ar"  # the source of a window without drafts
FORCED = "rule"  # and of one whose drafts a constraint leaves no choice about


@dataclass(slots=True)
class Window:
    """One target pass at `position`: it scored the last token and `drafts`, and produced `emitted`."""

    source: str  # the drafter's name
    position: int
    drafts: list[int]
    emitted: list[int]
    draft_ms: float
    verify_ms: float
    free: bool = False  # the drafts were the free drafter's
    unsent: int = 0  # drafts that were made too, but not thought worth a row
    cold: bool = False  # its times include recording a plan, which happens only once
    stall_ms: float = 0.0  # the part of `verify_ms` that went on bringing experts of a disk tier
    rows: Sequence[Candidates] = ()  # of the emitted tokens, if the request keeps them

    @property
    def accepted(self) -> int:
        return len(self.emitted) - 1

    @property
    def ms(self) -> float:
        return self.draft_ms + self.verify_ms

    def trace_line(self, decode: Callable[[list[int]], str]) -> str:
        """Drafts are + if kept and - if not; the model's own token follows the arrow."""

        def spelt(token: int) -> str:
            return json.dumps(decode([token]), ensure_ascii=False)

        drafts = [
            f"{'+' if at < self.accepted else '-'}{spelt(token)}" for at, token in enumerate(self.drafts)
        ]
        counts = f"{self.source:<5} kept {self.accepted}/{len(drafts)} {self.ms:7.2f} ms"
        return f"{counts}  {' '.join([*drafts, '->', spelt(self.emitted[-1])])}"


@dataclass
class Tally:
    """Counts over windows. Index i of `drafted` and `accepted` is the draft at depth i + 1."""

    windows: int = 0
    free_windows: int = 0
    ar_windows: int = 0
    drafted: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)
    accepted: list[int] = field(default_factory=lambda: [0] * MAX_DEPTH)

    def add(self, window: Window) -> None:
        self.windows += 1
        self.free_windows += window.free and window.source != FORCED
        self.ar_windows += not window.drafts
        for depth in range(len(window.drafts)):
            self.drafted[depth] += 1
            self.accepted[depth] += depth < window.accepted

    @property
    def acceptance_by_depth(self) -> list[float]:
        return [kept / made for kept, made in zip(self.accepted, self.drafted, strict=True) if made]

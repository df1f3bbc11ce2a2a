"""The AR floor: a drafter that does not pay for itself is retired for the rest of the request."""

from collections.abc import Sequence

from hipfire_cli.speculation.chooser import best_depth

PROBES = 3
# Three windows say little about acceptance, so a drafter that has had a hit may lose this many AR steps.
ALLOWED_LOSS = 3.0


class Floor:
    def __init__(self) -> None:
        self.retirement: str | None = None
        """Why the drafter was retired, once it has been."""
        self._windows = 0
        self._accepted = 0
        self._lost = 0.0

    @property
    def probing(self) -> bool:
        return self._windows < PROBES and not self.retirement

    def reject_timing(self) -> None:
        self.retirement = "the clock gave an invalid timing"

    def record(self, accepted: int, cost: float, expected: Sequence[float], costs: Sequence[float]) -> None:
        """Judges the drafter after one of its windows. Costs are in AR steps; the lists go by depth."""
        self._windows += 1
        self._accepted += accepted
        self._lost += cost - (accepted + 1)
        if self.probing:
            return
        if self._accepted == 0:
            self.retirement = f"its {PROBES} probe windows accepted nothing"
        elif self._windows == PROBES and best_depth(range(1, len(expected) + 1), costs)[0] == 0:
            self.retirement = "its windows cost more than even perfect drafts would save"
        elif self._lost >= ALLOWED_LOSS and best_depth(expected, costs)[0] == 0:
            self.retirement = "no depth was cheaper than plain decoding"

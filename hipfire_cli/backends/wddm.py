"""The limits of a card under Windows's driver model, which also runs the cards of WSL2."""

from hipfire_cli.backends.driver import Driver
from hipfire_cli.system import graphics, machine

# Of a query and a position. With heads 4,096 wide in all, a processor at a quarter of its peak takes 0.4 s
# for these. A kernel that runs for 2 s resets the driver.
_PAIRS_A_PROCESSOR = 1 << 24
_PINNED_SHARE = 0.9  # of the budget, since the card's own allocations fail too once that is full
_NVIDIA_PINS_UNDER_WSL = 1 << 30
_LARGEST_ALLOCATION = 32 << 30  # One of 56 GB has failed on Strix Halo.


class Wddm:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._is_wsl = driver, graphics.system() == "wsl"
        self.most_cache = _LARGEST_ALLOCATION if driver.integrated else None
        self.most_pairs = _PAIRS_A_PROCESSOR * max(driver.processors(), 1)

    def _adapter(self) -> graphics.Adapter | None:
        return None if self._is_wsl else graphics.adapter(self._driver.luid())

    def within_budget(self, free: int) -> int:
        """A runtime leaves out other programs, and an overfull card pages out in silence."""
        return min(free, adapter.own_left) if (adapter := self._adapter()) else free

    def most_pinned(self) -> int | None:
        """About half of the machine's RAM, which is all that WSL2 has by default."""
        if self._is_wsl:
            return int(_PINNED_SHARE * _NVIDIA_PINS_UNDER_WSL) if self._driver.kind == "cuda" else None
        most = machine.total_memory() // 2
        if (adapter := self._adapter()) and not self._driver.integrated:
            most = min(adapter.shared, adapter.host_left)
        return int(_PINNED_SHARE * most)

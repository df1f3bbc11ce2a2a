"""How much memory an AMD card has free. HIP's figure leaves out other programs, and can exceed the total."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hipfire_cli.system import graphics
from hipfire_cli.system.machine import available_memory

SYSFS = Path("/sys")
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class AmdMemory:
    """The memory of the card at a PCI `address`. A container may hide sysfs, which then caps nothing."""

    address: str
    integrated: bool
    luid: bytes = b""

    @property
    def ram_backed(self) -> bool:
        """Whether the driver allocates from RAM (GTT), as it does if the BIOS's carve-out is the smaller."""
        carve_out, gtt = self._bytes("vram_total"), self._bytes("gtt_total")
        if self.luid and (adapter := graphics.adapter(self.luid)):
            carve_out, gtt = adapter.dedicated, adapter.shared
        return self.integrated and (carve_out is None or gtt is None or carve_out < gtt)

    def free_bytes(self, reported_free: int, reported_total: int) -> int:
        free = min(reported_free, reported_total)
        if self.ram_backed:
            return min(free, available_memory())
        total, used = self._bytes("vram_total"), self._bytes("vram_used")
        return free if total is None or used is None else min(free, max(total - used, 0))

    def _bytes(self, name: str) -> int | None:
        with suppress(OSError, ValueError):
            return int((SYSFS / "bus/pci/devices" / self.address / f"mem_info_{name}").read_text())
        return None


def how_to_enlarge(nbytes: int | None = None) -> str:
    """What gives an integrated GPU more memory, such as `nbytes`."""
    if graphics.system() == "windows":
        return "raise Variable Graphics Memory in AMD's Adrenalin software"
    if graphics.system() == "wsl":
        return "raise `memory` in .wslconfig, which is half of the RAM by default, and run `wsl --shutdown`"
    # AMD's DKMS driver has its own ttm, under another name.
    parameter = "amdttm.pages_limit" if (SYSFS / "module/amdttm").exists() else "ttm.pages_limit"
    if nbytes:
        return f"boot Linux with {parameter}={nbytes // _PAGE_BYTES}, for {nbytes / 2**30:.0f} GiB"
    return f"shrink the BIOS's graphics memory and boot with a larger {parameter}, as `hipfire doctor` says"

"""What an AMD card has free, from made-up sysfs folders."""

import pytest

from hipfire_cli.backends import amd_memory
from hipfire_cli.backends.amd_memory import AmdMemory
from tests.emulator.stand_in import Card, Machine

GIB = 1 << 30
ADDRESS = "0000:c5:00.0"


def write_card(sysfs, address, **gib):
    folder = sysfs / "bus/pci/devices" / address
    folder.mkdir(parents=True)
    for name, size in gib.items():
        (folder / f"mem_info_{name}").write_text(f"{size * GIB}\n" if size is not None else "")


STOCK = {"vram_total": 1, "vram_used": 1, "gtt_total": 62}
CARVED = {"vram_total": 96, "vram_used": 2, "gtt_total": 16}
DESKTOP = {"vram_total": 32, "vram_used": 3, "gtt_total": 48}
# Integrated, sysfs, HIP's free and total, MemAvailable; then whether RAM backs it, and what is free.
MACHINES = {
    "more free than there is": (True, STOCK, (120, 62), 110, True, 62),
    "others hold the RAM": (True, STOCK, (62, 62), 20, True, 20),
    "a large carve-out": (True, CARVED, (96, 96), 20, False, 94),
    "a desktop on the card": (False, DESKTOP, (32, 32), 4, False, 29),
    "the runtime says less": (False, DESKTOP, (10, 32), 4, False, 10),
    "no sysfs, discrete": (False, {}, (31, 32), 4, False, 31),
    "no sysfs, integrated": (True, {}, (62, 62), 20, True, 20),
    "an empty file": (False, DESKTOP | {"vram_used": None}, (31, 32), 4, False, 31),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_runtime_s_figure_is_capped(tmp_path, monkeypatch, machine):
    integrated, files, reported, available, ram_backed, free = MACHINES[machine]
    write_card(tmp_path, ADDRESS, **files)
    write_card(tmp_path, "0000:03:00.0", vram_total=8, vram_used=8, gtt_total=8)
    monkeypatch.setattr(amd_memory, "SYSFS", tmp_path)
    monkeypatch.setattr(amd_memory, "available_memory", lambda: available * GIB)
    memory = AmdMemory(ADDRESS, integrated)
    assert memory.ram_backed is ram_backed
    assert memory.free_bytes(*(size * GIB for size in reported)) == free * GIB


def test_the_driver_reads_its_own_card_s_folder(emulate, tmp_path):
    write_card(tmp_path, "0000:00:00.0", vram_total=8, vram_used=3, gtt_total=4)
    script = (
        "import pathlib, sys; from hipfire_cli.backends import amd_memory, hip; "
        "amd_memory.SYSFS = pathlib.Path(sys.argv[1]); driver = hip.HipDriver(None); "
        "print([int(driver.ram_backed), driver.free_bytes()])"
    )
    machine = Machine([Card("gfx1151", integrated=True)])
    assert emulate(machine, "-c", script, tmp_path).json() == [0, 5 * GIB]

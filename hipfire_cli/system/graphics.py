"""What the system knows of its graphics cards, without any vendor's runtime."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from hipfire_cli.errors import DeviceError
from hipfire_cli.kernel_files import host_library

ROOT = Path("/")
AMD, NVIDIA = 0x1002, 0x10DE  # as PCI numbers them
_DEVICES = {AMD: "dev/kfd", NVIDIA: "dev/nvidiactl"}
# WSL2 has one device for all cards, and mounts each Windows driver's Linux side.
_WSL_FILES = {AMD: "usr/lib/wsl/drivers/*/**/*amdxc64.so", NVIDIA: "usr/lib/wsl/lib/libcuda.so*"}
_DISPLAY_CLASS, _MOST_ADAPTERS = "0x03", 32


class Adapter(ctypes.Structure):
    """A card as DXGI sees it, with what is `left` of this process's budgets on it and on the host."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("vendor", "luid", "dedicated", "shared", "own_left", "host_left")
    )


def system() -> Literal["linux", "wsl", "windows"]:
    """Whose driver runs the cards. Under WSL2 it is Windows's, with its budgets, batches and watchdog."""
    if sys.platform == "win32":
        return "windows"
    return "wsl" if (ROOT / "dev/dxg").exists() or (ROOT / "usr/lib/wsl/drivers").exists() else "linux"


def adapters() -> list[Adapter]:
    """None but on Windows itself."""
    found = (Adapter * _MOST_ADAPTERS)()
    with suppress(DeviceError):
        return list(found[: host_library().list_adapters(found, len(found))])
    return []


def adapter(luid: bytes) -> Adapter | None:
    return next((each for each in adapters() if each.luid == int.from_bytes(luid, "little")), None)


def has_card(vendor: int) -> bool:
    """Whether there seems to be one, usable or not."""
    if system() == "windows":
        return any(each.vendor == vendor for each in adapters())
    if system() == "wsl":
        return any(ROOT.glob(_WSL_FILES[vendor]))
    if (ROOT / _DEVICES[vendor]).exists():
        return True
    with suppress(OSError, ValueError):
        return any(
            int((each / "vendor").read_text(), 16) == vendor
            and (each / "class").read_text().startswith(_DISPLAY_CLASS)
            for each in ROOT.glob("sys/bus/pci/devices/*")
        )
    return False

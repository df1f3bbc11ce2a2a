"""Finds and starts the HIP runtime, lists its cards, and says what is missing if it cannot."""

import ctypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hipfire_cli.backends.driver import NoRuntimeError
from hipfire_cli.errors import DeviceError
from hipfire_cli.kernel_files import built_targets, how_to_build
from hipfire_cli.system import graphics

# Newest first. Runtimes before 6 lack the device properties that hipfire asks for.
VERSIONED_NAMES = ("libamdhip64.so.7", "libamdhip64.so.6")
WINDOWS_NAMES = ("amdhip64_7.dll", "amdhip64_6.dll")
RDNA3_OR_4 = re.compile(r"gfx(110[0-3]|115[0-3]|120[01])")
REMEDIES = {
    "hipErrorOutOfMemory": "use a smaller model or context, or close other programs that use the GPU",
    "hipErrorNoBinaryForGpu": "unset HSA_OVERRIDE_GFX_VERSION, or update ROCm",
    "hipErrorInsufficientDriver": "update the card's driver",
}
_DXG_DETECTION = "HSA_ENABLE_DXG_DETECTION"


@dataclass(frozen=True)
class AmdGpu:
    index: int
    name: str
    target: str
    memory_bytes: int
    processors: int
    integrated: bool
    address: str = ""  # on the PCI bus
    luid: bytes = b""  # by which Windows knows it

    @property
    def problem(self) -> str | None:
        """Why hipfire cannot use this card."""
        card = f"{self.name} ({self.target})"
        if not RDNA3_OR_4.fullmatch(self.target):
            return f"{card} is not supported: the kernels need RDNA3 or RDNA4. Use --device cpu"
        if self.target not in built_targets():
            return f"this installation has no kernels for {card}: {how_to_build(self.target)}"
        return None


class HipRuntime:
    """hip-python or our own binding, with every status checked."""

    def __init__(self) -> None:
        if graphics.system() == "wsl":  # Without it, the runtime looks only for Linux's driver.
            os.environ.setdefault(_DXG_DETECTION, "1")
        self.api, self.library = _bound()
        try:
            self._count: int = self.call("hipGetDeviceCount")
        except DeviceError as error:
            raise _unusable(f"{error}. {_driver_hint()}") from error
        if not self._count:
            raise _unusable(f"the HIP runtime sees no card. {_driver_hint()}")

    def call(self, name: str, *arguments: object) -> Any:
        try:
            status, *results = getattr(self.api, name)(*arguments)
        except RuntimeError as error:
            raise DeviceError(f"{self.library} has no {name}: install ROCm 6 or newer") from error
        if status:
            remedy = f": {REMEDIES[status.name]}" if status.name in REMEDIES else ""
            raise DeviceError(f"the HIP runtime reported {status.name} in {name}{remedy}")
        return results[0] if len(results) == 1 else results

    def version(self) -> str:
        number = self.call("hipRuntimeGetVersion")
        return f"{number // 10_000_000}.{number // 100_000 % 100}.{number % 100_000}"

    def cards(self) -> list[AmdGpu]:
        return [self._card(index) for index in range(self._count)]

    def _card(self, index: int) -> AmdGpu:
        found = self.call("hipGetDeviceProperties", index)
        name, target = map(os.fsdecode, (found.name, found.gcnArchName))
        luid = bytes(found.luid) if graphics.system() == "windows" else b""
        sizes = found.totalGlobalMem, found.multiProcessorCount
        address = f"{found.pciDomainID:04x}:{found.pciBusID:02x}:{found.pciDeviceID:02x}.0"
        # Features such as xnack follow a colon.
        return AmdGpu(index, name, target.partition(":")[0], *sizes, bool(found.integrated), address, luid)


def chips_behind_windows() -> list[str]:
    """For the kernels' build, on Windows and under WSL2. A card that no runtime reaches is "unknown"."""
    if graphics.system() == "linux":
        return []
    try:
        return [card.target for card in HipRuntime().cards()]
    except DeviceError as error:
        return [] if isinstance(error, NoRuntimeError) else ["unknown"]


def _unusable(cause: str) -> DeviceError:
    return (DeviceError if graphics.has_card(graphics.AMD) else NoRuntimeError)(f"no HIP device: {cause}")


def _driver_hint() -> str:
    system, kfd, dxg = graphics.system(), graphics.ROOT / "dev/kfd", graphics.ROOT / "dev/dxg"
    if system == "windows":
        return "Update AMD's Adrenalin driver, and check HIP_VISIBLE_DEVICES"
    if system == "wsl":
        if not dxg.exists():
            return "/dev/dxg is missing: run `wsl --update`, and leave gpuSupport on in .wslconfig"
        if not any(_rocm().glob("lib*/librocdxg.so*")):
            return f"WSL2 needs librocdxg in {_rocm() / 'lib'}: install the one for this ROCm release"
        if os.environ.get(_DXG_DETECTION) != "1":
            return f"Unset {_DXG_DETECTION}, which hides the card"
        return "WSL2 needs ROCm 7.2.1 or later, and on Windows AMD's Adrenalin driver 26.2.2 or later"
    if not kfd.exists():
        return "/dev/kfd is missing: load the amdgpu driver, or pass the device to the container"
    if not os.access(kfd, os.R_OK | os.W_OK):
        return "You may not open /dev/kfd: join the render and video groups, then log in again"
    return "Check HIP_VISIBLE_DEVICES, and that this ROCm release supports the card"


def _rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")


def _candidates(default: str) -> Iterator[str]:
    """hip-python's own find, then the names under ROCm's folder, then whatever the loader finds."""
    if Path(default).is_absolute():
        yield default
    elif graphics.system() == "windows":  # The driver's own comes first, as it matches the driver.
        folders = (
            Path(os.environ.get("SYSTEMROOT", ""), "System32"),
            Path(os.environ.get("HIP_PATH", ""), "bin"),
        )
        paths = (folder / name for folder in folders if folder.is_absolute() for name in WINDOWS_NAMES)
        yield from (str(path) for path in paths if path.exists())
    else:
        paths = (
            _rocm() / folder / name for name in (*VERSIONED_NAMES, default) for folder in ("lib", "lib64")
        )
        yield from (str(path) for path in paths if path.exists())
        yield from (default, *VERSIONED_NAMES)


def _load_library(default: str) -> tuple[ctypes.CDLL, str]:
    for candidate in _candidates(default):
        try:
            return ctypes.CDLL(candidate), candidate
        except OSError as error:
            if not str(error).startswith(f"{candidate}: cannot open shared object file"):
                raise _unusable(f"{candidate} does not load ({error})") from error
    if graphics.system() == "windows":
        raise _unusable(f"{WINDOWS_NAMES[0]} was not found. AMD's Adrenalin driver installs it")
    also = " and librocdxg inside WSL2" * (graphics.system() == "wsl")
    raise _unusable(f"the ROCm runtime (libamdhip64.so) was not found. Install it{also}, or set ROCM_PATH")


@cache
def _bound() -> tuple[Any, str]:
    """The functions, and their library. hip-python knows only the name that development packages add."""
    try:
        from rocm.bindings import hip
        from rocm.bindings.util import paths
    except ImportError:
        from hipfire_cli.backends.hip_binding import HipBinding

        loaded, library = _load_library("libamdhip64.so")
        return HipBinding(loaded), library
    find = paths.get_library_path
    library = _load_library(os.fsdecode(find("amdhip64")))[1]
    paths.get_library_path = lambda _: os.fsencode(library)
    try:
        hip.has_symbol("hipInit")
    finally:
        paths.get_library_path = find
    return hip, library

"""Finds and starts AMD's HIP runtime, and lists the cards that it sees."""

import ctypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hipfire_cli.backends.artifacts import built_targets
from hipfire_cli.backends.driver import NoRuntimeError
from hipfire_cli.errors import DeviceError

KERNEL_DRIVER = Path("/dev/kfd")
# Newest first. Runtimes before 6 lack the device properties that hip-python asks for.
VERSIONED_NAMES = ("libamdhip64.so.7", "libamdhip64.so.6")
RDNA3_OR_4 = re.compile(r"gfx(110[0-3]|115[0-3]|120[01])")
REMEDIES = {
    "hipErrorOutOfMemory": "use a smaller model or context, or close other programs that use the GPU",
    "hipErrorNoBinaryForGpu": "unset HSA_OVERRIDE_GFX_VERSION, or update ROCm",
    "hipErrorInsufficientDriver": "update the amdgpu driver",
}


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    target: str
    memory_bytes: int
    processors: int
    integrated: bool

    @property
    def problem(self) -> str | None:
        """Why hipfire cannot use this card."""
        card = f"{self.name} ({self.target})"
        if not RDNA3_OR_4.fullmatch(self.target):
            return f"{card} is not supported: the kernels need RDNA3 or RDNA4. Use --device cpu"
        if self.target not in built_targets():
            return (
                f"this installation has no kernels for {card}: install hipfire from source on this "
                f"machine, or run `python scripts/build_kernels.py {self.target}` in a checkout"
            )
        return None


class Runtime:
    """hip-python, with every status checked."""

    def __init__(self) -> None:
        try:
            from rocm.bindings import hip
        except ImportError as error:
            raise _unusable("hip-python is not installed") from error
        self.api: Any = hip
        self.library = _bind_library()
        try:
            self._count: int = self.call("hipGetDeviceCount")
        except DeviceError as error:
            raise _unusable(f"{error}{_driver_hint()}") from error
        if not self._count:
            raise _unusable(f"the HIP runtime sees no card{_driver_hint()}")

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

    def cards(self) -> list[Card]:
        return [self._card(index) for index in range(self._count)]

    def _card(self, index: int) -> Card:
        found = self.call("hipGetDeviceProperties", index)
        target = found.gcnArchName.partition(":")[0]  # features such as xnack follow a colon
        sizes = found.totalGlobalMem, found.multiProcessorCount
        return Card(index, found.name, target, *sizes, bool(found.integrated))


def choose_card(cards: list[Card], index: int | None) -> Card:
    """Memory comes last, as a small integrated GPU may report half of the host's."""
    if index is None:
        card = max(cards, key=lambda c: (not c.problem, not c.integrated, c.processors, c.memory_bytes))
    elif index < len(cards):
        card = cards[index]
    else:
        seen = ", ".join(f"hip:{card.index} ({card.name})" for card in cards)
        raise DeviceError(f"there is no device hip:{index}, only {seen}")
    if card.problem:
        raise DeviceError(card.problem)
    return card


def _unusable(cause: str) -> DeviceError:
    return (DeviceError if KERNEL_DRIVER.exists() else NoRuntimeError)(f"no HIP device: {cause}")


def _driver_hint() -> str:
    if not KERNEL_DRIVER.exists():
        return f". {KERNEL_DRIVER} is missing: load the amdgpu driver, or pass the device to the container"
    if not os.access(KERNEL_DRIVER, os.R_OK | os.W_OK):
        return f". You may not open {KERNEL_DRIVER}: join the render and video groups, then log in again"
    return ". Check HIP_VISIBLE_DEVICES, and that this ROCm release supports the card"


def _candidates(default: str) -> Iterator[str]:
    """hip-python's own find, then versioned names under ROCm's folder, then whatever the loader finds."""
    if Path(default).is_absolute():
        yield default
        return
    root = Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")
    paths = (root / folder / name for name in VERSIONED_NAMES for folder in ("lib", "lib64"))
    yield from (str(path) for path in paths if path.exists())
    yield from (default, *VERSIONED_NAMES)


def _load_library(default: str) -> str:
    for candidate in _candidates(default):
        try:
            ctypes.CDLL(candidate)
        except OSError as error:
            if not str(error).startswith(f"{candidate}: cannot open shared object file"):
                raise _unusable(f"{candidate} does not load ({error})") from error
        else:
            return candidate
    raise _unusable("the ROCm runtime (libamdhip64.so) was not found. Install it, or set ROCM_PATH")


@cache
def _bind_library() -> str:
    """hip-python asks once for the library's path, and knows only the name that development packages add."""
    from rocm.bindings import hip
    from rocm.bindings.util import paths

    find = paths.get_library_path
    library = _load_library(os.fsdecode(find("amdhip64")))
    paths.get_library_path = lambda _: os.fsencode(library)
    try:
        hip.has_symbol("hipInit")
    finally:
        paths.get_library_path = find
    return library

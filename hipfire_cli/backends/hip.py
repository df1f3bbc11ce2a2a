"""The driver for AMD cards, through hip-python: finds the HIP runtime, picks a card, and runs its streams."""

import ctypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hipfire_cli.backends.amd_memory import AmdMemory
from hipfire_cli.backends.driver import BoundLaunch, Handle, NoRuntimeError
from hipfire_cli.errors import DeviceError
from hipfire_cli.kernel_files import built_targets, how_to_build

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
class AmdGpu:
    index: int
    name: str
    target: str
    memory_bytes: int
    processors: int
    integrated: bool
    address: str = ""  # on the PCI bus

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

    def cards(self) -> list[AmdGpu]:
        return [self._card(index) for index in range(self._count)]

    def _card(self, index: int) -> AmdGpu:
        found = self.call("hipGetDeviceProperties", index)
        target = found.gcnArchName.partition(":")[0]  # features such as xnack follow a colon
        sizes = found.totalGlobalMem, found.multiProcessorCount
        address = f"{found.pciDomainID:04x}:{found.pciBusID:02x}:{found.pciDeviceID:02x}.0"
        return AmdGpu(index, found.name, target, *sizes, bool(found.integrated), address)


class HipDriver:
    kind = "hip"
    module_suffix = ".hsaco"

    def __init__(self, index: int | None) -> None:
        runtime = HipRuntime()
        self._hip, self._call = runtime.api, runtime.call
        card = choose_card(runtime.cards(), index)
        self.index = card.index
        self.name, self.target, self.integrated = card.name, card.target, card.integrated
        self._memory = AmdMemory(card.address, card.integrated)
        self.ram_backed = self._memory.ram_backed
        self.activate()
        # Other users of the default stream in this process must not join a capture.
        self._stream, self._aside = (
            self._call("hipStreamCreateWithFlags", self._hip.hipStreamNonBlocking) for _ in range(2)
        )
        self._aside_is_busy = False
        # The runtime may read an image again after it has loaded it.
        self._modules: list[tuple[Handle, bytes]] = []

    def activate(self) -> None:
        self._call("hipSetDevice", self.index)

    def free_bytes(self) -> int:
        return self._memory.free_bytes(*map(int, self._call("hipMemGetInfo")))

    def allocate(self, nbytes: int) -> int:
        return int(self._call("hipMalloc", nbytes))

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def allocate_pinned(self, nbytes: int, *, read_only: bool = False) -> int:
        caching = self._hip.hipHostMallocNonCoherent if read_only else self._hip.hipHostMallocCoherent
        # hip-python gives the top bit as a negative number, and then refuses it.
        flags = (self._hip.hipHostMallocMapped | caching) & 0xFFFFFFFF
        return int(self._call("hipHostMalloc", nbytes, flags))

    def free_pinned(self, address: int) -> None:
        self._call("hipHostFree", address)

    def zero(self, address: int, nbytes: int) -> None:
        self._call("hipMemsetAsync", address, 0, nbytes, self._stream)

    def copy_to_device(self, target: int, pinned: int, nbytes: int, *, aside: bool = False) -> None:
        direction = self._hip.hipMemcpyKind.hipMemcpyHostToDevice
        self._call("hipMemcpyAsync", target, pinned, nbytes, direction, self._queue(aside))

    def copy_to_host(self, pinned: int, source: int, nbytes: int) -> None:
        direction = self._hip.hipMemcpyKind.hipMemcpyDeviceToHost
        self._call("hipMemcpyAsync", pinned, source, nbytes, direction, self._stream)

    def load_module(self, image: bytes) -> Handle:
        module = self._call("hipModuleLoadData", image)
        self._modules.append((module, image))
        return module

    def find_kernel(self, module: Handle, name: str) -> Handle:
        return self._call("hipModuleGetFunction", module, name.encode())

    def launch(self, launch: BoundLaunch) -> None:
        shape = (*launch.grid, launch.threads, 1, 1)
        parameters = ctypes.addressof(launch.parameters)
        self._call("hipModuleLaunchKernel", launch.kernel, *shape, 0, self._stream, parameters, None)

    def begin_capture(self) -> None:
        mode = self._hip.hipStreamCaptureMode.hipStreamCaptureModeThreadLocal
        self._call("hipStreamBeginCapture", self._stream, mode)

    def end_capture(self) -> Handle:
        captured = self._call("hipStreamEndCapture", self._stream)
        try:
            return self._call("hipGraphInstantiateWithFlags", captured, 0)
        finally:
            self._call("hipGraphDestroy", captured)

    def launch_graph(self, graph: Handle) -> None:
        self._call("hipGraphLaunch", graph, self._stream)

    def free_graph(self, graph: Handle) -> None:
        self._call("hipGraphExecDestroy", graph)

    def create_event(self) -> Handle:
        return self._call("hipEventCreate")

    def free_event(self, event: Handle) -> None:
        self._call("hipEventDestroy", event)

    def record_event(self, event: Handle, *, aside: bool) -> None:
        self._call("hipEventRecord", event, self._queue(aside))

    def queue_wait(self, event: Handle, *, aside: bool) -> None:
        self._call("hipStreamWaitEvent", self._queue(aside), event, 0)

    def wait_for(self, event: Handle) -> None:
        self._call("hipEventSynchronize", event)

    def _queue(self, aside: bool) -> Handle:
        self._aside_is_busy |= aside
        return self._aside if aside else self._stream

    def synchronize(self) -> None:
        self._call("hipStreamSynchronize", self._stream)
        if self._aside_is_busy:
            self._call("hipStreamSynchronize", self._aside)
            self._aside_is_busy = False

    def close(self) -> None:
        for module, _ in self._modules:
            self._call("hipModuleUnload", module)
        for stream in self._stream, self._aside:
            self._call("hipStreamDestroy", stream)


def choose_card(cards: list[AmdGpu], index: int | None) -> AmdGpu:
    """The best card. Memory counts last, as a small integrated GPU may report half of the host's."""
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
    """Gives hip-python the library's path, as it knows only the name that development packages add."""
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

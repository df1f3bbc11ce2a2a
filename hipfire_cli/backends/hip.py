"""The driver for AMD cards: picks a card, and runs its streams."""

import ctypes

from hipfire_cli.backends.amd_memory import AmdMemory
from hipfire_cli.backends.driver import BoundLaunch, Handle
from hipfire_cli.backends.hip_runtime import AmdGpu, HipRuntime
from hipfire_cli.errors import DeviceError


class HipDriver:
    kind = "hip"
    module_suffix = ".hsaco"

    def __init__(self, index: int | None) -> None:
        runtime = HipRuntime()
        self._hip, self._call = runtime.api, runtime.call
        card = choose_card(runtime.cards(), index)
        self.index = card.index
        self.name, self.target, self.integrated = card.name, card.target, card.integrated
        self._memory = AmdMemory(card.address, card.integrated, card.luid)
        self._card = card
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

    def processors(self) -> int:
        return self._card.processors

    def luid(self) -> bytes:
        return self._card.luid

    def flush(self) -> None:
        for stream in self._stream, self._aside:
            self._hip.hipStreamQuery(stream)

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

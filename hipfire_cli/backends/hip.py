"""One AMD card and one stream, through hip-python."""

import ctypes

from hipfire_cli.backends.driver import BoundLaunch, Handle
from hipfire_cli.backends.hip_runtime import Runtime, choose_card


class HipDriver:
    kind = "hip"
    module_suffix = ".hsaco"

    def __init__(self, index: int | None) -> None:
        runtime = Runtime()
        self._hip, self._call = runtime.api, runtime.call
        card = choose_card(runtime.cards(), index)
        self._index = card.index
        self.name, self.target, self.integrated = card.name, card.target, card.integrated
        self.activate()
        # Other users of the default stream in this process must not join a capture.
        self._stream = self._call("hipStreamCreateWithFlags", self._hip.hipStreamNonBlocking)
        # The runtime may read an image again after it has loaded it.
        self._modules: list[tuple[Handle, bytes]] = []

    def activate(self) -> None:
        self._call("hipSetDevice", self._index)

    def free_bytes(self) -> int:
        return int(self._call("hipMemGetInfo")[0])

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

    def copy_to_device(self, target: int, pinned: int, nbytes: int) -> None:
        direction = self._hip.hipMemcpyKind.hipMemcpyHostToDevice
        self._call("hipMemcpyAsync", target, pinned, nbytes, direction, self._stream)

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

    def synchronize(self) -> None:
        self._call("hipStreamSynchronize", self._stream)

    def close(self) -> None:
        for module, _ in self._modules:
            self._call("hipModuleUnload", module)
        self._call("hipStreamDestroy", self._stream)

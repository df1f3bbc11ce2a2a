"""AMD's HIP runtime, through hip-python."""

import ctypes
from pathlib import Path
from typing import Any

from hipfire_cli.backends.artifacts import built_targets
from hipfire_cli.backends.driver import BoundLaunch, Handle, NoRuntimeError
from hipfire_cli.errors import DeviceError


class HipDriver:
    kind = "hip"
    module_suffix = ".hsaco"

    def __init__(self, index: int | None) -> None:
        self._hip, count = _start_runtime()
        self._index = index or 0
        if self._index >= count:
            raise DeviceError(f"there is no device hip:{self._index}: the runtime sees {count}")
        properties = self._call("hipGetDeviceProperties", self._index)
        self.name = str(properties.name)
        self.target = str(properties.gcnArchName).split(":")[0]
        self.integrated = bool(properties.integrated)
        if self.target not in built_targets():
            raise DeviceError(f"there are no kernels for {self.name} ({self.target})")
        self.activate()
        self._stream = self._call("hipStreamCreate")
        self._modules: list[tuple[Handle, bytes]] = []

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._hip, name)(*arguments)
        if status:
            raise DeviceError(f"the HIP runtime reported {status.name} in {name}")
        return results[0] if len(results) == 1 else results

    def activate(self) -> None:
        self._call("hipSetDevice", self._index)

    def free_bytes(self) -> int:
        return int(self._call("hipMemGetInfo")[0])

    def allocate(self, nbytes: int) -> int:
        return int(self._call("hipMalloc", nbytes))

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def allocate_pinned(self, nbytes: int) -> int:
        flags = self._hip.hipHostMallocMapped | self._hip.hipHostMallocCoherent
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


def _start_runtime() -> tuple[Any, int]:
    unusable = DeviceError if Path("/dev/kfd").exists() else NoRuntimeError
    try:
        from rocm.bindings import hip

        status, count = hip.hipGetDeviceCount()
    except ImportError as error:
        raise unusable("no HIP device: hip-python is not installed") from error
    except RuntimeError as error:
        raise unusable("no HIP device: the ROCm runtime (libamdhip64.so) is not installed") from error
    if status or not count:
        raise unusable(f"no HIP device: the ROCm runtime reported {status.name}")
    return hip, count

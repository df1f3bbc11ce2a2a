"""NVIDIA's driver API, through cuda-bindings."""

import ctypes
import re
from typing import Any

from hipfire_cli.backends.driver import BoundLaunch, Handle, NoRuntimeError
from hipfire_cli.errors import DeviceError
from hipfire_cli.kernel_files import built_targets, how_to_build
from hipfire_cli.system import graphics

OLDEST_CAPABILITY = 8  # the matrix instruction that the kernels use
OVERLAP_CAPABILITY = 9  # programmatic dependent launch
LONE_BLOCK_CARVEOUT = 28  # percent of a processor's most shared memory: 64 KB on an H100


def with_overlap(ptx: bytes) -> bytes:
    """Enables the instructions that kernels/gpu/portability.h leaves in comments."""
    return ptx.replace(b".target sm_80", b".target sm_90").replace(b"//sm_90 ", b"")


def waiting_kernels(ptx: bytes) -> set[str]:
    """The kernels that wait for earlier ones by themselves, and so may be started early."""
    names_and_code = re.split(rb"\.entry (\w+)", ptx)[1:]
    pairs = zip(names_and_code[::2], names_and_code[1::2], strict=True)
    return {name.decode() for name, code in pairs if b"griddepcontrol.wait" in code}


class CudaDriver:
    kind = "cuda"
    target = "ptx"
    module_suffix = ".ptx"

    def __init__(self, index: int | None) -> None:
        self._cuda = cuda = _start_runtime()
        count = self._call("cuDeviceGetCount")
        self.index = index or 0
        if self.index >= count:
            raise DeviceError(f"there is no device cuda:{self.index}: the driver sees {count}")
        self._device = self._call("cuDeviceGet", self.index)
        self.name: str = self._call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.integrated = self.ram_backed = bool(self._attribute("INTEGRATED"))
        self._capability = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        if self._capability < OLDEST_CAPABILITY:
            raise DeviceError(
                f"{self.name} is too old: the kernels need compute capability {OLDEST_CAPABILITY}.0"
            )
        if self.target not in built_targets():
            raise DeviceError(
                f"this installation has no kernels for {self.name}: {how_to_build(self.target)}"
            )
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self.activate()
        self._stream, self._aside = (
            self._call("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING) for _ in range(2)
        )
        self._aside_is_busy = False
        self._modules: list[Handle] = []
        self._waiting: set[str] = set()
        self._capturing = False

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._cuda, name)(*arguments)
        if status:
            raise DeviceError(f"the NVIDIA driver reported {status.name} in {name}")
        return results[0] if len(results) == 1 else results

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    def activate(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def allocate(self, nbytes: int) -> int:
        return int(self._call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_pinned(self, nbytes: int, *, read_only: bool = False) -> int:
        return int(self._call("cuMemHostAlloc", nbytes, self._cuda.CU_MEMHOSTALLOC_DEVICEMAP))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def zero(self, address: int, nbytes: int) -> None:
        self._call("cuMemsetD8Async", address, 0, nbytes, self._stream)

    def copy_to_device(self, target: int, pinned: int, nbytes: int, *, aside: bool = False) -> None:
        self._call("cuMemcpyHtoDAsync", target, pinned, nbytes, self._queue(aside))

    def copy_to_host(self, pinned: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoHAsync", pinned, source, nbytes, self._stream)

    def load_module(self, image: bytes) -> Handle:
        if self._capability >= OVERLAP_CAPABILITY:
            image = with_overlap(image)
            self._waiting |= waiting_kernels(image)
        self._modules.append(self._call("cuModuleLoadData", image + b"\0"))
        return self._modules[-1]

    def find_kernel(self, module: Handle, name: str) -> Handle:
        return self._call("cuModuleGetFunction", module, name.encode()), name in self._waiting

    def launch(self, launch: BoundLaunch) -> None:
        """Starts a kernel. Only a graph's overlap, so the check of replay covers that too."""
        (kernel, waits), parameters = launch.kernel, ctypes.addressof(launch.parameters)
        if waits and self._capturing:
            if launch.grid == (1, 1, 1):
                self._spare_cache(kernel)
            self._call("cuLaunchKernelEx", self._early_start(launch), kernel, parameters, 0)
        else:
            shape = (*launch.grid, launch.threads, 1, 1)
            self._call("cuLaunchKernel", kernel, *shape, 0, self._stream, parameters, 0)

    def _spare_cache(self, kernel: Handle) -> None:
        """The driver takes shared memory out of the L1 cache for as many blocks as would fit, even for one.

        Kernels that overlap it on that processor are then left with too little cache. The limit stays with
        the kernel, so it leaves room for the same one to run as many blocks.
        """
        carveout = self._cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self._call("cuFuncSetAttribute", kernel, carveout, LONE_BLOCK_CARVEOUT)

    def _early_start(self, launch: BoundLaunch) -> Any:
        early = self._cuda.CUlaunchAttribute()
        early.id = self._cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.hStream, config.attrs, config.numAttrs = self._stream, [early], 1
        return config

    def begin_capture(self) -> None:
        mode = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        self._capturing = True

    def end_capture(self) -> Handle:
        self._capturing = False
        captured = self._call("cuStreamEndCapture", self._stream)
        try:
            return self._call("cuGraphInstantiate", captured, 0)
        finally:
            self._call("cuGraphDestroy", captured)

    def launch_graph(self, graph: Handle) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def free_graph(self, graph: Handle) -> None:
        self._call("cuGraphExecDestroy", graph)

    def create_event(self) -> Handle:
        return self._call("cuEventCreate", self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def free_event(self, event: Handle) -> None:
        self._call("cuEventDestroy", event)

    def record_event(self, event: Handle, *, aside: bool) -> None:
        self._call("cuEventRecord", event, self._queue(aside))

    def queue_wait(self, event: Handle, *, aside: bool) -> None:
        self._call("cuStreamWaitEvent", self._queue(aside), event, 0)

    def wait_for(self, event: Handle) -> None:
        self._call("cuEventSynchronize", event)

    def _queue(self, aside: bool) -> Handle:
        self._aside_is_busy |= aside
        return self._aside if aside else self._stream

    def processors(self) -> int:
        return self._attribute("MULTIPROCESSOR_COUNT") // 2

    def luid(self) -> bytes:
        return bytes(self._call("cuDeviceGetLuid", self._device)[0][:8])

    def flush(self) -> None:
        for stream in self._stream, self._aside:
            self._cuda.cuStreamQuery(stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)
        if self._aside_is_busy:
            self._call("cuStreamSynchronize", self._aside)
            self._aside_is_busy = False

    def close(self) -> None:
        for module in self._modules:
            self._call("cuModuleUnload", module)
        for stream in self._stream, self._aside:
            self._call("cuStreamDestroy", stream)
        self._call("cuDevicePrimaryCtxRelease", self._device)


def _start_runtime() -> Any:
    def unusable(message: str) -> DeviceError:
        return (DeviceError if graphics.has_card(graphics.NVIDIA) else NoRuntimeError)(message)

    try:
        ctypes.CDLL(library := "nvcuda.dll" if graphics.system() == "windows" else "libcuda.so.1")
    except OSError as error:
        raise unusable(f"no CUDA device: the NVIDIA driver ({library}) is not installed") from error
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise unusable("an NVIDIA card needs one more package: pip install cuda-bindings") from error
    try:
        status = driver.cuInit(0)[0]
    except RuntimeError as error:  # The bindings could not find the library's entry points.
        raise unusable(f"no CUDA device: the NVIDIA driver is too old or incomplete ({error})") from error
    if status:
        raise unusable(f"no CUDA device: the NVIDIA driver reported {status.name}")
    return driver

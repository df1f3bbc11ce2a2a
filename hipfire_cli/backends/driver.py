"""The few calls that the GPU back end needs from a vendor's runtime."""

import ctypes
from typing import Any, NamedTuple, Protocol

from hipfire_cli.errors import DeviceError

# A runtime's own object for a module, a kernel, an event or a graph.
Handle = Any


class NoRuntimeError(DeviceError):
    """Nothing suggests that the machine has a GPU of this kind, so `auto` moves on in silence."""


class BoundLaunch(NamedTuple):
    kernel: Handle
    grid: tuple[int, int, int]
    threads: int
    # A kernel has one argument, so this pointer to it is the runtime's whole array of parameters.
    parameters: "ctypes._Pointer[Any]"


class Driver(Protocol):
    """One device, with its main stream and one that runs `aside`. Every failure is a DeviceError.

    Copies and launches are asynchronous.
    """

    kind: str
    index: int
    name: str
    target: str  # the folder of compiled kernels
    module_suffix: str
    integrated: bool  # shares its memory with the host
    ram_backed: bool  # what it allocates comes out of the host's RAM, and not out of a BIOS carve-out

    def activate(self) -> None:
        """Make the device current on the calling thread."""

    def free_bytes(self) -> int: ...
    def allocate(self, nbytes: int) -> int: ...
    def free(self, address: int) -> None: ...

    def allocate_pinned(self, nbytes: int, *, read_only: bool = False) -> int:
        """Host memory that kernels reach at the same address. They may cache it if it is `read_only`."""

    def free_pinned(self, address: int) -> None: ...
    def zero(self, address: int, nbytes: int) -> None: ...
    def copy_to_device(self, target: int, pinned: int, nbytes: int, *, aside: bool = False) -> None: ...
    def copy_to_host(self, pinned: int, source: int, nbytes: int) -> None: ...
    def load_module(self, image: bytes) -> Handle: ...
    def find_kernel(self, module: Handle, name: str) -> Handle: ...
    def launch(self, launch: BoundLaunch) -> None: ...
    def begin_capture(self) -> None: ...

    def end_capture(self) -> Handle:
        """The captured launches as a graph that is ready to run."""

    def launch_graph(self, graph: Handle) -> None: ...
    def free_graph(self, graph: Handle) -> None: ...
    def create_event(self) -> Handle: ...
    def free_event(self, event: Handle) -> None: ...
    def record_event(self, event: Handle, *, aside: bool) -> None: ...
    def queue_wait(self, event: Handle, *, aside: bool) -> None: ...
    def wait_for(self, event: Handle) -> None: ...

    def processors(self) -> int:
        """A measure of its speed: AMD's workgroup processors, or as many as would match it."""

    def luid(self) -> bytes:
        """The number by which Windows knows it."""

    def flush(self) -> None:
        """Starts what is queued, where the system holds launches back. A fault shows at the next wait."""

    def synchronize(self) -> None:
        """Waits for both streams."""

    def close(self) -> None:
        """Unload the modules and release the streams."""

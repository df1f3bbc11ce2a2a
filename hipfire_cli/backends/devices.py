"""Open the back ends that `--device` names."""

import re
from collections.abc import Callable
from contextlib import suppress

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.cuda import CudaDriver
from hipfire_cli.backends.driver import Driver, NoRuntimeError
from hipfire_cli.backends.gpu import GpuBackend
from hipfire_cli.backends.hip import HipDriver
from hipfire_cli.errors import DeviceError, UsageError

DRIVERS: dict[str, Callable[[int | None], Driver]] = {"hip": HipDriver, "cuda": CudaDriver}
_MOST_CARDS = 16  # of one vendor


def open_backend(
    device: str,
    *,
    threads: int | None = None,
    graphs: bool = True,
    note: Callable[[str], None] = lambda _: None,
) -> Backend:
    """Opens a device. `auto` takes the first GPU that works, or the CPU; a named one must be there."""
    if named := re.fullmatch(r"(hip|cuda)(?::(\d{1,4}))?", device):
        return GpuBackend(DRIVERS[named[1]](int(named[2]) if named[2] else None), graphs=graphs, note=note)
    if device == "auto":
        for kind, driver in DRIVERS.items():
            try:
                return GpuBackend(driver(None), graphs=graphs, note=note)
            except NoRuntimeError:
                continue
            except DeviceError as error:
                note(f"Not using {kind}: {error}.")
    elif device != "cpu":
        raise UsageError(f"unknown device {device!r}: use auto, cpu, hip, cuda, or a card such as hip:1")
    return CpuBackend(threads)


def open_others(
    first: Backend, *, threads: int | None, graphs: bool, note: Callable[[str], None]
) -> list[Backend]:
    """Opens, if `first` is a GPU, every other discrete card that works, and the CPU."""
    if first.kind == "cpu":
        return []
    others: list[Backend] = []
    for device in (f"{kind}:{index}" for kind in DRIVERS for index in range(_MOST_CARDS)):
        if device != first.id:
            with suppress(DeviceError):
                others.append(open_backend(device, graphs=graphs, note=note))
    for integrated in [other for other in others if not other.discrete]:  # It may be slower than the CPU.
        others.remove(integrated)
        integrated.close()
    return [*others, CpuBackend(threads)]

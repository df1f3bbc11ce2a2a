"""What a bug report needs to say about the machine, and advice on what is known to go wrong."""

import itertools
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from importlib import metadata

from hipfire_cli import __version__
from hipfire_cli.backends.amd_memory import how_to_enlarge
from hipfire_cli.backends.cuda import CudaDriver
from hipfire_cli.backends.driver import NoRuntimeError
from hipfire_cli.backends.hip_runtime import HipRuntime
from hipfire_cli.errors import DeviceError
from hipfire_cli.kernel_files import built_targets
from hipfire_cli.settings import DEVICES
from hipfire_cli.system import graphics, machine

PACKAGES = ("numpy", "hip-python", "cuda-bindings")
VARIABLES = re.compile(r"(HIPFIRE|HIP|HSA|ROCM|ROCR|GPU)_\w+|CUDA_VISIBLE_DEVICES")
SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
GIB = 1 << 30
STRIX_HALO, RDNA4 = "gfx1151", "gfx12"
STRIX_HALO_LINUX, STRIX_HALO_HIP = (6, 18, 4), (7, 2)
# HIP's last number is a build: ROCm 7.2.0 has 7.2.26015, and 7.2.1 has this one.
FIXED_DISPATCH_HIP = (7, 2, 53211)


@dataclass(frozen=True)
class Device:
    """A device, whose `id` is the value for --device. One with a `problem` cannot be used."""

    id: str
    name: str
    target: str
    memory_bytes: int
    integrated: bool = False
    problem: str | None = None

    @property
    def kind(self) -> str:
        return self.id.partition(":")[0]


@dataclass
class System:
    """The machine. `runtimes` holds each GPU runtime's version, or why it is not in use."""

    versions: dict[str, str]
    kernels: list[str]
    memory_bytes: int
    environment: dict[str, str]
    runtimes: dict[str, str] = field(default_factory=dict)
    broken_runtimes: list[str] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def usable(self, wanted: str | None) -> list[str]:
        """The ids of the devices that `wanted` names: all of them, a kind, one card, or a split."""
        wanted = DEVICES.checked("device", wanted or "auto")
        if "," in wanted:
            for part in wanted.split(","):
                self.usable(part)
            return [wanted]
        named = [device for device in self.devices if wanted in ("auto", device.id, device.kind)]
        if usable := [device.id for device in named if not device.problem]:
            return usable
        if named:
            raise DeviceError(named[0].problem)
        kind = wanted.partition(":")[0]
        seen = ", ".join(device.id for device in self.devices if device.kind == kind)
        raise DeviceError(f"there is no device {wanted}, only {seen}" if seen else self.runtimes[kind])


def describe(environment: Mapping[str, str] = os.environ) -> System:
    versions = {"hipfire": __version__, "python": platform.python_version(), "system": platform.platform()}
    shown = (name for name in sorted(environment) if VARIABLES.fullmatch(name) and not SECRET.search(name))
    system = System(
        versions | dict(_installed()),
        built_targets(),
        machine.total_memory(),
        {name: environment[name] for name in shown},
    )
    for kind, add in (("hip", _add_hip), ("cuda", _add_cuda)):
        try:
            add(system)
        except DeviceError as error:
            system.runtimes[kind] = str(error)
            if not isinstance(error, NoRuntimeError):
                system.broken_runtimes.append(kind)
    system.devices.append(Device("cpu", machine.processor_name(), platform.machine(), system.memory_bytes))
    return system


def _installed() -> Iterator[tuple[str, str]]:
    for package in PACKAGES:
        for found in itertools.islice(metadata.distributions(name=package), 1):
            yield package, found.version


def _add_hip(system: System) -> None:
    runtime = HipRuntime()
    version = runtime.version()
    system.runtimes["hip"] = f"HIP {version}, {runtime.library}"
    for card in runtime.cards():
        device = Device(
            f"hip:{card.index}", card.name, card.target, card.memory_bytes, card.integrated, card.problem
        )
        system.devices.append(device)
        if not card.problem:
            advice = card_advice(device, version, platform.release(), system.memory_bytes)
            system.advice += [line for line in advice if line not in system.advice]
    if "HSA_OVERRIDE_GFX_VERSION" in system.environment:
        system.advice.append("HSA_OVERRIDE_GFX_VERSION may load another chip's kernels. Try without it.")


def _add_cuda(system: System) -> None:
    """Opens cards until one is missing. Their memory is what is free."""
    for index in itertools.count():
        try:
            driver = CudaDriver(index)
        except DeviceError:
            if index:
                return
            raise
        with closing(driver):
            system.devices.append(Device(f"cuda:{index}", driver.name, driver.target, driver.free_bytes()))
        system.runtimes["cuda"] = "NVIDIA's driver is running"
        if graphics.system() == "wsl" and not index:
            system.advice.append(
                "Under WSL2, NVIDIA's driver pins only about 1 GiB of RAM, so experts that the card has no "
                "room for are read from disk. --expert-ram asks for more. On Windows itself, half of the RAM "
                "can be pinned."
            )


def card_advice(card: Device, hip_version: str, linux_version: str, host_bytes: int) -> Iterator[str]:
    if graphics.system() != "linux" and card.integrated:
        yield f"{card.id} may use {card.memory_bytes / GIB:.0f} GiB. For more, {how_to_enlarge()}."
    if graphics.system() == "windows":  # Its runtime comes with the driver, and has other numbers.
        return
    is_native = graphics.system() == "linux"
    if card.target == STRIX_HALO and is_native:
        behind = _numbers(linux_version) < STRIX_HALO_LINUX or _numbers(hip_version) < STRIX_HALO_HIP
        yield (
            f"AMD lists {STRIX_HALO} as stable on ROCm 7.2, or 7.11 and later, with Linux 6.18.4 or later. "
            f"This is HIP {hip_version} on Linux {linux_version}{': update it' if behind else ''}."
        )
    if FIXED_DISPATCH_HIP[:2] <= _numbers(hip_version) < FIXED_DISPATCH_HIP:
        yield f"HIP {hip_version} is from ROCm 7.2.0, whose kernel dispatch can hang. Use 7.2.1 or later."
    elif card.target.startswith(RDNA4) and _numbers(hip_version) < FIXED_DISPATCH_HIP:
        yield (
            f"On {card.target}, a runtime as old as HIP {hip_version} may let a kernel read stale data from "
            "pinned memory. Use ROCm 7.2.1 or later."
        )
    usable = host_bytes - max(host_bytes // 16, 8 * GIB)  # the rest is left to the system
    if card.integrated and is_native and card.memory_bytes < 0.8 * usable:
        yield (
            f"{card.id} may use {card.memory_bytes / GIB:.0f} of the machine's {host_bytes / GIB:.0f} GiB. "
            "Experts beyond that are read in place from RAM. If a model still does not fit, "
            f"{how_to_enlarge(usable)}."
        )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))

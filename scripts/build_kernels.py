"""Compile the kernels with ziglang's clang: AMD code objects, NVIDIA PTX and the CPU libraries.

Each product is rebuilt only when its source, the headers that it includes, or its flags change.
"""

import argparse
import ctypes
import hashlib
import itertools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "kernels"
# A source is built again with each macro whose file it uses, for more rows, an 8-bit cache or fewer formats.
VARIANTS = (
    {"wide": ["decode.h"], "tall": ["linear_prefill.hip", "experts_prefill.hip"], "q8": ["attention.h"]},
    {"slim": ["widening.h"], "q4km": ["linear.hip"]},
)
OUTPUT = ROOT / "hipfire_cli" / "_kernels"

AMD_TARGETS = ["gfx1151", "gfx1201", "gfx1100"]
# Built for a release, on request, or when this machine has the chip.
OTHER_AMD_TARGETS = ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153", "gfx1200"]
ALL_TARGETS = ["cpu", "ptx", *AMD_TARGETS, *OTHER_AMD_TARGETS]
WINDOWS = "windows"  # the CPU's libraries for Windows on x86-64, which any system can build
GROUPS = {
    "local": "only what this machine runs",
    "usual": f"cpu, ptx, {', '.join(AMD_TARGETS)} and this machine's AMD chips",
    "all": "every target",
    "none": "nothing",
}
NVIDIA_DEVICES = [
    Path("/dev/nvidiactl"),
    Path("/usr/lib/wsl/lib/libcuda.so"),
    *map(Path, filter(None, [shutil.which("nvidia-smi")])),
]
AMD_DEVICES = Path("/sys/class/kfd/kfd/topology/nodes")
CPU_MODELS = {
    "x86_64": {
        "portable": "x86_64",
        "avx2": "x86_64_v3",
        "avx512vnni": "x86_64_v4+avx512vnni",
    },
    "aarch64": {"portable": "generic", "neon": "generic+dotprod"},
}
OWN_SYSTEM = {"win32": WINDOWS, "darwin": "macos"}.get(sys.platform, "linux")
ZIG = [sys.executable, "-m", "ziglang"]
# Contraction would let the compiler round one row count differently from another.
COMMON_FLAGS = ["-std=c++20", "-O3", "-ffp-contract=off", "-fno-exceptions", "-Wall", "-Werror", "-Wno-psabi"]


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Job:
    """Commands that run in an empty folder and leave files there that belong in `folder`."""

    folder: Path
    name: str
    sources: Sequence[Path]
    commands: Sequence[Sequence[str]]
    products: Sequence[str]

    def fingerprint(self) -> str:
        recipe = repr((version("ziglang"), self.commands)).replace(str(ROOT), "")
        digest = hashlib.sha256(recipe.encode())
        for path in sorted(with_headers(self.sources)):
            digest.update(path.read_bytes())
        return digest.hexdigest()

    @property
    def stamp(self) -> Path:
        return self.folder / f"{self.name}.stamp"

    def is_current(self) -> bool:
        present = all((self.folder / product).exists() for product in self.products)
        return present and self.stamp.exists() and self.stamp.read_text() == self.fingerprint()

    def run(self) -> None:
        fingerprint = self.fingerprint()
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            for command in self.commands:
                done = subprocess.run([*ZIG, *command], cwd=work, capture_output=True, errors="replace")
                if done.returncode:
                    raise BuildError(f"{self.folder.name}/{self.name} did not compile:\n{done.stderr}")
            for product in self.products:
                Path(work, product).replace(self.folder / product)
        self.stamp.write_text(fingerprint)


def with_headers(sources: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        if (path := pending.pop().resolve()) not in found:
            found.add(path)
            pending += [
                path.parent / name for name in re.findall(r'#include "(.+)"', path.read_text("utf-8"))
            ]
    return found


def variants_of(source: Path) -> list[tuple[str, ...]]:
    used = {path.name for path in with_headers([source])}
    choices = [["", *(name for name, files in group.items() if used & {*files})] for group in VARIANTS]
    return [tuple(filter(None, chosen)) for chosen in itertools.product(*choices)]


def gpu_module(source: Path, variant: Sequence[str]) -> tuple[str, list[str]]:
    """Its name and flags."""
    return "_".join([source.stem, *variant]), [*COMMON_FLAGS, *(f"-D{name.upper()}" for name in variant)]


def amd_job(source: Path, target: str, output: Path, variant: Sequence[str] = ()) -> Job:
    """clang cannot spawn its linker from ziglang, so go by way of the listing, and keep it."""
    name, flags = gpu_module(source, variant)
    listing, code_object = f"{name}.s", f"{name}.hsaco"
    device = ["-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", f"--offload-arch={target}"]
    no_sdk = ["-nogpulib", "-nogpuinc", "-mcode-object-version=5", "-fuse-cuid=none"]
    # Dual-issue pairs have corrupted results on some RDNA3 chips (ROCm/aotriton#183); emulation cannot tell.
    single_issue = ["-mllvm", "-amdgpu-enable-vopd=0"]
    commands = [
        ["clang", *device, *no_sdk, *single_issue, *flags, "-S", str(source), "-o", listing],
        ["clang", "--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "-c", listing, "-o", "kernels.o"],
        ["ld.lld", "-shared", "--no-undefined", "kernels.o", "-o", code_object],
    ]
    return Job(output / target, name, [source], commands, [listing, code_object])


def ptx_job(source: Path, output: Path, variant: Sequence[str]) -> Job:
    """The PTX version is pinned, or clang would take it from any CUDA toolkit that it finds."""
    name, flags = gpu_module(source, variant)
    product = f"{name}.ptx"
    device = ["-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_80", "--cuda-path=/nonexistent"]
    no_sdk = ["-nocudainc", "-nocudalib", "-Xclang", "-target-feature", "-Xclang", "+ptx80"]
    command = ["clang", *device, *no_sdk, *flags, "-S", str(source), "-o", product]
    return Job(output / "ptx", name, [source], [command], [product])


def library_job(folder: str, name: str, level: str, output: Path, system: str = OWN_SYSTEM) -> Job:
    """The sources in `folder`, as a shared library for processors of this `level`."""
    sources, machine = sorted((SOURCES / folder).glob("*.cpp")), _machine(system)
    place, product = (WINDOWS, f"{name}.dll") if system == WINDOWS else ("cpu", f"{name}.so")
    abi = {WINDOWS: "-gnu", "linux": "-gnu.2.17"}.get(system, "")
    target = ["-target", f"{machine}-{system}{abi}", f"-mcpu={CPU_MODELS[machine][level]}"]
    library = ["-shared", "-fPIC", "-s", "-fno-rtti", "-fno-math-errno", "-fvisibility=hidden"]
    command = ["cc", *target, *library, *COMMON_FLAGS, *map(str, sources), "-o", product]
    return Job(output / place, name, sources, [command], [product])


def host_job(output: Path, system: str = OWN_SYSTEM) -> Job:
    """The small library that every back end needs."""
    return library_job("host", "host", "portable", output, system)


def best_cpu_job(output: Path) -> Job:
    if not (host := host_job(output)).is_current():
        host.run()
    ask = ctypes.CDLL(str(host.folder / host.products[0])).runnable_builds
    ask.restype = ctypes.c_char_p
    level = ask().decode().split()[0]
    return library_job("cpu", level, level, output)


def _machine(system: str) -> str:
    if system == WINDOWS:
        return "x86_64"
    machine = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
    if machine not in CPU_MODELS:
        raise BuildError(f"there are no CPU kernels for {machine}, only for {' and '.join(CPU_MODELS)}")
    return machine


def amd_chips(devices: Path = AMD_DEVICES) -> list[str]:
    """This machine's own, which the driver numbers: 110501 is gfx1151."""
    present = set()
    for properties in devices.glob("*/properties"):
        with suppress(OSError):  # a container may see a device that it may not read
            for major, minor, step in re.findall(
                r"gfx_target_version (\d+)(\d\d)(\d\d)", properties.read_text()
            ):
                present.add(f"gfx{major}{int(minor):x}{int(step):x}")
    return [target for target in ALL_TARGETS if target in (present or _chips_behind_windows())]


@cache
def _chips_behind_windows() -> list[str]:
    """Windows's driver, also under WSL2, names a chip only to a HIP runtime. Else they are the usual."""
    script = "from hipfire_cli.backends.hip_runtime import chips_behind_windows as chips; print(*chips())"
    named = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, errors="replace"
    ).stdout.split()
    return AMD_TARGETS if "unknown" in named else named


def local_gpus(devices: Path = AMD_DEVICES) -> list[str]:
    return ["ptx"] * any(path.exists() for path in NVIDIA_DEVICES) + amd_chips(devices)


def usual_targets(devices: Path = AMD_DEVICES) -> list[str]:
    return list(dict.fromkeys(["cpu", "ptx", *AMD_TARGETS, *amd_chips(devices)]))


def jobs_for(target: str, output: Path) -> list[Job]:
    """`target` may also be one of GROUPS."""
    if target in GROUPS:
        members = {"local": local_gpus(), "usual": usual_targets(), "all": ALL_TARGETS, "none": []}[target]
        own = [host_job(output), best_cpu_job(output)] if target == "local" else []
        return own + [job for member in members for job in jobs_for(member, output)]
    if target not in (known := [*GROUPS, *ALL_TARGETS, WINDOWS]):
        raise BuildError(f"unknown target {target}: use any of {', '.join(known)}")
    if target in ("cpu", WINDOWS):
        system = OWN_SYSTEM if target == "cpu" else WINDOWS
        levels = CPU_MODELS[_machine(system)]
        return [
            host_job(output, system),
            *(library_job("cpu", each, each, output, system) for each in levels),
        ]
    sources = sorted((SOURCES / "gpu").glob("*.hip"))
    modules = [(source, variant) for source in sources for variant in variants_of(source)]
    if target == "ptx":
        return [ptx_job(source, output, variant) for source, variant in modules]
    return [amd_job(source, target, output, variant) for source, variant in modules]


def build(
    targets: Sequence[str], output: Path = OUTPUT, progress: Callable[[int, int], None] = lambda *_: None
) -> list[Path]:
    """Returns the targets' products. `progress` gets the count of files compiled, and of all that must be."""
    jobs = {job.stamp: job for target in targets for job in jobs_for(target, output)}.values()
    stale = [job for job in jobs if not job.is_current()]
    if stale:
        progress(0, len(stale))
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for done, finished in enumerate(as_completed([pool.submit(job.run) for job in stale]), 1):
            finished.result()
            progress(done, len(stale))
    finally:
        pool.shutdown(cancel_futures=True)
    remove_outdated(output)
    output.mkdir(exist_ok=True)
    header = shutil.copyfile(SOURCES / "arguments.h", output / "arguments.h")
    return [header, *(job.folder / product for job in jobs for product in job.products)]


def remove_outdated(output: Path) -> None:
    """Kernels from older sources, or from a source that is gone, must not stay behind to be loaded."""
    for folder in filter(Path.exists, (output / target for target in (*ALL_TARGETS, WINDOWS))):
        jobs = jobs_for(folder.name, output)
        current = {job.name for job in jobs if job.is_current()}
        # A GPU needs all of its modules, and the CPU only one of its builds.
        if folder.name not in ("cpu", WINDOWS) and len(current) < len(jobs):
            shutil.rmtree(folder)
        for path in folder.glob("*.*"):
            if path.stem not in current:
                path.unlink()


def main() -> None:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    groups = "; ".join(f"{name} is {meaning}" for name, meaning in GROUPS.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="*", default=["usual"], help=f"{', '.join(ALL_TARGETS)}, {WINDOWS}; {groups}"
    )
    targets = parser.parse_args().targets
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress("Compiling kernels", *columns, console=Console(stderr=True))
    task = bar.add_task("")

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        build(targets, progress=show)
    except BuildError as error:
        sys.exit(str(error))
    finally:
        if bar.live.is_started:
            bar.stop()


if __name__ == "__main__":
    main()

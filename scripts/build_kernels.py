"""Compile the kernels with ziglang's clang: AMD code objects, NVIDIA PTX and the CPU libraries.

Each product is rebuilt only when its source, the headers that it includes, or its flags change.
"""

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "kernels"
MATRIX_HEADER = SOURCES / "gpu" / "widening.h"
OUTPUT = ROOT / "hipfire_cli" / "_kernels"

AMD_TARGETS = ["gfx1151", "gfx1201", "gfx1100"]
# Built for a release, on request, or when this machine has the chip.
OTHER_AMD_TARGETS = ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153", "gfx1200"]
ALL_TARGETS = ["cpu", "ptx", *AMD_TARGETS, *OTHER_AMD_TARGETS]
AMD_DEVICES = Path("/sys/class/kfd/kfd/topology/nodes")
CPU_MODELS = {
    "x86_64": {
        "portable": "x86_64",
        "avx2": "x86_64_v3",
        "avx512vnni": "x86_64_v4+avx512vnni",
    },
    "aarch64": {"portable": "generic", "neon": "generic+dotprod"},
}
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

    def run(self) -> bool:
        """Build if stale, and say whether it was."""
        if self.is_current():
            return False
        fingerprint = self.fingerprint()
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            for command in self.commands:
                done = subprocess.run([*ZIG, *command], cwd=work, capture_output=True, text=True)
                if done.returncode:
                    raise BuildError(f"{self.folder.name}/{self.name} did not compile:\n{done.stderr}")
            for product in self.products:
                Path(work, product).replace(self.folder / product)
        self.stamp.write_text(fingerprint)
        return True


def with_headers(sources: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        if (path := pending.pop().resolve()) not in found:
            found.add(path)
            pending += [path.parent / name for name in re.findall(r'#include "(.+)"', path.read_text())]
    return found


def gpu_module(source: Path, slim: bool) -> tuple[str, list[str]]:
    """Its name and flags. arguments.h says what a slim one is."""
    return (f"{source.stem}_slim", [*COMMON_FLAGS, "-DSLIM"]) if slim else (source.stem, COMMON_FLAGS)


def amd_job(source: Path, target: str, output: Path, slim: bool = False) -> Job:
    """clang cannot spawn its linker from ziglang, so go by way of the listing, and keep it."""
    name, flags = gpu_module(source, slim)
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


def ptx_job(source: Path, output: Path, slim: bool) -> Job:
    """The PTX version is pinned, or clang would take it from any CUDA toolkit that it finds."""
    name, flags = gpu_module(source, slim)
    product = f"{name}.ptx"
    device = ["-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_80", "--cuda-path=/nonexistent"]
    no_sdk = ["-nocudainc", "-nocudalib", "-Xclang", "-target-feature", "-Xclang", "+ptx80"]
    command = ["clang", *device, *no_sdk, *flags, "-S", str(source), "-o", product]
    return Job(output / "ptx", name, [source], [command], [product])


def cpu_job(level: str, machine: str, output: Path) -> Job:
    sources, product = sorted((SOURCES / "cpu").glob("*.cpp")), f"{level}.so"
    system = "macos" if sys.platform == "darwin" else "linux-gnu.2.17"
    target = ["-target", f"{machine}-{system}", f"-mcpu={CPU_MODELS[machine][level]}"]
    library = ["-shared", "-fPIC", "-s", "-fno-rtti", "-fno-math-errno", "-fvisibility=hidden"]
    command = ["cc", *target, *library, *COMMON_FLAGS, *map(str, sources), "-o", product]
    return Job(output / "cpu", level, sources, [command], [product])


def host_machine() -> str:
    machine = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
    if machine not in CPU_MODELS:
        raise BuildError(f"there are no CPU kernels for {machine}, only for {' and '.join(CPU_MODELS)}")
    return machine


def everyday_targets(devices: Path = AMD_DEVICES) -> list[str]:
    """The usual targets and this machine's own AMD chips, which the driver numbers: 110501 is gfx1151."""
    present = set()
    for properties in devices.glob("*/properties"):
        with suppress(OSError):  # a container may see a device that it may not read
            for major, minor, step in re.findall(
                r"gfx_target_version (\d+)(\d\d)(\d\d)", properties.read_text()
            ):
                present.add(f"gfx{major}{int(minor):x}{int(step):x}")
    return [target for target in ALL_TARGETS if target in present or target not in OTHER_AMD_TARGETS]


def jobs_for(target: str, output: Path) -> list[Job]:
    if target not in ALL_TARGETS:
        raise BuildError(f"unknown target {target}: use all, or any of {', '.join(ALL_TARGETS)}")
    if target == "cpu":
        return [cpu_job(level, host_machine(), output) for level in CPU_MODELS[host_machine()]]
    modules = [(source, False) for source in sorted((SOURCES / "gpu").glob("*.hip"))]
    modules += [(source, True) for source, _ in modules if MATRIX_HEADER in with_headers([source])]
    if target == "ptx":
        return [ptx_job(source, output, slim) for source, slim in modules]
    return [amd_job(source, target, output, slim) for source, slim in modules]


def build(targets: Sequence[str] = (), output: Path = OUTPUT) -> int:
    """Returns how many products were compiled."""
    jobs = [job for target in targets or everyday_targets() for job in jobs_for(target, output)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = sum(pool.map(Job.run, jobs))
    # A renamed source must not leave its old kernels behind to be loaded.
    names = {(job.folder, job.name) for job in jobs}
    for folder in {job.folder for job in jobs}:
        for path in folder.iterdir():
            if path.is_file() and (folder, path.stem) not in names:
                path.unlink()
    # Nor may a target that was once built on request stay behind with older arguments.
    for target in OTHER_AMD_TARGETS:
        if (output / target).exists() and not all(job.is_current() for job in jobs_for(target, output)):
            shutil.rmtree(output / target)
    shutil.copyfile(SOURCES / "arguments.h", output / "arguments.h")
    return compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"all, or any of {', '.join(ALL_TARGETS)}")
    targets = parser.parse_args().targets
    try:
        compiled = build(ALL_TARGETS if "all" in targets else targets)
    except BuildError as error:
        sys.exit(str(error))
    if compiled:
        print(f"Compiled {compiled} kernel files.", file=sys.stderr)


if __name__ == "__main__":
    main()

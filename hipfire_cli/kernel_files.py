"""The compiled kernels on disk, and the constants of the header that they were compiled with."""

import ctypes
import re
import sys
from functools import cache
from pathlib import Path

from hipfire_cli.errors import DeviceError

FOLDER = Path(__file__).parent / "_kernels"
CPU_FOLDER, _LIBRARY = ("windows", ".dll") if sys.platform == "win32" else ("cpu", ".so")
_CHECKOUT = Path(__file__).parents[1]
_SOURCE_HEADER = _CHECKOUT / "kernels" / "arguments.h"
_BUILT_HEADER = FOLDER / "arguments.h"

# A checkout that has not been built yet can still say so.
HEADER = re.sub(r"//.*", "", (_BUILT_HEADER if _BUILT_HEADER.exists() else _SOURCE_HEADER).read_text("utf-8"))
CONSTANTS = {name: int(value) for name, value in re.findall(r"constexpr int (\w+) = (\d+);", HEADER)}


def built_targets() -> list[str]:
    return sorted(path.name for path in FOLDER.glob("*") if path.is_dir())


def how_to_build(target: str) -> str:
    if sys.platform == "win32":
        return f'set HIPFIRE_BUILD_TARGETS to "local {target}", and run `pip install .` in a clone of hipfire'
    if _SOURCE_HEADER.exists():
        return f"run `make kernels TARGETS={target}` in {_CHECKOUT}"
    return f'run `make install TARGETS="local {target}"` in a clone of hipfire'


def kernel_file(target: str, name: str) -> Path:
    if not (path := FOLDER / target / name).exists():
        raise DeviceError(f"the compiled kernels are missing ({path}): {how_to_build(target)}")
    return path


def has_library(name: str) -> bool:
    return (FOLDER / CPU_FOLDER / (name + _LIBRARY)).exists()


def load_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(kernel_file(CPU_FOLDER, name + _LIBRARY)))


@cache
def host_library() -> ctypes.CDLL:
    """The native code in kernels/host, which every back end uses."""
    library = load_library("host")
    library.runnable_builds.restype = ctypes.c_char_p
    return library

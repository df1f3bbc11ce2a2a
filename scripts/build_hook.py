"""Hatch's build step: compile the kernels, and put them and the model cards into the wheel."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHIPPED_SUFFIXES = {".hsaco", ".ptx", ".so", ".h"}


class KernelBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        kernels = runpy.run_path(str(root / "scripts" / "build_kernels.py"))
        kernels["build"]()
        if version == "editable":
            return
        shipped = [path for path in kernels["OUTPUT"].rglob("*") if path.suffix in SHIPPED_SUFFIXES]
        build_data["force_include"] |= {str(path): str(path.relative_to(root)) for path in shipped}
        build_data["force_include"][str(root / "models")] = "hipfire_cli/_models"
        # The CPU library is loaded through ctypes, so it depends on the platform but not on Python's version.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

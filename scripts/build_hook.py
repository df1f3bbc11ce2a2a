"""Hatch's build step: compile the kernels, and put them and the model cards into the wheel."""

import os
import runpy
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TARGETS = os.environ.get("HIPFIRE_BUILD_TARGETS", "").replace(",", " ").split() or ["usual"]
FOR_WINDOWS = sys.platform == "win32" or "windows" in TARGETS
SHIPPED_SUFFIXES = {".hsaco", ".ptx", ".h", ".dll" if FOR_WINDOWS else ".so"}


class KernelBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        """The compiler is a large download, so it is fetched only if there is something to compile."""
        return [] if TARGETS == ["none"] else list(self.metadata.core.optional_dependencies["kernels"])

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" and TARGETS == ["none"]:
            return
        root = Path(self.root)
        kernels = runpy.run_path(str(root / "scripts" / "build_kernels.py"))
        products = kernels["build"](TARGETS)
        if version == "editable":
            return
        shipped = [path for path in products if path.suffix in SHIPPED_SUFFIXES]
        build_data["force_include"] |= {str(path): str(path.relative_to(root)) for path in shipped}
        build_data["force_include"][str(root / "models")] = "hipfire_cli/_models"
        # The CPU library is loaded through ctypes, so it depends on the platform but not on Python's version.
        build_data["pure_python"] = False
        platform = "win_amd64" if FOR_WINDOWS else sysconfig.get_platform()
        build_data["tag"] = "py3-none-" + platform.replace("-", "_").replace(".", "_")

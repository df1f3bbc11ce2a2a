"""Where the build puts the compiled kernels."""

from pathlib import Path

from hipfire_cli.errors import DeviceError

FOLDER = Path(__file__).parents[1] / "_kernels"


def built_targets() -> list[str]:
    return sorted(path.name for path in FOLDER.glob("*") if path.is_dir())


def artifact(*parts: str) -> Path:
    path = FOLDER.joinpath(*parts)
    if not path.exists():
        raise DeviceError(
            f"the compiled kernels are missing ({path}); install hipfire again, or run `make kernels`"
        )
    return path

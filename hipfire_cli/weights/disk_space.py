"""Disk space: how much a model's files take, and whether there is room for more."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import format_size


def disk_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in set(map(Path.resolve, paths)) if path.exists())


def require_space(folder: Path, size: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise ModelError(
            f"{folder} has {format_size(free)} free, but the model needs {format_size(size)}. "
            "`hipfire list` and `hipfire rm` help to make room"
        )

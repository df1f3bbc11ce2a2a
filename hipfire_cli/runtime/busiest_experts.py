"""The file of how often a model's experts were chosen, from which its expert cache starts the next time.

It is JSON, with the `format` and each layer's `uses`. Only speed depends on it, so a bad one is ignored.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from hipfire_cli.ops.disk_tier import AnyCache
from hipfire_cli.ops.expert_cache import Counts
from hipfire_cli.system.files import replacing

FORMAT = 1
_KEPT_USES = 1 << 16  # in a layer, so that a few thousand new tokens outweigh the past
_MOST_BYTES = 16 << 20


class BusiestExperts:
    def __init__(self, path: Path, caches: Sequence[AnyCache]) -> None:
        self._path, self._caches = path, caches

    def load(self) -> None:
        """Fills the caches."""
        for cache in self._caches:
            cache.start_from(read_uses(self._path, cache.experts))

    def save(self) -> None:
        uses = {name: own for cache in self._caches for name, own in cache.uses().items()}
        if any(own.any() for own in uses.values()):
            write_uses(self._path, uses)


def read_uses(path: Path, experts: int) -> dict[str, Counts]:
    """Each layer's counts of its experts. There are none unless the file is sound."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return {}
        content = json.loads(path.read_bytes())
        uses = {name: np.array(own) for name, own in content["uses"].items()}
        if content["format"] == FORMAT and all(
            own.shape == (experts,) and own.dtype.kind == "i" and 0 <= own.min() <= own.max() <= _KEPT_USES
            for own in uses.values()
        ):
            return {name: own.astype(np.int32) for name, own in uses.items()}
    return {}


def write_uses(path: Path, uses: dict[str, Counts]) -> None:
    kept = {
        name: np.ceil(own * min(_KEPT_USES / max(own.sum(dtype=np.int64), 1), 1)).astype(int).tolist()
        for name, own in uses.items()
    }
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, 0o600) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "uses": kept}), encoding="utf-8")

"""The naming conventions of GGUF files, by which a listing is sorted into models, sidecars and the rest.

Uploads get renamed, so files are matched by pattern.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from hipfire_cli.hub.cards import QUANT
from hipfire_cli.weights.gguf_file import shard_paths

DEFAULT_QUANT = "Q8_0"
SIDECAR_QUANT = "mtp"  # `owner/repo:mtp` is its sidecar alone

_SIDECAR = re.compile(r"(^|/)mtp[-_/]", re.IGNORECASE)
_SHARED = re.compile(r"[-_.]shared(?=[-_.])", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"(^|/)(dflash|dspark|eagle3)(-|$)", re.IGNORECASE)


def model_names(names: Iterable[str], quant: str | None = None) -> list[str]:
    """The first shard of each model that is of `quant`, best first. One such as `dflash` picks drafters."""
    drafters = names_a_drafter(quant or "")
    return _best_first(
        name
        for name in _first_shards(names)
        if not (_SIDECAR.search(name) or _NOT_A_MODEL.search(name)) and names_a_drafter(name) == drafters
        if quant is None or has_quant(name, quant)
    )


def names_a_drafter(name: str) -> bool:
    return _DRAFTER.search(name) is not None


def drafter_names(names: Iterable[str]) -> list[str]:
    """The EAGLE-3, DFlash and DSpark files that lie beside a model."""
    return _best_first(filter(names_a_drafter, _first_shards(names)))


def sidecar_names(names: Iterable[str]) -> list[str]:
    """Best first. A shared one lacks the embedding and output matrix, which are read from the model."""
    found = _best_first(name for name in _first_shards(names) if _SIDECAR.search(name))
    return sorted(found, key=lambda name: (not has_quant(name, DEFAULT_QUANT), not _SHARED.search(name)))


def unshared_name(name: str) -> str:
    """The name of the sidecar that a shared one is a part of."""
    return _SHARED.sub("", name)


def shard_names(name: str) -> list[str]:
    return [path.as_posix() for path in shard_paths(Path(name))]


def has_quant(name: str, quant: str) -> bool:
    """Whether a name has that quant. `Q4_K` does not match `Q4_K_M`, nor `F16` match `BF16`."""
    return re.search(rf"(^|[-_./]){re.escape(quant)}($|[-./])", name, re.IGNORECASE) is not None


def quant_label(name: str, among: Collection[str]) -> str:
    """What follows `owner/repo:` to pick the model `name`: its quantisation, if that is enough."""
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", Path(name).name, flags=re.IGNORECASE)
    quants: list[str] = re.findall(rf"(?:^|[-_.])({QUANT})(?=$|[-.])", stem, re.IGNORECASE)
    return next((quant for quant in quants[::-1] if model_names(among, quant)[:1] == [name]), stem)


def _first_shards(names: Iterable[str]) -> set[str]:
    return {shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}


def _best_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (not has_quant(name, DEFAULT_QUANT), len(name), name))

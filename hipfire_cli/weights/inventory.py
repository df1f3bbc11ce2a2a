"""The models on this machine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.weights import checkpoint
from hipfire_cli.weights.cards import Source
from hipfire_cli.weights.convert import FORMAT_VERSION_KEY, converted_path, is_converted
from hipfire_cli.weights.file_names import (
    DEFAULT_QUANT,
    model_names,
    quant_label,
    shard_names,
    sidecar_names,
)
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.hub_cache import HubCache, cached_repositories
from hipfire_cli.weights.names import card_of
from hipfire_cli.weights.repository import Repository


@dataclass(frozen=True)
class Stored:
    """One model. `cached` has its files in every revision, and `converted` those under hipfire's home."""

    repository: str
    quant: str
    path: Path | None  # None until it is complete
    cached: list[Path]
    sidecars: list[Path]  # the repository's other models share them
    converted: list[Path]

    @property
    def name(self) -> str:
        card = card_of(self.repository)
        if card and (card.source.quant or DEFAULT_QUANT).lower() == self.quant.lower():
            return card.name
        return f"{card.name if card else self.repository}:{self.quant}"

    @property
    def size(self) -> int:
        return disk_size([*self.cached, *self.sidecars, *self.converted])

    @property
    def removable(self) -> bool:
        """Whether hipfire wrote any of it."""
        return bool(self.converted) or any(map(HubCache(self.repository).owns, self.cached))


def stored_models(home: Path) -> list[Stored]:
    """Every GGUF in the Hugging Face cache, whoever fetched it, and every conversion."""
    converted = (
        f"{path.parent.name}/{path.stem.rpartition('-')[0]}"
        for path in converted_path(home, "_").parent.glob("*/*")
    )
    found = [model for name in {*cached_repositories(), *converted} for model in stored_in(name, home)]
    return sorted(found, key=lambda model: model.name.lower())


def disk_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in set(map(Path.resolve, paths)) if path.exists())


def stored_in(repository: str, home: Path) -> Iterator[Stored]:
    cache = HubCache(repository)
    copies = cache.copies()

    def paths(names: Iterable[str]) -> list[Path]:
        return [path for name in names for path in copies.get(name, ())]

    sidecars = paths(shard for name in sidecar_names(copies) for shard in shard_names(name))
    for name in model_names(copies):
        quant = quant_label(name, copies)
        path = Repository(Source(repository=repository, quant=quant), home).ready()
        yield Stored(repository, quant, path, paths(shard_names(name)), sidecars, [])

    target = converted_path(home, repository)
    converted = [path for path in (target, target.with_suffix(".partial")) if _is_conversion(path)]
    weights = [name for name in copies if name.endswith(".safetensors")]
    source = paths((*checkpoint.DESCRIPTION_FILES, checkpoint.TEMPLATE_FILE, *weights))
    if converted or any(map(cache.owns, source)):
        yield Stored(
            repository, DEFAULT_QUANT, target if is_converted(target) else None, source, [], converted
        )


def _is_conversion(path: Path) -> bool:
    """Of any release, whole or not. A model that the user put in its place is not one."""
    try:
        return FORMAT_VERSION_KEY in open_gguf(path).metadata
    except ModelError:
        return path.is_file()

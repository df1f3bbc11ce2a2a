"""The models stored on this machine: listing them, and deleting those that hipfire downloaded."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from hipfire_cli.errors import ModelError
from hipfire_cli.files import disk_size, exclusive
from hipfire_cli.hub.cards import ModelSource, card_of, parse_name, unknown_name
from hipfire_cli.hub.file_names import (
    DEFAULT_QUANT,
    has_quant,
    model_names,
    quant_label,
    shard_names,
    sidecar_names,
)
from hipfire_cli.hub.hf_cache import HubCache, cached_repositories
from hipfire_cli.hub.repository import Repository
from hipfire_cli.weights import hf_checkpoint
from hipfire_cli.weights.convert import FORMAT_VERSION_KEY, conversion_files, converted_path, is_converted
from hipfire_cli.weights.gguf_file import open_gguf


@dataclass(frozen=True)
class StoredModel:
    """A model on disk. `cached` has its files in every revision, `converted` those in hipfire's home."""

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


def stored_models(home: Path) -> list[StoredModel]:
    """Every GGUF in the Hugging Face cache, whoever fetched it, and every conversion."""
    converted = (
        f"{path.parent.name}/{path.stem.rpartition('-')[0]}"
        for path in converted_path(home, "_").parent.glob("*/*")
    )
    found = [model for name in {*cached_repositories(), *converted} for model in stored_in(name, home)]
    return sorted(found, key=lambda model: model.name.lower())


def stored_in(repository: str, home: Path) -> Iterator[StoredModel]:
    cache = HubCache(repository)
    copies = cache.copies()

    def paths(names: Iterable[str]) -> list[Path]:
        return [path for name in names for path in copies.get(name, ())]

    sidecars = paths(shard for name in sidecar_names(copies) for shard in shard_names(name))
    for name in model_names(copies):
        quant = quant_label(name, copies)
        path = Repository(ModelSource(repository=repository, quant=quant), home).ready()
        yield StoredModel(repository, quant, path, paths(shard_names(name)), sidecars, [])

    target = converted_path(home, repository)
    converted = [path for path in conversion_files(target) if _is_conversion(path)]
    weights = [name for name in copies if name.endswith(".safetensors")]
    source = paths((*hf_checkpoint.DESCRIPTION_FILES, hf_checkpoint.TEMPLATE_FILE, *weights))
    if converted or any(map(cache.owns, source)):
        yield StoredModel(
            repository, DEFAULT_QUANT, target if is_converted(target) else None, source, [], converted
        )


def _is_conversion(path: Path) -> bool:
    """Whether any release of hipfire wrote it, whole or not. The user may have put a model there."""
    try:
        return FORMAT_VERSION_KEY in open_gguf(path).metadata
    except ModelError:
        return path.is_file()


def find_removable(name: str, home: Path) -> StoredModel:
    named = parse_name(name)
    if not named:
        raise unknown_name(name)
    source = named.source
    if not source.repository:
        raise ModelError(f"{name} is built in, and cannot be removed")
    here = list(stored_in(source.repository, home))
    for quant in (source.quant, *source.former_quants):
        exact = [model for model in here if quant is None or model.quant.lower() == quant.lower()]
        matching = exact or [model for model in here if has_quant(model.quant, quant or "")]
        if len(matching) > 1:
            raise ModelError(f"{name} could be {' or '.join(model.name for model in matching)}. Name one")
        for model in matching:
            if not model.removable:
                raise ModelError(f"hipfire has no record of downloading {name}. {how_to_clear(model)}")
            return model
    raise ModelError(f"{name} is not downloaded. `hipfire list` shows what is")


def remove_model(model: StoredModel) -> tuple[int, int]:
    """Returns the bytes freed and the bytes kept. A sidecar goes with its repository's last model."""
    cache = HubCache(model.repository)

    def refuse() -> NoReturn:
        raise ModelError(f"{model.repository} is being downloaded or converted. Stop that first, or wait")

    with ExitStack() as locks:
        if model.cached:
            locks.enter_context(cache.locked(refuse))
        if model.converted:
            locks.enter_context(exclusive(model.converted[0].with_suffix(".lock"), refuse))
        freed = disk_size(model.converted)
        for path in model.converted:
            path.unlink(missing_ok=True)
        if model.cached:
            freed += cache.delete(model.cached)
            freed += cache.delete([] if model_names(cache.copies()) else model.sidecars)
    return freed, disk_size(model.cached)


def how_to_clear(model: StoredModel) -> str:
    return f"`hf cache rm model/{model.repository}` deletes that whole repository from the cache"

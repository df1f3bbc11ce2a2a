"""The models stored on this machine: listing them, and deleting those that hipfire downloaded."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MAIN, MODELS_FOLDER, ModelSource, card_of, cards, parse_name, unknown_name
from hipfire_cli.hub.file_names import (
    DEFAULT_QUANT,
    SIDECAR_QUANT,
    drafter_names,
    has_quant,
    model_names,
    names_a_drafter,
    quant_label,
    shard_names,
    sidecar_names,
)
from hipfire_cli.hub.hf_cache import HubCache, cached_repositories
from hipfire_cli.hub.lent_sidecars import lender_to
from hipfire_cli.hub.repository import Repository, conversion_of, pinned_name
from hipfire_cli.system import files
from hipfire_cli.system.files import disk_size, exclusive
from hipfire_cli.weights import hf_checkpoint
from hipfire_cli.weights.checksum import record_path
from hipfire_cli.weights.convert import (
    FORMAT_VERSION_KEY,
    TOWER_PREFIX,
    conversion_files,
    converted_path,
    is_converted,
    tower_path,
)
from hipfire_cli.weights.draft_checkpoint import holds_drafter
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.gguf_header import TruncatedError, read_file
from hipfire_cli.weights.requantize import LEVELS, StoredOverlay, overlay_lock, stored_overlays
from hipfire_cli.weights.tower_file import names_a_tower

_CONVERSION = re.compile(
    rf"\.?({TOWER_PREFIX})?(?P<name>[^@]+)(@(?P<revision>.+))?-{DEFAULT_QUANT}\.(gguf|partial).*"
)


@dataclass(frozen=True)
class StoredModel:
    """A model on disk. `cached` has its files in every commit, `converted` those in hipfire's home."""

    repository: str
    revision: str
    quant: str
    path: Path | None  # None until it is complete
    cached: list[Path]
    sidecars: list[Path]  # the repository's other models share them
    converted: list[Path]
    borrowed: Sequence[Path] = ()  # the sidecars that another repository lends to it
    towers: Sequence[Path] = ()  # shared like its sidecars

    @property
    def name(self) -> str:
        if self.revision != MAIN:
            return f"{pinned_name(self.repository, self.revision)}:{self.quant}"
        card = card_of(self.repository) if self.quant != SIDECAR_QUANT else None
        if card and (card.source.quant or DEFAULT_QUANT).lower() == self.quant.lower():
            return card.name
        return f"{card.name if card else self.repository}:{self.quant}"

    @property
    def size(self) -> int:
        return disk_size([*self.cached, *self.sidecars, *self.converted, *self.borrowed, *self.towers])

    @property
    def removable(self) -> bool:
        """Whether hipfire wrote any of it."""
        return bool(self.converted) or any(map(HubCache(self.repository).owns, self.cached))

    def short_sidecar(self) -> TruncatedError | None:
        """The model would run without it, but the download is not whole."""
        for path in *self.sidecars, *self.borrowed:
            try:
                read_file(path)
            except TruncatedError as error:
                return error
            except ModelError:
                continue
        return None


def stored_models(home: Path) -> list[StoredModel]:
    """Every GGUF in the Hugging Face cache, whoever fetched it, and every conversion."""
    converted = (repository for repository, _ in _conversions(home))
    found = [model for name in {*cached_repositories(), *converted} for model in stored_in(name, home)]
    return sorted(found, key=lambda model: model.name.lower())


def stored_in(repository: str, home: Path) -> Iterator[StoredModel]:
    converted = {revision for name, revision in _conversions(home) if name == repository}
    for revision in sorted(HubCache(repository).revisions() | converted):
        yield from _stored_for(repository, revision, home)


def _conversions(home: Path) -> Iterator[tuple[str, str]]:
    """The repository and revision of each."""
    for path in converted_path(home, "_").parent.glob("*/*"):
        if match := _CONVERSION.fullmatch(path.name):
            yield f"{path.parent.name}/{match['name']}", unquote(match["revision"] or MAIN)


def _stored_for(repository: str, revision: str, home: Path) -> Iterator[StoredModel]:
    cache = HubCache(repository)
    copies = cache.copies(revision)

    def paths(names: Iterable[str]) -> list[Path]:
        return [path for name in names for path in copies.get(name, ())]

    sidecars, lender = _sidecars_in(copies), lender_to(repository, home)
    lent = _sidecars_in(HubCache(lender).copies(MAIN)) if lender and not sidecars else []
    towers = paths(filter(names_a_tower, copies))
    for name in *model_names(copies), *drafter_names(copies):
        quant = quant_label(name, copies)
        path = Repository(ModelSource(repository=repository, quant=quant, revision=revision), home).ready()
        own, borrowed, seeing = ([], [], []) if names_a_drafter(name) else (sidecars, lent, towers)
        yield StoredModel(
            repository, revision, quant, path, paths(shard_names(name)), own, [], borrowed, seeing
        )
    if any(map(cache.owns, sidecars)) and not _uses_sidecars(repository, revision, home):
        source = ModelSource(repository=repository, quant=SIDECAR_QUANT, revision=revision)
        yield StoredModel(
            repository, revision, SIDECAR_QUANT, Repository(source, home).ready(), sidecars, [], []
        )

    target = conversion_of(repository, revision, home)
    converted = [path for path in conversion_files(target) if _is_conversion(path)]
    weights = [name for name in copies if name.endswith(".safetensors")]
    checkpoint = paths((*hf_checkpoint.DESCRIPTION_FILES, *hf_checkpoint.OPTIONAL_FILES, *weights))
    if any(holds_drafter(config.parent) for config in paths([hf_checkpoint.CONFIG_FILE])):
        path = Repository(
            ModelSource(repository=repository, quant=DEFAULT_QUANT, revision=revision), home
        ).ready()
        yield StoredModel(repository, revision, DEFAULT_QUANT, path, checkpoint, [], [])
    elif converted or any(map(cache.owns, checkpoint)):
        path = target if is_converted(target) else None
        yield StoredModel(repository, revision, DEFAULT_QUANT, path, checkpoint, [], converted)


def _sidecars_in(copies: dict[str, list[Path]]) -> list[Path]:
    shards = (shard for name in sidecar_names(copies) for shard in shard_names(name))
    return [path for shard in shards for path in copies.get(shard, ())]


def _uses_sidecars(repository: str, revision: str, home: Path) -> bool:
    """Whether the cache holds a model of this repository, or one that it lends its sidecar to."""
    if model_names(HubCache(repository).copies(revision)):
        return True
    borrowers = (name for name in cached_repositories() if lender_to(name, home) == repository)
    stored = (HubCache(name).copies() for name in borrowers)
    return revision == MAIN and any(model_names(copies) and not sidecar_names(copies) for copies in stored)


def _is_lent_to_a_file(repository: str, home: Path) -> bool:
    return any(card.source.file and card.source.sidecar == repository for card in cards(home).values())


def _is_conversion(path: Path) -> bool:
    """Whether any release of hipfire wrote it, whole or not. The user may have put a model there."""
    try:
        return FORMAT_VERSION_KEY in open_gguf(path).metadata
    except ModelError:
        return path.is_file()


def find_removable(name: str, home: Path) -> StoredModel:
    named = parse_name(name, home)
    if not named:
        raise unknown_name(name, home)
    source = named.source
    if not source.repository:
        kind = "your own file" if source.file and Path(source.file).is_absolute() else "built in"
        raise ModelError(f"{name} is {kind}, and cannot be removed")
    here = [model for model in stored_in(source.repository, home) if model.revision == source.revision]
    if source.path:
        path = Repository(source, home).ready()
        here = [model for model in here if path and model.path == path]
    for quant in (source.quant, *source.former_quants):
        exact = [model for model in here if quant is None or model.quant.lower() == quant.lower()]
        matching = exact or [model for model in here if has_quant(model.quant, quant or "")]
        if len(matching) > 1:
            raise ModelError(f"{name} could be {' or '.join(model.name for model in matching)}. Name one")
        for model in matching:
            if not model.removable:
                raise ModelError(f"hipfire has no record of downloading {name}. {how_to_clear(model)}")
            return model
    if source.quant == SIDECAR_QUANT and sidecar_names(HubCache(source.repository).copies(source.revision)):
        raise ModelError(f"{name} goes with the last model that uses it, if hipfire downloaded it")
    raise ModelError(f"{name} is not downloaded. `hipfire list` shows what is")


def remove_model(model: StoredModel, home: Path) -> tuple[int, int]:
    """Returns the bytes freed and the bytes kept. A sidecar or tower goes with the last model to use it."""
    cache, revision, unwanted = HubCache(model.repository), model.revision, []
    lender = lender_to(model.repository, home) if model.borrowed else None

    def refuse() -> NoReturn:
        raise ModelError(f"{model.repository} is being downloaded or converted. Stop that first, or wait")

    def delete_if_unused(sidecars: Sequence[Path], repository: str, revision: str) -> int:
        if _uses_sidecars(repository, revision, home) or _is_lent_to_a_file(repository, home):
            return 0
        return HubCache(repository).delete(HubCache(repository).release(sidecars, revision))

    with ExitStack() as locks:
        if model.cached:
            locks.enter_context(cache.locked(refuse))
        if model.converted:
            lock = conversion_of(model.repository, revision, home).with_suffix(".lock")
            locks.enter_context(exclusive(lock, refuse))
        freed = _delete(model.converted)
        if model.converted:  # The record of a tower that is gone.
            record_path(tower_path(conversion_of(model.repository, revision, home))).unlink(missing_ok=True)
        if model.cached:
            freed += cache.delete(unwanted := cache.release(model.cached, revision))
            freed += delete_if_unused(model.sidecars, model.repository, revision)
            if model.towers and not model_names(cache.copies(revision)):
                freed += cache.delete(cache.release(model.towers, revision))
    if lender:  # One that is busy keeps its sidecar, which `list` shows if no model comes to use it.
        with suppress(ModelError), HubCache(lender).locked(refuse):
            freed += delete_if_unused(model.borrowed, lender, MAIN)
    return freed + remove_orphaned_overlays(model.repository, home), disk_size(unwanted)


def named_overlays(home: Path) -> list[tuple[str, StoredOverlay]]:
    """What `--requantize` has stored. Each is called after its model and its level, as `smollm2:1.7b+q6`."""
    overlays = list(stored_overlays(home))
    names = {MODELS_FOLDER / card.source.file: card.name for card in cards().values() if card.source.file}
    names |= {model.path: model.name for model in (stored_models(home) if overlays else ()) if model.path}
    by_source = {path.resolve(): name for path, name in names.items()}
    return [
        (f"{by_source.get(each.source, each.source)}+{each.level}" if each.source else str(each.path), each)
        for each in overlays
    ]


def find_overlays(name: str, home: Path) -> list[StoredOverlay]:
    """The narrowed weights that `name` stands for, if it is an overlay's name."""
    model, _, level = name.rpartition("+")
    sources = {Path(os.path.expanduser(model)).resolve()}  # noqa: PTH111 - it must not raise
    if level in LEVELS and (named := parse_name(model, home)) and named.source.repository:
        sources |= {path.resolve()} if (path := Repository(named.source, home).ready()) else set()
    found = [
        overlay
        for listed, overlay in named_overlays(home)
        if name in (listed, str(overlay.path)) or (overlay.source in sources and overlay.level == level)
    ]
    if level in LEVELS and not found:
        raise ModelError(f"{model} has not been narrowed to {level}. `hipfire list` shows what is here")
    return found


def remove_overlays(overlays: list[StoredOverlay]) -> int:
    """Returns the bytes freed."""

    def refuse() -> NoReturn:
        raise ModelError("a model is being narrowed. Stop that first, or wait")

    with exclusive(overlay_lock(overlays[0].path), refuse):
        return _delete([overlay.path for overlay in overlays])


def remove_orphaned_overlays(repository: str, home: Path) -> int:
    """Deletes the overlays of this repository's lost files. Any other's disk may only be unplugged."""
    folders = HubCache(repository).folder.resolve(), converted_path(home, repository).parent.resolve()
    return _delete(
        [
            overlay.path
            for overlay in stored_overlays(home)
            if (source := overlay.source) and any(map(source.is_relative_to, folders)) and not source.exists()
        ]
    )


def _delete(paths: list[Path]) -> int:
    size = disk_size(paths)
    for path in paths:
        files.remove(path)
        record_path(path).unlink(missing_ok=True)
    return size


def how_to_clear(model: StoredModel) -> str:
    return f"`hf cache rm model/{model.repository}` deletes that whole repository from the cache"

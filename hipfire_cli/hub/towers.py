"""Chooses a model's vision tower: among the files on this machine, or among those of its repository."""

from contextlib import suppress
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.download import Listing, RemoteFile, is_intact, stored_path
from hipfire_cli.hub.hf_cache import HubCache, repository_holding
from hipfire_cli.hub.remote_headers import RemoteHeaders
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.weights.checksum import matches_checksum, record_path
from hipfire_cli.weights.convert import FORMAT_VERSION_KEY, has_own_tower, tower_path
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.tower_file import is_tower_for, names_a_tower, preference, towers_near


def tower_for(model: GgufModel, reporter: Reporter = SILENT, *, remember: bool = False) -> GgufModel | None:
    """The best stored tower that fits. If there is none, a note says what was damaged.

    `remember` is `matches_checksum`'s.
    """
    is_conversion, own, faults = FORMAT_VERSION_KEY in model.metadata, tower_path(model.path), []
    expected = is_conversion and (own.exists() or (has_own_tower(model) and record_path(own).exists()))
    for path in dict.fromkeys([own] * expected + list(towers_near(model.path))):
        try:
            tower = open_gguf(path)
            # An owner's conversions share a folder, and unrelated ones may have the same width.
            is_anothers = is_conversion and FORMAT_VERSION_KEY in tower.metadata and path.name != own.name
            if is_tower_for(tower, model) and not is_anothers:
                _check_unchanged(tower, reporter, remember)
                return tower
        except ModelError as fault:
            faults.append(str(fault).removesuffix(". Download it again"))
    if faults:
        remedy = " `hipfire pull` repairs it." * bool(expected or repository_holding(model.path))
        reporter.note(f"Passed over a vision tower: {faults[0]}.{remedy}")
    return None


def _check_unchanged(tower: GgufModel, reporter: Reporter, remember: bool) -> None:
    """Raises if a file that hipfire converted or downloaded has lost its checksum."""
    path = tower.path
    if record_path(path).exists() and not matches_checksum(path, remember=remember):
        raise ModelError(f"{path} is damaged")
    if (repository := repository_holding(path)) and (cache := HubCache(repository)).has_changed(path):
        if not is_intact(path, reporter):
            raise ModelError(f"{path} has changed since it was downloaded")
        cache.note_checked(path)


def tower_to_fetch(listing: Listing, model: GgufModel, headers: RemoteHeaders) -> RemoteFile | None:
    """The best of a repository's towers that fits. One that is here already serves in another precision."""
    cache, files = HubCache(listing.repository), map(listing.checked, filter(names_a_tower, listing.files))

    def rank(file: RemoteFile) -> tuple[int, bool, int, str]:
        likeness, precision = preference(file.name, model.path.name)
        return likeness, not stored_path(cache, file), precision, file.name

    # A search would not find one in another model's folder.
    near = (file for file in files if Path(file.name).parent.name in ("", model.path.parent.name))
    for file in sorted(near, key=rank):
        headers.read([file])
        with suppress(ModelError):
            if is_tower_for(open_gguf(headers.path(file), headers.sizes), model):
                return file
        if (stored := stored_path(cache, file)) and not is_intact(stored, SILENT, file.digest):
            return file
    return None

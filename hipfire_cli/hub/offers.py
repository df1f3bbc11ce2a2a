"""What a repository offers: each model as its headers describe it, and what a download of it would take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MAIN, ModelName
from hipfire_cli.hub.download import HubError, Listing, RemoteFile, bytes_to_fetch, list_files
from hipfire_cli.hub.file_names import DEFAULT_QUANT, drafter_names, model_names, quant_label, shard_names
from hipfire_cli.hub.hf_cache import HubCache
from hipfire_cli.hub.lent_sidecars import lender_to, takes_sidecar
from hipfire_cli.hub.remote_headers import RemoteHeaders, planned_conversion
from hipfire_cli.hub.repository import Repository, conversion_of, pinned_name, sidecar_to_fetch
from hipfire_cli.hub.towers import tower_to_fetch
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.system.files import require_space
from hipfire_cli.weights.convert import is_converted, may_lack_tower
from hipfire_cli.weights.draft_checkpoint import is_drafter
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.sidecar import would_use


@dataclass(frozen=True)
class Offer:
    """A quant that `name` pulls. Its `model` has no weights, and is None if unreadable or a drafter's."""

    name: str
    quant: str
    bytes: int
    model: GgufModel | None = None
    sidecar: GgufModel | None = None
    sidecar_bytes: int = 0
    tower_bytes: int = 0
    download_bytes: int = 0  # of all three, less what is here
    problem: str | None = None  # why it cannot be read or stored


@dataclass(frozen=True)
class _Sidecar:
    files: list[RemoteFile]
    header: GgufModel | None  # None if it is damaged

    def head_for(self, trunk: GgufModel) -> GgufModel | None:
        return self.header if self.header and would_use(trunk, self.header) else None


def read_offers(
    named: ModelName, home: Path, folder: Path, reporter: Reporter, *, with_tower: bool = True
) -> list[Offer]:
    """The repository's models, or only those that the name picks. They open from the scratch `folder`."""
    source = named.source
    assert source.repository
    if not named.name.lower().endswith(f":{source.quant}".lower()):  # It is only a card's default.
        source = replace(source, quant=None, former_quants=())
    repository, listing = (
        Repository(source, home),
        list_files(str(source.repository), source.revision, reporter),
    )
    prefix = (
        listing.repository if source.revision == MAIN else pinned_name(listing.repository, source.revision)
    )
    sources, drafts = repository.vetted_checkpoint(listing, reporter)
    if sources:
        files = [listing.checked(name) for name in sources]
        target = None if drafts else conversion_of(listing.repository, source.revision, home)
        return [_checkpoint_offer(named.name, files, target, folder, reporter)]

    # A user's card has load flags, which only its own name applies.
    if named.card and source.revision == MAIN and named.card.path:
        prefix = named.card.name
    headers, shards, offers = RemoteHeaders(folder, reporter), {}, []
    offered = [*model_names(listing.files), *drafter_names(listing.files)]
    for model in repository.models_among(listing.files, source.quant) or [repository.choose(listing.files)]:
        quant = quant_label(model, offered)
        size = sum(listing.files[name].size for name in shard_names(model) if name in listing.files)
        offer = Offer(f"{prefix}:{quant}", quant, size)
        try:
            shards[offer] = [listing.checked(name) for name in shard_names(model)]
        except HubError:
            raise
        except ModelError as error:
            offers.append(replace(offer, problem=str(error)))
    headers.read([file for files in shards.values() for file in files])
    sidecar = _own_sidecar(listing, headers) or _lent_sidecar(listing.repository, home, headers, reporter)
    towers = listing if with_tower else None
    return offers + [_opened(offer, files, sidecar, headers, towers) for offer, files in shards.items()]


def lent_header(trunk: GgufModel, repository: str, home: Path, folder: Path) -> GgufModel | None:
    """The sidecar that a model of `repository` would be lent, without its weights."""
    lent = (
        _lent_sidecar(repository, home, RemoteHeaders(folder, SILENT), SILENT)
        if takes_sidecar(trunk)
        else None
    )
    return lent.head_for(trunk) if lent else None


def _own_sidecar(listing: Listing, headers: RemoteHeaders) -> _Sidecar | None:
    if not (name := sidecar_to_fetch(listing)):
        return None
    headers.read(files := [listing.checked(shard) for shard in shard_names(name)])
    with suppress(ModelError):
        return _Sidecar(files, open_gguf(headers.path(files[0]), headers.sizes))
    return _Sidecar(files, None)


def _lent_sidecar(repository: str, home: Path, headers: RemoteHeaders, reporter: Reporter) -> _Sidecar | None:
    if lender := lender_to(repository, home):
        try:
            return _own_sidecar(list_files(lender, MAIN, reporter), headers)
        except ModelError as error:
            reporter.note(f"The plan leaves out the MTP sidecar: {str(error).rstrip('.')}.")
    return None


def _opened(
    offer: Offer,
    files: list[RemoteFile],
    sidecar: _Sidecar | None,
    headers: RemoteHeaders,
    towers: Listing | None,
) -> Offer:
    """`towers` is where to look for a vision tower, if one is wanted."""
    try:
        model = open_gguf(headers.path(files[0]), headers.sizes)
    except ModelError as error:
        return replace(offer, problem=str(error).removesuffix(". Download it again"))
    repository, wanted = files[0].repository, set(files)
    if sidecar and (head := sidecar.head_for(model)):
        offer = replace(offer, sidecar=head, sidecar_bytes=sum(file.size for file in sidecar.files))
    # A repository's own sidecar comes with every model, but a lent one only if it is of use.
    if sidecar and (offer.sidecar or (sidecar.files[0].repository == repository and not is_drafter(model))):
        wanted.update(sidecar.files)
    with suppress(ModelError):  # A download would go on without it too.
        is_model = model_names([files[0].name])
        if towers and is_model and (tower := tower_to_fetch(towers, model, headers)):
            offer = replace(offer, tower_bytes=tower.size)
            wanted.add(tower)
    to_come = bytes_to_fetch(list(wanted))
    problem = _lack_of_space({HubCache(repository).folder: to_come})
    return replace(offer, model=model, download_bytes=to_come, problem=problem)


def _checkpoint_offer(
    name: str, files: Sequence[RemoteFile], target: Path | None, folder: Path, reporter: Reporter
) -> Offer:
    """`target` is where it would be converted to. A drafter has none."""
    model, size, tower, to_come = None, sum(file.size for file in files), 0, bytes_to_fetch(files)
    needs = {HubCache(files[0].repository).folder: to_come}
    if target:
        model, size, tower = planned_conversion(files, folder, reporter)
        to_write = tower * may_lack_tower(target) if is_converted(target) else size + tower
        needs, to_come = (needs | {target.parent: to_write}, to_come) if to_write else ({}, 0)
    problem = _lack_of_space(needs)
    return Offer(name, DEFAULT_QUANT, size, model, tower_bytes=tower, download_bytes=to_come, problem=problem)


def _lack_of_space(needs: Mapping[Path, int]) -> str | None:
    """Why these folders cannot take so many bytes. Those on one disk share its room."""
    taken: Counter[int] = Counter()
    for folder, size in needs.items():
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        taken[disk := existing.stat().st_dev] += size
        try:
            require_space(existing, taken[disk])
        except ModelError as error:
            return str(error)
    return None

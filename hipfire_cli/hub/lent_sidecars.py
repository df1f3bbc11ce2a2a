"""Sidecars that one repository lends to the models of another, as a card's `source.sidecar` asks.

A lent sidecar stays in its own repository's folder of the cache, so all the models share one copy.
"""

from collections.abc import Iterator
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MAIN, MODELS_FOLDER, ModelSource, cards
from hipfire_cli.hub.file_names import SIDECAR_QUANT, sidecar_names
from hipfire_cli.hub.hf_cache import HubCache, repository_holding
from hipfire_cli.hub.repository import Check, Repository
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.weights.draft_checkpoint import is_drafter
from hipfire_cli.weights.gguf_file import GgufModel, shard_paths
from hipfire_cli.weights.sidecar import check_sidecar, find_sidecar, holds_head, is_sidecar


def lender_to(repository: str, home: Path) -> str | None:
    """The repository whose sidecar a card names for this one's models. A user's card wins."""
    sources = (source for source in _borrowing(home) if source.repository)
    return next(
        (each.sidecar for each in sources if str(each.repository).lower() == repository.lower()), None
    )


def lender_for(trunk: GgufModel, home: Path) -> str | None:
    """The repository whose sidecar a card names for a stored model, if that could use one."""
    if not takes_sidecar(trunk):
        return None
    places = {path.resolve() for path in (*shard_paths(trunk.path), *trunk.path.parents[:2])}
    for source in _borrowing(home):
        if source.file and (MODELS_FOLDER / source.file).resolve() in places:
            return source.sidecar
    repository = repository_holding(trunk.path)
    return lender_to(repository, home) if repository else None


def takes_sidecar(model: GgufModel) -> bool:
    return not (holds_head(model) or is_sidecar(model) or is_drafter(model))


def _borrowing(home: Path) -> Iterator[ModelSource]:
    own_first = sorted(cards(home).values(), key=lambda card: card.path is None)
    return (card.source for card in own_first if card.source.sidecar)


def sidecar_for(trunk: GgufModel, home: Path, reporter: Reporter = SILENT) -> GgufModel | None:
    """The sidecar near `trunk`, or else a downloaded one that is lent to it."""
    lender = lender_for(trunk, home)
    return find_sidecar(trunk, reporter, _stored_sidecars(lender) if lender else [])


def _stored_sidecars(repository: str) -> list[Path]:
    contents = HubCache(repository).contents(MAIN)
    return [snapshot / name for snapshot, names in contents for name in sidecar_names(names)]


def fetch_lent_sidecar(
    trunk: GgufModel, home: Path, reporter: Reporter, check: Check | None, *, update: bool
) -> None:
    """Download the sidecar that is lent to `trunk`, or with `update` also repair and update it.

    The model runs without one, so a failure is only noted.
    """
    lender = lender_for(trunk, home)
    if not lender or find_sidecar(trunk):
        return
    faults = []

    def check_fit(sidecar: GgufModel, _: GgufModel | None) -> None:
        try:
            check_sidecar(sidecar, trunk)
            if check:
                check(trunk, sidecar)
        except ModelError as fault:  # The repository's own refusal would blame the upload.
            faults.append(str(fault).replace(str(sidecar.path), sidecar.path.name))
            raise

    repository = Repository(ModelSource(repository=lender, quant=SIDECAR_QUANT), home, check_fit)
    try:
        if update:
            repository.pull(reporter)
        else:
            repository.obtain(reporter, implicit=f"{lender}:{SIDECAR_QUANT}")
    except ModelError as error:
        cause = (faults[0] if faults else str(error)).rstrip(".")
        reporter.note(f"The MTP sidecar of {lender} was not fetched: {cause}.")

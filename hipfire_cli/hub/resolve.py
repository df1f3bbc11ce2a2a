"""Model resolution: from what `-m` and `--draft` accept (a path, a card or a repository) to an open file."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MODELS_FOLDER, Card, ModelName, card_for, cards, parse_name, unknown_name
from hipfire_cli.hub.file_names import drafter_names, model_names, sidecar_names
from hipfire_cli.hub.inventory import remove_orphaned_overlays
from hipfire_cli.hub.lent_sidecars import fetch_lent_sidecar
from hipfire_cli.hub.offers import lent_header
from hipfire_cli.hub.repository import Check, Repository
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.system.files import scratch_folder
from hipfire_cli.weights.checksum import matches_checksum
from hipfire_cli.weights.convert import FORMAT_VERSION_KEY
from hipfire_cli.weights.draft_checkpoint import holds_drafter, is_drafter, open_model
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.hf_checkpoint import CONFIG_FILE, read_config
from hipfire_cli.weights.requantize import OVERLAY_TYPE
from hipfire_cli.weights.sidecar import check_sidecar, is_sidecar

PREFERRED_MODEL = "flash-next"
FALLBACK_MODEL = "smollm2:360m"

_NOT_MODELS = {
    "mmproj": "a vision projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    OVERLAY_TYPE: "what --requantize lays over a model",
}


@dataclass(frozen=True)
class Resolved:
    """An opened model. `name` is what output calls it: its card's name, its repository or its path."""

    name: str
    model: GgufModel
    card: Card | None

    @property
    def is_sidecar(self) -> bool:
        return is_sidecar(self.model)


def resolve_model(
    reference: str | Path | None,
    home: Path,
    reporter: Reporter = SILENT,
    *,
    download: bool = True,
    check: Check | None = None,
    with_tower: bool = True,
) -> Resolved:
    """Open a path, a card's name or a repository; None is the default model.

    Conversions are kept under `home`. Without `download`, a model that is not ready on disk is an error.
    A download must pass `check`, and `with_tower` brings its vision tower.
    """
    resolved = _resolve(
        _default_model(home) if reference is None else str(reference),
        home,
        reporter,
        download,
        check,
        with_tower,
    )
    if resolved.is_sidecar:
        raise ModelError(
            f"{resolved.model.path} is an MTP sidecar, which only drafts for a model. "
            "Pass the model with -m; a sidecar beside it is found, or can be named with --draft"
        )
    if is_drafter(resolved.model):
        raise ModelError(
            f"{resolved.name} only drafts for a model. Pass the model with -m, and this with --draft"
        )
    return resolved


def resolve_draft(
    reference: str | Path,
    target: GgufModel,
    home: Path,
    reporter: Reporter = SILENT,
    *,
    download: bool = True,
    check: Check | None = None,
) -> Resolved:
    """Open a draft model, a drafter, or a sidecar, which is checked against `target`."""
    resolved = _resolve(str(reference), home, reporter, download, check, with_tower=False)
    if resolved.is_sidecar:
        check_sidecar(resolved.model, target)
    return resolved


def pull_model(
    name: str,
    home: Path,
    reporter: Reporter = SILENT,
    *,
    check: Check | None = None,
    force: bool = False,
    before: Callable[[Resolved, GgufModel | None], None] | None = None,
    with_tower: bool = True,
) -> tuple[str, Path]:
    """Download a named model whatever its size, or repair and update it. Returns its name and its path.

    `before` sees the headers of the model and of its sidecar first, and may raise to stop the download.
    """
    named = parse_name(name, home)
    if not named:
        raise unknown_name(name, home)

    def with_lent_sidecar(trunk: GgufModel, own: GgufModel | None) -> None:
        assert before and named.source.repository
        with scratch_folder() as folder:
            sidecar = own or lent_header(trunk, named.source.repository, home, Path(folder))
            before(Resolved(named.name, trunk, named.card), sidecar)

    if named.source.file:
        path = MODELS_FOLDER / named.source.file
    else:
        repository = Repository(
            named.source, home, check, force, with_lent_sidecar if before else None, with_tower=with_tower
        )
        path = repository.pull(reporter)
        remove_orphaned_overlays(repository.name, home)
    with suppress(ModelError):  # A forced download may not open, which the caller finds out.
        model = open_model(_only_model_in(path) if path.is_dir() else path)
        fetch_lent_sidecar(model, home, reporter, None if force else check, update=True)
    return named.name, path


def _default_model(home: Path) -> str:
    source = cards(home)[PREFERRED_MODEL].source
    return PREFERRED_MODEL if source.file or Repository(source, home).ready() else FALLBACK_MODEL


def _resolve(
    reference: str, home: Path, reporter: Reporter, download: bool, check: Check | None, with_tower: bool
) -> Resolved:
    path = Path(os.path.expanduser(reference))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    named = parse_name(reference, home)
    if named and named.card:
        with_tower &= "mmproj" not in named.card.load
        return Resolved(
            named.name, _open_named(named, home, reporter, download, check, with_tower), named.card
        )
    if reference and os.path.lexists(path):
        path = path.parent if path.suffix == ".safetensors" and holds_drafter(path.parent) else path
        return _described(reference, open_model(_only_model_in(path) if path.is_dir() else path), home)
    if named and not path.parent.is_dir():
        return _described(reference, _open_named(named, home, reporter, download, check, with_tower), home)
    if "://" not in reference and (
        "/" in reference or os.sep in reference or reference.lower().endswith(".gguf")
    ):
        raise ModelError(f"{reference}: no such file or folder")
    raise unknown_name(reference, home, takes_paths=True)


def _open_named(
    named: ModelName, home: Path, reporter: Reporter, download: bool, check: Check | None, with_tower: bool
) -> GgufModel:
    if named.source.file:
        path = MODELS_FOLDER / named.source.file
        return open_model(_only_model_in(path) if path.is_dir() else path)
    repository = Repository(named.source, home, check, with_tower=with_tower)
    stored = repository.ready(remember=download)
    found = stored or (repository.obtain(reporter, implicit=named.name) if download else None)
    if not found:
        raise ModelError(f"{named.name} is not downloaded. Fetch it with: hipfire pull {named.name}")
    try:
        model = open_model(found)
        if download:
            repository.check_changed(found, reporter)
        if not stored:
            fetch_lent_sidecar(model, home, reporter, check, update=False)
        return model
    except ModelError as error:
        raise ModelError(f"{error}. `hipfire pull {named.name}` repairs a damaged download") from error


def _described(name: str, model: GgufModel, home: Path) -> Resolved:
    kind = "mmproj" if model.architecture == "clip" else model.metadata.string("general.type", "model")
    if kind in _NOT_MODELS:
        also = " with -m, and this with --mmproj" * (kind == "mmproj")
        raise ModelError(
            f"{model.path} is {_NOT_MODELS[kind]}, not a language model. Pass the model's own GGUF{also}"
        )
    if FORMAT_VERSION_KEY in model.metadata and not matches_checksum(model.path, remember=False):
        raise ModelError(f"{model.path} is damaged. Name it as owner/repo to have it converted again")
    return Resolved(name, model, card_for(model, home))


def _only_model_in(folder: Path) -> Path:
    """Repositories keep a folder per quantisation, so look one level down too."""
    if holds_drafter(folder):
        return folder / CONFIG_FILE
    for pattern in ("*.gguf", "*/*.gguf"):
        names = [path.relative_to(folder).as_posix() for path in folder.glob(pattern)]
        if found := model_names(names):
            break
    else:
        names = [path.name for path in folder.glob("*.gguf")]
        found = [*sidecar_names(names), *drafter_names(names)]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise ModelError(f"{folder} holds {len(found)} models; name one of {', '.join(sorted(found)[:8])}")
    if any(folder.glob("*.safetensors")):
        if (folder / CONFIG_FILE).exists():
            read_config(folder / CONFIG_FILE, str(folder))  # Or the advice below would fail.
        raise ModelError(f"{folder} holds safetensors, not GGUF. Name it as owner/repo to have it converted")
    raise ModelError(f"{folder} holds no GGUF model")

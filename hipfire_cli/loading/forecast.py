"""Whether models that are not downloaded would fit this machine, and which of them to recommend."""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.families.registry import check_architecture
from hipfire_cli.hub.cards import parse_name, unknown_name
from hipfire_cli.hub.download import is_offline
from hipfire_cli.hub.offers import Offer, read_offers
from hipfire_cli.hub.resolve import Resolved
from hipfire_cli.loading.blueprint import Blueprint, trained_context
from hipfire_cli.loading.embedder import EmbedderBlueprint, place_embedder
from hipfire_cli.loading.files import Files, check_runnable, load_text, with_card
from hipfire_cli.loading.placing import Placer
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.files import scratch_folder
from hipfire_cli.weights.draft_checkpoint import is_drafter
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.sidecar import holds_head, is_sidecar

AnyBlueprint = Blueprint | EmbedderBlueprint

_SHORT_CONTEXT = 8192
# Bits a weight: fewer than the first ruin answers, fewer than the second harm them, and more add nothing.
_LEAST_BITS, _GOOD_BITS, _AMPLE_BITS = 2, 4, 9


@dataclass(frozen=True)
class Fit:
    """A line of `hipfire pull --dry-run`. Its fields are those of the JSON. A drafter gets no plan."""

    name: str
    quant: str
    bytes: int
    sidecar_bytes: int
    tower_bytes: int
    download_bytes: int
    fits: bool
    problem: str | None
    device: str | None = None
    context: int | None = None
    card_bytes: int | None = None
    ram_bytes: int | None = None
    disk_bytes: int | None = None  # of experts that are read from the file


@dataclass(frozen=True)
class Forecast:
    name: str
    files: list[Fit]
    recommended: str | None  # a quant


def forecast(name: str, config: LoadConfig, reporter: Reporter) -> Forecast:
    """Plans each model that `name` offers, from its headers. Nothing is stored."""
    home = config.data_directory
    if not (named := parse_name(name, home)):
        raise unknown_name(name, home)
    if named.source.file:
        raise UsageError(f"{named.name} needs no download. `hipfire show {named.name}` says whether it fits.")
    if is_offline():
        raise ModelError(
            "--dry-run asks the hub, but HF_HUB_OFFLINE is set. `hipfire show` plans a stored model"
        )
    fits, merits, text_faults = [], {}, dict[str, str | None]()
    with scratch_folder() as scratch:
        offers = read_offers(named, home, Path(scratch), reporter, with_tower=config.mmproj is None)
        offers.sort(key=lambda offer: offer.bytes)
        for done, offer in enumerate(offers, 1):
            placed, problem = None, None
            if (model := offer.model) and _runs_alone(model):
                target = Resolved(named.name, model, named.card)
                try:
                    placed = _plan(target, offer.sidecar, config)
                    problem = placed.refusal or _text_fault(target, config, text_faults)
                except ModelError as error:
                    problem = str(error)
                if placed and not (problem or offer.problem):
                    merits[offer.quant] = _merit(model, placed)
            if problem := problem or offer.problem:
                problem = re.sub(re.escape(scratch) + r"[/\\]", "", problem)
            fits.append(_fit(offer, placed, problem))
            reporter.progress("Planning", done, len(offers))
    return Forecast(named.name, fits, max(merits, key=merits.__getitem__, default=None))


def _runs_alone(model: GgufModel) -> bool:
    return not (is_drafter(model) or is_sidecar(model))


def _plan(target: Resolved, sidecar: GgufModel | None, config: LoadConfig) -> AnyBlueprint:
    """The plan that a load would make now, with the model's own head or `sidecar`."""
    check_architecture(target.model)
    config = with_card(config, target)
    head = target.model if holds_head(target.model) else sidecar
    files = Files(config, target, None if config.spec in ("off", "ngram") else head)
    with ExitStack() as opened:
        if files.are_pooled:
            return place_embedder(target.model, config, opened, SILENT.note)
        return Placer(files, SILENT.note).place(opened).target


def shortfall(target: Resolved, sidecar: GgufModel | None, config: LoadConfig) -> str | None:
    """By how much a model does not fit the memory that is free, if it does not."""
    return _plan(target, sidecar, config).refusal if _runs_alone(target.model) else None


def _text_fault(target: Resolved, config: LoadConfig, known: dict[str, str | None]) -> str | None:
    """Why the tokenizer or template is unusable. They are slow to build, so each kind is tried once."""
    keys = target.model.metadata.scoped("tokenizer")
    kind = repr([(key, keys.length(key) or keys.value(key)) for key in sorted(keys.keys())])
    if kind not in known:
        try:
            files = Files(with_card(config, target), target)
            check_runnable(target.model) if files.are_pooled else load_text(files)
            known[kind] = None
        except ModelError as error:
            known[kind] = str(error)
    return known[kind]


def _fit(offer: Offer, placed: AnyBlueprint | None, problem: str | None) -> Fit:
    sizes = offer.bytes, offer.sidecar_bytes, offer.tower_bytes, offer.download_bytes
    fit = Fit(offer.name, offer.quant, *sizes, problem is None, problem)
    if not placed or placed.refusal:
        return fit
    card, ram, disk = _tiers(placed)
    return replace(
        fit,
        device=placed.device,
        context=placed.plan.context,
        card_bytes=card,
        ram_bytes=ram,
        disk_bytes=disk,
    )


def _tiers(placed: AnyBlueprint) -> tuple[int, int, int]:
    """The bytes on cards, in RAM and on disk."""
    pairs = zip(placed.backends, placed.plans, strict=True)
    card = sum(own.total for backend, own in pairs if backend.is_card)
    ram = sum(own.total + own.host_experts for own in placed.plans) - card
    return (
        card,
        ram,
        sum(max(own.disk_experts - own.host_experts - own.expert_cache, 0) for own in placed.plans),
    )


def _merit(model: GgufModel, placed: AnyBlueprint) -> tuple[float, ...]:
    """A sort key for plans that fit. Fewer bits beat a slow tier, but not experts in RAM."""
    (card, _, disk), bits = _tiers(placed), _bits(model)
    is_slow = bool(disk or (card and not all(backend.is_card for backend in placed.backends)))
    is_resident = not (is_slow or any(own.host_experts for own in placed.plans))
    is_good = bits >= _GOOD_BITS and not is_slow
    has_context = placed.plan.context >= min(trained_context(model), _SHORT_CONTEXT)
    # Where weights cross the bus, the smallest file that is good enough is the fastest.
    wants_fewer = is_slow or bits > _AMPLE_BITS or (is_good and not is_resident)
    tiers = not is_slow, is_good, is_good and is_resident
    return bits >= _LEAST_BITS, has_context, *tiers, -bits if wants_fewer else bits


def _bits(model: GgufModel) -> float:
    """The mean bits of a weight in the experts, or else in all matrices. A file's name does not tell."""
    matrices = [tensor for tensor in model.tensors.values() if len(tensor.shape) > 1]
    chosen = [tensor for tensor in matrices if "_exps." in tensor.name] or matrices
    return 8 * sum(tensor.nbytes for tensor in chosen) / sum(math.prod(tensor.shape) for tensor in chosen)

"""Starting an engine: find a model and its drafter, refuse what cannot work, and only then move weights."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.backends.host import usable_cores
from hipfire_cli.decoding.costs import CostFile, CostTable
from hipfire_cli.decoding.speculator import DRAFTER_NOUNS, Speculator
from hipfire_cli.drafters.assistant import AssistantDrafter
from hipfire_cli.drafters.block import DFlashDrafter, DSparkDrafter
from hipfire_cli.drafters.draft_model import ModelDrafter
from hipfire_cli.drafters.drafter import Drafter
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.engine.loaded_model import LoadedModel
from hipfire_cli.engine.options import OptionError, Options, override
from hipfire_cli.engine.placing import Placer
from hipfire_cli.engine.scheduler import Scheduler
from hipfire_cli.errors import DeviceError, ModelError, UsageError
from hipfire_cli.families.dflash import DFlash
from hipfire_cli.families.draft_network import DraftSizes
from hipfire_cli.families.gemma4_assistant import GemmaAssistant
from hipfire_cli.families.registry import check_architecture, declares_head, has_other_senses
from hipfire_cli.families.sizes import Keys
from hipfire_cli.hub.cards import Card, RowCosts, file_sampling, unsupported_sampling
from hipfire_cli.hub.resolve import Resolved, resolve_draft, resolve_model
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.runtime.blueprint import Blueprint
from hipfire_cli.runtime.busiest_experts import BusiestExperts
from hipfire_cli.runtime.prefix_cache import PrefixCache
from hipfire_cli.runtime.prefix_files import PrefixFiles, build_digest, prepare_folder
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.sequence_pool import SequencePool
from hipfire_cli.settings import Settings
from hipfire_cli.text.chat_template import ChatTemplate
from hipfire_cli.text.grammar import Grammars
from hipfire_cli.text.prompt_file import MAX_BYTES, decode_prompt, too_large
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.draft_checkpoint import drafter_kind, is_drafter
from hipfire_cli.weights.file_watch import FileWatch, identity
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.requantize import requantize
from hipfire_cli.weights.sidecar import find_sidecar, holds_head, is_sidecar

_LEAST_CONTEXT = 2


@dataclass(frozen=True)
class Files:
    """`head` holds a drafter that reads taps: a sidecar, the trunk itself, or an EAGLE-3 or DFlash file.

    `draft` is a whole model. At most one of the two is set.
    """

    target: Resolved
    head: GgufModel | None = None
    draft: Resolved | None = None

    @property
    def models(self) -> list[GgufModel]:
        return list(filter(None, (self.target.model, self.head, self.draft.model if self.draft else None)))


def find_files(
    draft: str | Path | None, settings: Settings, reporter: Reporter, target: Resolved | None = None
) -> Files:
    """Downloads, converts and narrows what is missing, unless the `target` has been found already."""
    spec, download = settings.spec, target is None
    if spec == "model" and draft is None:
        raise UsageError("--spec model needs --draft with a smaller model.")
    target = target or resolve_model(settings.model, settings.data_directory, reporter, check=check_runnable)
    check_architecture(target.model)
    _note_unused_sampling(target.model, reporter)
    if has_other_senses(target.model):
        reporter.note("The file's tensors for images and sound are left unread: hipfire runs on text only.")
    if target.card and target.card.path:
        _check_card(target.card)
    if settings.requantize != "off":
        target = _narrowed(target, settings, reporter, write=download)
    if spec in ("off", "ngram"):
        if draft is not None:
            reporter.note("--draft is not used, since nothing here drafts with it.")
        return Files(target)
    published = (
        target.card and spec in target.card.drafters and not (spec == "mtp" and find_sidecar(target.model))
    )
    if draft is None and (published or spec not in ("auto", "mtp")):
        draft = _published_drafter(target, spec)
    if draft is None:
        return Files(target, head=_own_head(target, spec == "mtp", reporter))

    named = resolve_draft(
        draft, target.model, settings.data_directory, reporter, download=download, check=check_runnable
    )
    check_architecture(named.model)
    kind = drafter_kind(named.model) or ("mtp" if named.is_sidecar else "model")
    if spec not in ("auto", kind):
        noun = {"mtp": "an MTP sidecar", "model": "a whole model"}.get(kind, DRAFTER_NOUNS[kind])
        raise UsageError(f"--draft {named.name} is {noun}, which --spec {spec} cannot use. Leave --spec out.")
    return Files(target, draft=named) if kind == "model" else Files(target, head=named.model)


def _published_drafter(target: Resolved, kind: str) -> str:
    """A card that was only matched by architecture may be for another size of model."""
    card = target.card
    if card and target.name.startswith(card.name) and kind in card.drafters:
        return card.drafters[kind]
    raise UsageError(
        f"--spec {kind} needs {DRAFTER_NOUNS[kind]}, and none is known for {target.name}. "
        "Name one with --draft, or make one with `hipfire train`."
    )


def _check_card(card: Card) -> None:
    try:
        for table in card.sampling, card.thinking_sampling:
            override(Options(max_tokens=card.max_tokens), table)
    except OptionError as error:
        raise ModelError(f"{card.path}: {error.name} {error.complaint}") from None


def _note_unused_sampling(file: GgufModel, reporter: Reporter) -> None:
    """They are only advice, so the model runs without them."""
    unused = unsupported_sampling(file.metadata)
    for name, value in file_sampling(file.metadata).items():
        try:
            override(Options(), {name: value})
        except UsageError:
            unused.append(f"{name} = {value}")
    if unused:
        reporter.note(f"The file recommends sampling with {', '.join(unused)}, which hipfire cannot apply.")


def _narrowed(target: Resolved, settings: Settings, reporter: Reporter, *, write: bool) -> Resolved:
    level, home = settings.requantize, settings.data_directory
    model = requantize(target.model, level, home, reporter, threads=usable_cores(), write=write)
    # Published times are those of the original's bytes.
    card = replace(target.card, row_costs={}) if target.card and model.requantized else target.card
    return Resolved(target.name, model, card)


def _own_head(target: Resolved, required: bool, reporter: Reporter) -> GgufModel | None:
    head = target.model if holds_head(target.model) else find_sidecar(target.model, reporter)
    declared = head is None and declares_head(target.model)
    lack = "declares an MTP head but does not hold it" if declared else "has no MTP head"
    message = f"{target.name} {lack}, and no sidecar was found beside it. --draft names one."
    if required and head is None:
        raise ModelError(message)
    if declared:
        reporter.note(f"{message} Going on without it.")
    return head


def placer(
    files: Files, settings: Settings, context: int | None, threads: int | None, note: Callable[[str], None]
) -> Placer:
    draft = files.draft.model if files.draft else None
    return Placer(files.target.model, files.head, draft, settings, context, threads, note)


def load(
    files: Files,
    settings: Settings,
    *,
    context: int | None,
    threads: int | None,
    reporter: Reporter,
    parallel: int = 1,
) -> LoadedModel:
    started = time.perf_counter()
    target, note = files.target, reporter.note
    watch = FileWatch(files.models)
    if settings.cache_dir:
        prepare_folder(settings.cache_dir)
    tokenizer, template = load_text(files, settings.chat_template_file, note)

    with ExitStack() as on_failure:
        large, draft, _ = placer(files, settings, context, threads, note).place(on_failure, evict=True)
        runner, head = large.load(partial(reporter.progress, f"Loading {target.name}"))
        drafter: Drafter | None = _tap_drafter(head, runner) if head else None
        runner.prepass = settings.penalty_prepass
        if draft and files.draft:
            small = draft.load(partial(reporter.progress, f"Loading {files.draft.name}")).trunk
            small.prepass, drafter = settings.penalty_prepass, ModelDrafter(small, runner)

        drafter_file = files.draft.model if files.draft else files.head
        cost_file = CostFile(
            settings.data_directory / "costs",
            device=" + ".join(backend.name for backend in large.backends),
            model=target.model.label,
            placement=large.placement,
            state_quant=settings.state_types,
            weights=_fingerprint(target.model),
            drafter=_fingerprint(drafter_file) if drafter_file else None,
        )
        # The published fits were measured on one card, with whole layers of experts on the host.
        comparable = len(large.backends) == 1 and not large.plan.expert_cache
        published = target.card.row_costs.get(runner.backend.target) if target.card and comparable else None
        table = _cost_table(cost_file, published, drafter, note)
        speculator = Speculator(runner, drafter, table, settings)
        pool = SequencePool(speculator.new_sequence, runner.context, parallel, large.spare)
        pool.prefixes = _prefix_cache(files, large, pool.latest, settings, note)
        busiest = None
        if caches := runner.expert_caches:
            name = f"{identity(target.model)[:16]}.json"
            busiest = BusiestExperts(settings.data_directory / "experts" / name, caches)
            busiest.load()
        on_failure.pop_all()
    load_s = time.perf_counter() - started
    return LoadedModel(
        target,
        tokenizer,
        template,
        large.device,
        speculator,
        Scheduler(runner, pool, watch.check),
        cost_file,
        settings,
        reporter,
        load_s,
        watch,
        Grammars(tokenizer),
        busiest,
    )


def _tap_drafter(runner: Runner, trunk: Runner) -> Drafter:
    if isinstance(runner.network, GemmaAssistant):
        return AssistantDrafter(runner, trunk)
    if not isinstance(runner.network, DFlash):
        return HeadDrafter(runner, trunk)
    return (DSparkDrafter if runner.network.markov else DFlashDrafter)(runner, trunk)


def _prefix_cache(
    files: Files, placed: Blueprint, sequence: Sequence, settings: Settings, note: Callable[[str], None]
) -> PrefixCache:
    if not settings.cache_dir:
        return PrefixCache(settings.cache_ram_mib << 20)
    kernels = [name for backend in placed.backends for name in (backend.kind, backend.target)]
    cuts = [layers.start for layers in placed.layers[1:]]
    key = json.dumps([*map(identity, files.models), *kernels, *cuts, settings.state_types])
    layouts = [each.layout for each in (sequence, *sequence.followers.values())]
    build = build_digest(placed.backends) + "+offload" * bool(placed.offloaded)
    stored = PrefixFiles(settings.cache_dir, settings.cache_disk_mib << 20, key, build, layouts, note)
    return PrefixCache(settings.cache_ram_mib << 20, stored)


def load_text(
    files: Files, template_file: Path | None = None, note: Callable[[str], None] = SILENT.note
) -> tuple[Tokenizer, ChatTemplate]:
    target, draft = files.target, files.draft
    tokenizer = Tokenizer.from_metadata(target.model.metadata)
    if draft and not tokenizer.same_vocabulary(Tokenizer.from_metadata(draft.model.metadata)):
        raise ModelError(f"{draft.name} cannot draft for {target.name}: their vocabularies differ.")
    source = _read_template(template_file, note) if template_file else None
    return tokenizer, ChatTemplate.from_metadata(target.model.metadata, tokenizer, source)


def _read_template(path: Path, note: Callable[[str], None]) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"The chat template {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise too_large(str(path))
    source = decode_prompt(data, str(path), note) if data else ""
    if path.suffix == ".json" or not ("{{" in source or "{%" in source):
        raise UsageError(
            f"{path} is not a Jinja template. Give the file that holds only the template's text."
        )
    return source


def check_runnable(model: GgufModel, sidecar: GgufModel | None = None) -> None:
    """Raise what loading would on any device, memory apart. It needs the headers alone."""
    check_architecture(model)
    if is_drafter(model):  # The rest depends on the model that it will draft for.
        DraftSizes(Keys(model))
        return
    if is_sidecar(model):
        return
    file_sampling(model.metadata)
    # Without the CPU's kernels the layers go unchecked, which is no fault of the model's.
    with suppress(DeviceError), closing(open_backend("cpu", threads=1)) as backend:
        Blueprint(backend, model, head_file=sidecar, context=_LEAST_CONTEXT)
    load_text(Files(Resolved(model.path.name, model, None)))


def _fingerprint(file: GgufModel) -> str:
    """Times depend on shapes and types, not on the values of weights."""
    layout = sorted((name, tensor.type.name, tensor.shape) for name, tensor in file.tensors.items())
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16]


def _cost_table(
    file: CostFile, published: RowCosts | None, drafter: Drafter | None, note: Callable[[str], None]
) -> CostTable:
    step, block = (drafter.step_cost, drafter.block_cost) if drafter else (0.0, 0.0)
    if calibrated := file.load(step, note, block):
        return calibrated
    if not published:
        return CostTable.generic(step, block)
    # A published fit includes the MTP head's drafting, but no other's.
    unit_ms = 0.0 if drafter and drafter.name == "mtp" else published.base_ms
    return CostTable.from_line(
        published.base_ms, published.per_row_ms, step * unit_ms, "published", block * unit_ms
    )

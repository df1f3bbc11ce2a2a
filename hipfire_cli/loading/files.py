"""Finds the files of a model, its drafter and tower, and refuses what cannot work before any weight moves."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.drafters import KINDS
from hipfire_cli.errors import DeviceError, ModelError, OptionError, UsageError
from hipfire_cli.families.draft_network import DraftSizes
from hipfire_cli.families.pooled import is_pooled, pooling_of
from hipfire_cli.families.registry import check_architecture, declares_head, has_other_senses
from hipfire_cli.families.sizes import Keys
from hipfire_cli.hub.cards import file_sampling, unsupported_sampling
from hipfire_cli.hub.file_names import SIDECAR_QUANT
from hipfire_cli.hub.lent_sidecars import lender_for, sidecar_for
from hipfire_cli.hub.resolve import Resolved, resolve_draft, resolve_model
from hipfire_cli.hub.towers import tower_for
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.loading.embedder import EmbedderBlueprint
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.request.options import DECLARED, Options, override
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.machine import usable_cores
from hipfire_cli.text.chat_template import ChatTemplate
from hipfire_cli.text.prompt_file import MAX_BYTES, decode_prompt
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.draft_checkpoint import drafter_kind, is_drafter
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.requantize import requantize
from hipfire_cli.weights.sidecar import holds_head, is_sidecar
from hipfire_cli.weights.tower_file import open_tower

_LEAST_CONTEXT = 2


@dataclass(frozen=True)
class Files:
    """What to load, and the `config` with its card's values.

    `head` holds a drafter that reads taps: a sidecar, the trunk itself, or an EAGLE-3 or DFlash file. `draft`
    is a whole model. At most one of the two is set. `tower` is the vision tower, which `models` leaves out.
    """

    config: LoadConfig
    target: Resolved
    head: GgufModel | None = None
    draft: Resolved | None = None
    tower: GgufModel | None = None

    @property
    def models(self) -> list[GgufModel]:
        return list(filter(None, (self.target.model, self.head, self.draft.model if self.draft else None)))

    @property
    def are_pooled(self) -> bool:
        """Whether the model embeds or reranks, and writes no text."""
        return is_pooled(self.target.model, self.config.pooling)

    @property
    def kind(self) -> str:
        """The drafter's kind, if there is one."""
        return (drafter_kind(self.head) or "mtp") if self.head else "model"


def find_files(config: LoadConfig, reporter: Reporter, target: Resolved | None = None) -> Files:
    """Downloads, converts and narrows what is missing, unless the `target` has been found already."""
    home, download = config.data_directory, target is None
    target = target or resolve_model(
        config.model, home, reporter, check=check_runnable, with_tower=config.mmproj is None
    )
    check_architecture(target.model)
    usable_sampling(target.model, reporter.note)
    if has_other_senses(target.model):
        reporter.note(
            "The file's tensors for images and sound are left unread. Pictures need an mmproj file."
        )
    config = with_card(config, target)
    if is_pooled(target.model, config.pooling):
        return Files(config, target)
    if config.mmproj is None:
        tower = tower_for(target.model, reporter, remember=download)
    else:
        tower = None if config.mmproj == "off" else open_tower(config.mmproj)
    if config.requantize != "off":
        target = _narrowed(target, config, reporter, write=download)
    return replace(_with_drafter(config, target, reporter, download), tower=tower)


def _with_drafter(config: LoadConfig, target: Resolved, reporter: Reporter, download: bool) -> Files:
    spec, draft, home = config.spec, config.draft, config.data_directory
    if spec == "model" and draft is None:
        raise UsageError("--spec model needs --draft with a smaller model.")
    if spec in ("off", "ngram"):
        if draft is not None:
            reporter.note("--draft is not used, since nothing here drafts with it.")
        return Files(config, target)
    published = (
        target.card
        and spec in target.card.drafters
        and not (spec == "mtp" and sidecar_for(target.model, home))
    )
    if draft is None and (published or spec not in ("auto", "mtp")):
        draft = _published_drafter(target, spec)
    if draft is None:
        return Files(config, target, head=_own_head(target, home, spec == "mtp", reporter))

    named = resolve_draft(draft, target.model, home, reporter, download=download, check=check_runnable)
    check_architecture(named.model)
    reads_taps = is_drafter(named.model) or named.is_sidecar
    files = Files(config, target, head=named.model) if reads_taps else Files(config, target, draft=named)
    if spec not in ("auto", files.kind):
        noun = "an MTP sidecar" if named.is_sidecar else KINDS[files.kind].noun
        raise UsageError(f"--draft {named.name} is {noun}, which --spec {spec} cannot use. Leave --spec out.")
    return files


def _published_drafter(target: Resolved, kind: str) -> str:
    """The drafter that the model's own card names. One matched by architecture may be for another size."""
    card = target.card
    if card and target.name.startswith(card.name) and kind in card.drafters:
        return card.drafters[kind]
    raise UsageError(
        f"--spec {kind} needs {KINDS[kind].noun}, and none is known for {target.name}. "
        "Name one with --draft, or make one with `hipfire train`."
    )


def with_card(config: LoadConfig, target: Resolved) -> LoadConfig:
    """Checks a user's card. Its load flags apply unless only its architecture matches the model."""
    if not ((card := target.card) and card.path):
        return config
    is_its_file = card.source.file and Path(card.source.file).resolve() == target.model.path.resolve()
    try:
        for table in card.sampling, card.thinking_sampling:
            override(Options(max_tokens=card.max_tokens), table)
        return config.with_defaults(card.load) if is_its_file or target.name.startswith(card.name) else config
    except OptionError as error:
        raise ModelError(f"{card.path}: {error.name} {error.complaint}") from None


def usable_sampling(file: GgufModel, note: Callable[[str], None] = SILENT.note) -> dict[str, float]:
    """The sampling that a file recommends, without what hipfire cannot apply. That is only noted."""
    usable, unused = {}, unsupported_sampling(file.metadata)
    for name, value in file_sampling(file.metadata).items():
        try:
            usable[name] = DECLARED[name].rule.checked(name, value)
        except OptionError:
            unused.append(f"{name} = {value}")
    if unused:
        note(f"The file recommends sampling with {', '.join(unused)}, which hipfire cannot apply.")
    return usable


def _narrowed(target: Resolved, config: LoadConfig, reporter: Reporter, *, write: bool) -> Resolved:
    level, home = config.requantize, config.data_directory
    model = requantize(target.model, level, home, reporter, threads=usable_cores(), write=write)
    # Published times are those of the original's bytes.
    card = replace(target.card, row_costs={}) if target.card and model.requantized else target.card
    return Resolved(target.name, model, card)


def _own_head(target: Resolved, home: Path, required: bool, reporter: Reporter) -> GgufModel | None:
    if head := target.model if holds_head(target.model) else sidecar_for(target.model, home, reporter):
        return head
    declared, lender = declares_head(target.model), lender_for(target.model, home)
    lack = "declares an MTP head but does not hold it" if declared else "has no MTP head"
    message = f"{target.name} {lack}, and no sidecar was found beside it. --draft names one."
    if lender:
        message = f"{target.name} {lack}. `hipfire pull {lender}:{SIDECAR_QUANT}` fetches its sidecar."
    if required:
        raise ModelError(message)
    if declared or lender:
        reporter.note(f"{message} Going on without it.")
    return None


def load_text(files: Files, note: Callable[[str], None] = SILENT.note) -> tuple[Tokenizer, ChatTemplate]:
    target, draft, template_file = files.target, files.draft, files.config.chat_template_file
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
    source = decode_prompt(data, str(path), note)
    if path.suffix == ".json" or not ("{{" in source or "{%" in source):
        raise UsageError(
            f"{path} is not a Jinja template. Give the file that holds only the template's text."
        )
    return source


def check_runnable(model: GgufModel, sidecar: GgufModel | None = None, *, use_head: bool = True) -> None:
    """Raises what loading would on any device, memory apart. It needs the headers alone."""
    check_architecture(model)
    if is_drafter(model):  # The rest depends on the model that it will draft for.
        DraftSizes(Keys(model))
        return
    if is_sidecar(model):
        return
    file_sampling(model.metadata)
    # Without the CPU's kernels the layers go unchecked, which is no fault of the model's.
    with suppress(DeviceError), closing(open_backend("cpu", threads=1)) as backend:
        if is_pooled(model):  # One that declares no pooling may yet be given one.
            EmbedderBlueprint(
                backend, model, LoadConfig(pooling=pooling_of(model).replace("none", "mean"))
            ).builder()
        else:
            Blueprint(backend, model, head_file=sidecar, use_head=use_head, context=_LEAST_CONTEXT)
    if not is_pooled(model):
        load_text(Files(LoadConfig(), Resolved(model.path.name, model, None)))

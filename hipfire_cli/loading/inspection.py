"""What a model is and how it would be loaded, found without reading a weight."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hipfire_cli.backends.base import Backend
from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.families.pooled import pooling_of
from hipfire_cli.families.towers.base import Tower
from hipfire_cli.hub.lent_sidecars import sidecar_for
from hipfire_cli.hub.resolve import resolve_model
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.loading.embedder import EmbedderBlueprint, place_embedder
from hipfire_cli.loading.files import check_runnable, find_files, load_text
from hipfire_cli.loading.placing import Placer
from hipfire_cli.loading.tower_plan import TowerPlan, check_tower, lacking_token, plan_tower
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.runtime.memory_plan import MemoryPlan
from hipfire_cli.settings import LoadConfig
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.draft_checkpoint import drafter_kind, is_drafter, open_model
from hipfire_cli.weights.gguf_file import GgufModel, shard_paths
from hipfire_cli.weights.gguf_header import Metadata

LONGEST_LIST = 128


@dataclass(frozen=True)
class TypeShare:
    type: str
    tensors: int
    weights: int
    bytes: int


@dataclass(frozen=True)
class DeviceShare:
    device: str
    name: str
    first_layer: int
    layers: int
    memory: MemoryPlan


@dataclass
class Inspection:
    """What `show` prints. `head` is the MTP head's file. With a `problem`, there may be no `memory`."""

    name: str
    architecture: str
    files: list[str]
    metadata: dict[str, object]
    types: list[TypeShare]
    requantize: str | None = None
    head: str | None = None
    draft: str | None = None
    drafter: str | None = None  # the kind of `draft`, unless it is a whole model
    device: str | None = None
    memory: MemoryPlan | None = None  # of the last device
    devices: list[DeviceShare] = field(default_factory=list)
    tower: TowerPlan | None = None
    pooling: str | None = None  # of an embedder or a reranker
    problem: str | None = None


def inspect_model(config: LoadConfig, note: Callable[[str], None]) -> Inspection:
    """Describes a model that is on disk, even one that cannot run. Nothing is downloaded."""
    reporter = Reporter(note)
    target = resolve_model(config.model, config.data_directory, reporter, download=False)
    file = target.model
    metadata = {key: _summary(file.metadata, key) for key in file.metadata.keys()}  # noqa: SIM118
    paths = [str(path) for path in shard_paths(file.path)]
    found = Inspection(target.name, file.architecture, paths, metadata, _types(file))
    try:
        files = find_files(config, reporter, target)
        if files.are_pooled:
            found.pooling = pooling_of(file, files.config.pooling)
            with ExitStack() as opened:
                _add_plan(found, embedder := place_embedder(file, files.config, opened, note))
            embedder.builder()
            return found
        found.requantize, found.types = files.target.model.requantized, _types(files.target.model)
        found.draft = files.draft.name if files.draft else None
        if files.head and (kind := drafter_kind(files.head)):
            found.draft, found.drafter = str(files.config.draft or files.head.path), kind
        elif files.head:
            found.head = str(files.head.path)
        with ExitStack() as opened:
            placer = Placer(files, note)
            placed = placer.place(opened).target
            if placer.tower:
                found.tower = plan_tower(placer.tower, placed, files.config)
        found.head = found.head if placer.head else None
        _add_plan(found, placed)
        tokenizer, template = load_text(files, note)
        if placer.tower and (fault := _tower_fault(placer.tower, placed.backends[-1], tokenizer)):
            if files.config.mmproj:
                raise ModelError(fault)
            note(f"The vision tower cannot be used: {fault}.")
            found.tower = None
        with suppress(UsageError):  # It may want other messages than these.
            template.render([{"role": "user", "content": "Hello"}])
    except ModelError as error:
        found.problem = str(error)
    return found


def _add_plan(found: Inspection, placed: Blueprint | EmbedderBlueprint) -> None:
    found.device, found.memory, found.problem = placed.device, placed.plan, placed.refusal
    found.devices = [
        DeviceShare(backend.id, backend.name, layers.start, len(layers), plan)
        for backend, layers, plan in zip(placed.backends, placed.layers, placed.plans, strict=True)
    ]


def _tower_fault(tower: Tower, backend: Backend, tokenizer: Tokenizer) -> str | None:
    try:
        check_tower(tower, backend)
    except ModelError as fault:
        return str(fault)
    return lacking_token(tower, tokenizer)


def examine(path: Path, home: Path, reporter: Reporter = SILENT) -> tuple[Path | None, ModelError | None]:
    """A stored model's sidecar, and why it would load on no device."""
    sidecar = None
    try:
        model = open_model(path)
        sidecar = None if is_drafter(model) else sidecar_for(model, home, reporter)
        try:
            check_runnable(model, sidecar)
        except ModelError:  # A load would leave out a head that is at fault.
            check_runnable(model, use_head=False)
            sidecar = None
    except ModelError as error:
        return sidecar.path if sidecar else None, error
    return sidecar.path if sidecar else None, None


def _summary(metadata: Metadata, key: str) -> object:
    length = metadata.length(key)
    return f"{length} items" if length > LONGEST_LIST else _for_json(metadata.value(key))


def _for_json(value: object) -> object:
    if isinstance(value, list | np.ndarray):
        return [_for_json(item) for item in (value if isinstance(value, list) else value.tolist())]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def _types(file: GgufModel) -> list[TypeShare]:
    sizes = defaultdict(list)
    for tensor in file.tensors.values():
        sizes[tensor.type].append(tensor.nbytes)
    shares = (
        TypeShare(type_.name, len(each), sum(each) // type_.block_bytes * type_.block_weights, sum(each))
        for type_, each in sizes.items()
    )
    return sorted(shares, key=lambda share: -share.bytes)

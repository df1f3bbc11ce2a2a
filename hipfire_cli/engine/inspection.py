"""What a model is and how it would be loaded, found without reading a weight."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hipfire_cli.engine.arguments import check_limits
from hipfire_cli.engine.startup import check_runnable, find_files, load_text, placer
from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.hub.resolve import resolve_model
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.runtime.memory_plan import MemoryPlan
from hipfire_cli.settings import Settings
from hipfire_cli.weights.draft_checkpoint import drafter_kind, is_drafter, open_model
from hipfire_cli.weights.gguf_file import GgufModel, shard_paths
from hipfire_cli.weights.gguf_header import Metadata
from hipfire_cli.weights.sidecar import find_sidecar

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
    """`head` is the file that holds it. A model with a `problem` cannot load, and may have no `memory`."""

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
    problem: str | None = None


def inspect_model(
    settings: Settings,
    *,
    draft: str | Path | None,
    context: int | None,
    threads: int | None,
    note: Callable[[str], None],
) -> Inspection:
    """Nothing is downloaded. A file that opens is described even if it cannot run."""
    check_limits(context, threads)
    reporter = Reporter(note)
    target = resolve_model(settings.model, settings.data_directory, reporter, download=False)
    file = target.model
    metadata = {key: _summary(file.metadata, key) for key in file.metadata.keys()}  # noqa: SIM118
    paths = [str(path) for path in shard_paths(file.path)]
    found = Inspection(target.name, file.architecture, paths, metadata, _types(file))
    try:
        files = find_files(draft, settings, reporter, target)
        found.requantize, found.types = files.target.model.requantized, _types(files.target.model)
        found.draft = files.draft.name if files.draft else None
        if files.head and (kind := drafter_kind(files.head)):
            found.draft, found.drafter = str(draft or files.head.path), kind
        elif files.head:
            found.head = str(files.head.path)
        with ExitStack() as opened:
            placed = placer(files, settings, context, threads, note).place(opened).target
        found.device, found.memory, found.problem = placed.device, placed.plan, placed.refusal
        found.devices = [
            DeviceShare(backend.id, backend.name, layers.start, len(layers), plan)
            for backend, layers, plan in zip(placed.backends, placed.layers, placed.plans, strict=True)
        ]
        _, template = load_text(files, settings.chat_template_file, note)
        with suppress(UsageError):  # It may want other messages than these.
            template.render([{"role": "user", "content": "Hello"}])
    except ModelError as error:
        found.problem = str(error)
    return found


def examine(path: Path, reporter: Reporter = SILENT) -> tuple[Path | None, ModelError | None]:
    """A stored model's sidecar, and why it would load on no device."""
    sidecar = None
    try:
        model = open_model(path)
        sidecar = None if is_drafter(model) else find_sidecar(model, reporter)
        check_runnable(model, sidecar)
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

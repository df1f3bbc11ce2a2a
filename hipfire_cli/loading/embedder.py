"""An `Embedder`: a model that embeds or reranks texts, planned and loaded on one device."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.devices import open_backend
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.errors import DeviceError, UsageError
from hipfire_cli.families.loader import Loader, Placement
from hipfire_cli.families.pooled import PooledNetwork, pooling_of
from hipfire_cli.families.registry import ENCODER
from hipfire_cli.hub.resolve import Resolved
from hipfire_cli.loading.blueprint import HEADROOM_SHARE, trained_context
from hipfire_cli.loading.neighbours import ALONE, Neighbours
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.texts import DecoderTexts, EncoderTexts, TextBuilder
from hipfire_cli.runtime.memory_plan import Needs, Planner
from hipfire_cli.runtime.text_runner import TextRunner
from hipfire_cli.settings import LoadConfig
from hipfire_cli.weights.file_watch import FileWatch
from hipfire_cli.weights.gguf_file import GgufModel

_USUAL_CONTEXT = 8192  # Scratch is held for the longest text, and few are longer.
_WITHOUT_EFFECT = ("split", "gpu_layers", "draft", "mmproj", "chat_template_file", "requantize")


@dataclass
class Embedder:
    """A loaded embedder or reranker. Only one thread may use its `runner`."""

    source: Resolved
    config: LoadConfig
    device: str
    builder: TextBuilder
    runner: TextRunner
    watch: FileWatch
    ram_bytes: int  # that it may come to use, if it runs on the CPU

    def close(self) -> None:
        self.runner.backend.close()


class EmbedderBlueprint:
    """A checked model and its memory plan, in the terms of a `Blueprint`. No weight moves until `load`."""

    def __init__(self, backend: Backend, file: GgufModel, config: LoadConfig, reserved: int = 0) -> None:
        self._file, self._pooling, trained = file, pooling_of(file, config.pooling), trained_context(file)
        wanted = min(config.context or _USUAL_CONTEXT, trained)
        available = max(int((backend.free_bytes() - reserved) * (1 - HEADROOM_SHARE)), 0)
        self.backends, self.device = [backend], f"{backend.kind} ({backend.name})"
        self.layers = [range(file.metadata.scoped(file.architecture).integer("block_count"))]
        planner = Planner(cache(self._needs), backend.name, available, 0)
        self.plan = planner.plan(wanted, reducible=False, device_layers=None)
        self.plans, self.refusal = [self.plan], self.plan.refusal

    def _needs(self, context: int) -> Needs:
        runner = self._runner(counter := DryRun(self.backends[0]), context)
        return Needs(
            counter.weight_bytes, 0, counter.working_bytes, chunk_rows=max(runner.usual_rows, context)
        )

    def _runner(
        self, backend: Backend, context: int, on_upload: Callable[[int], None] = lambda _: None
    ) -> TextRunner:
        load = Loader(backend, self._file, Placement(backend), on_upload=on_upload)
        return TextRunner(backend, PooledNetwork(load, self._pooling, context), context)

    def builder(self) -> TextBuilder:
        if self._file.architecture == ENCODER:
            return EncoderTexts(self._file.metadata, self.plan.context)
        return DecoderTexts(self._file.metadata, self.plan.context, ranks=self._pooling == "rank")

    def load(self, progress: Callable[[int, int], None]) -> TextRunner:
        if self.refusal:
            raise DeviceError(self.refusal)
        done = 0

        def count(nbytes: int) -> None:
            nonlocal done
            progress(done := done + nbytes, self.plan.weights)

        runner = self._runner(self.backends[0], self.plan.context, count)
        progress(self.plan.weights, self.plan.weights)
        return runner


def place_embedder(
    file: GgufModel,
    config: LoadConfig,
    opened: ExitStack,
    note: Callable[[str], None],
    neighbours: Neighbours = ALONE,
) -> EmbedderBlueprint:
    """Plans it on the device that the config names. `opened` is given the devices to close."""

    def plan(backend: Backend) -> EmbedderBlueprint:
        return EmbedderBlueprint(backend, file, config, neighbours.promised_on(backend))

    def open_(device: str) -> Backend:
        opened.callback((backend := open_backend(device, threads=config.threads, note=note)).close)
        return backend

    if "," in config.device:
        raise UsageError("An embedder or a reranker runs on one device, so --device can name only one.")
    for name in _WITHOUT_EFFECT:
        if getattr(config, name) not in (None, "off"):
            note(f"--{name.replace('_', '-')} has no effect on an embedder or a reranker.")
    placed = plan(backend := open_(config.device))
    while placed.refusal and neighbours.make_room(config, backend.name if backend.discrete else None, note):
        placed = plan(backend)
    if placed.refusal and config.device == "auto" and backend.kind != "cpu":
        note(f"The model does not fit {backend.name}, so it runs on the CPU.")
        backend.close()
        placed = plan(open_("cpu"))
    if (config.context or 0) > placed.plan.context:
        note(f"This model reads at most {placed.plan.context} tokens of a text, so that is its context.")
    return placed


def load_embedder(
    target: Resolved, config: LoadConfig, reporter: Reporter, neighbours: Neighbours
) -> Embedder:
    watch = FileWatch([target.model])
    with ExitStack() as on_failure:
        placed = place_embedder(target.model, config, on_failure, reporter.note, neighbours)
        builder = placed.builder()
        runner = placed.load(lambda done, total: reporter.progress(f"Loading {target.name}", done, total))
        on_failure.pop_all()
    return Embedder(
        target,
        config,
        placed.device,
        builder,
        runner,
        watch,
        placed.plan.total * (runner.backend.kind == "cpu"),
    )

"""A `Model`: the weights on their devices, with the drafter and the memory for sequences."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.devices import open_backend
from hipfire_cli.decoding.costs import CostFile, CostTable
from hipfire_cli.decoding.speculator import Speculator
from hipfire_cli.drafters import KINDS
from hipfire_cli.drafters.drafter import Drafter
from hipfire_cli.errors import DeviceError, ModelError
from hipfire_cli.families.towers.base import Tower
from hipfire_cli.hub.cards import RowCosts
from hipfire_cli.hub.resolve import Resolved
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.loading.files import Files, load_text, usable_sampling
from hipfire_cli.loading.neighbours import ALONE, Neighbours
from hipfire_cli.loading.placing import Placer
from hipfire_cli.loading.tower_plan import check_tower, lacking_token, plan_tower
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.attachments import Sight
from hipfire_cli.request.prompt_builder import Capacity, PromptBuilder
from hipfire_cli.runtime.busiest_experts import BusiestExperts
from hipfire_cli.runtime.picture_encoder import PictureEncoder
from hipfire_cli.runtime.prefix_cache import PrefixCache
from hipfire_cli.runtime.prefix_files import PrefixFiles, build_digest, prepare_folder
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.sequence_pool import SequencePool
from hipfire_cli.settings import MAX_DEPTH, LoadConfig
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.file_watch import FileWatch, identity
from hipfire_cli.weights.gguf_file import GgufModel


@dataclass
class Model:
    """A loaded model. Only the thread that runs its passes may use it."""

    source: Resolved
    config: LoadConfig
    tokenizer: Tokenizer
    device: str
    runner: Runner
    speculator: Speculator
    pool: SequencePool
    cost_file: CostFile
    watch: FileWatch
    busiest_experts: BusiestExperts | None
    load_s: float
    ram_bytes: int  # that its layers on the CPU may come to use

    def close(self) -> None:
        """Saves what a later load can use, and frees the devices."""
        with ExitStack() as devices:
            for backend in self.runner.backends:
                devices.callback(backend.close)
            self.pool.prefixes.close()
            if self.busiest_experts:
                with suppress(DeviceError):  # A fault has been reported already.
                    self.busiest_experts.save()


def load(files: Files, reporter: Reporter, neighbours: Neighbours = ALONE) -> tuple[Model, PromptBuilder]:
    """Puts the files' weights on their devices. Any refusal comes before the first of them moves."""
    started = time.perf_counter()
    target, config, note = files.target, files.config, reporter.note
    watch = FileWatch([*files.models, *filter(None, [files.tower])])
    if config.cache_dir:
        prepare_folder(config.cache_dir)
    tokenizer, template = load_text(files, note)

    with ExitStack() as on_failure:
        placer = Placer(files, note, neighbours)
        if placer.tower and (fault := lacking_token(placer.tower, tokenizer)):
            if config.mmproj:
                raise ModelError(fault)
            placer.tower = None
        large, small, _ = placer.place(on_failure)
        if placer.tower and config.mmproj:
            check_tower(placer.tower, large.backends[-1])
        if large.refusal and neighbours is ALONE:
            raise DeviceError(
                f"{large.refusal}. If `hipfire ps` lists models, `hipfire stop` frees their memory"
            )
        runner, drafting = large.load(partial(reporter.progress, f"Loading {target.name}"), note)
        runner.prepass = config.penalty_prepass
        if placer.tower:
            runner.encoder = _picture_encoder(placer.tower, large, runner, config, note)
        if small and files.draft:
            drafting = small.load(partial(reporter.progress, f"Loading {files.draft.name}"), note).trunk
            drafting.prepass = config.penalty_prepass
        drafter = KINDS[files.kind].make(drafting, runner) if drafting else None

        cost_file = CostFile(
            config.data_directory / "costs",
            device=" + ".join(backend.name for backend in large.backends),
            model=target.model.label,
            placement=large.placement,
            state_quant=config.state_types,
            weights=_fingerprint(target.model),
            drafter=_fingerprint(files.models[-1]) if drafter else None,
        )
        # The published fits were measured on one card, with whole layers of experts on the host.
        comparable = len(large.backends) == 1 and not (large.plan.expert_cache or large.on_disk)
        published = target.card.row_costs.get(runner.backend.target) if target.card and comparable else None
        table = _cost_table(cost_file, published, drafter, note)
        speculator = Speculator(runner, drafter, table, config, drafter_file=files.models[-1].path)
        pool = SequencePool(speculator.new_sequence, runner.context, config.parallel, large.spare)
        pool.prefixes = _prefix_cache(files, large, pool.latest, note)
        busiest = None
        if caches := runner.expert_caches:
            busiest = BusiestExperts(
                config.data_directory / "experts" / f"{identity(target.model)[:16]}.json", caches
            )
            busiest.load()
        on_failure.pop_all()
    drafts = (drafter.name, drafter.most_depth) if drafter else (None, MAX_DEPTH)
    capacity = Capacity(runner.context, runner.vocabulary, *drafts)
    sight = Sight(runner.encoder.tower, runner.encoder.kernels) if runner.encoder else None
    prompts = PromptBuilder(
        tokenizer, template, config, capacity, target.card, usable_sampling(target.model), sight
    )
    load_s = time.perf_counter() - started
    plans = (pair for each in (large, small) if each for pair in zip(each.backends, each.plans, strict=True))
    ram = sum(plan.total for backend, plan in plans if backend.kind == "cpu")
    parts = runner, speculator, pool, cost_file, watch, busiest
    return Model(target, config, tokenizer, large.device, *parts, load_s, ram), prompts


def _picture_encoder(
    tower: Tower, placed: Blueprint, runner: Runner, config: LoadConfig, note: Callable[[str], None]
) -> PictureEncoder:
    plan, card = plan_tower(tower, placed, config), runner.backend
    if plan.room == "host" and card.is_gpu:

        def processor() -> Backend:
            note(f"{card.name} has no room for the vision tower, so the CPU runs it. --mmproj reserves room.")
            return open_backend("cpu", threads=config.threads)

        return PictureEncoder(tower, processor, "cpu")
    lane = runner.lanes.longest if plan.room == "borrowed" else None
    aside = (plan.weights + plan.scratch) * (plan.room == "spare")
    encoder = PictureEncoder(tower, lambda: card, f"{card.kind} {card.target}", lane, aside)
    if plan.room == "reserved":
        encoder.load()
    return encoder


def _prefix_cache(
    files: Files, placed: Blueprint, sequence: Sequence, note: Callable[[str], None]
) -> PrefixCache:
    config = files.config
    if not config.cache_dir:
        return PrefixCache(config.cache_ram << 20)
    kernels = [name for backend in placed.backends for name in (backend.kind, backend.target)]
    cuts = [layers.start for layers in placed.layers[1:]]
    key = json.dumps([*map(identity, files.models), *kernels, *cuts, config.state_types])
    layouts = [each.layout for each in (sequence, *sequence.followers.values())]
    build = build_digest(placed.backends) + "+offload" * bool(placed.offloaded)
    stored = PrefixFiles(config.cache_dir, config.cache_disk << 20, key, build, layouts, note)
    return PrefixCache(config.cache_ram << 20, stored)


def _fingerprint(file: GgufModel) -> str:
    """A digest of the shapes and types of its tensors, which are all that times depend on."""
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

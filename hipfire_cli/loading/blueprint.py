"""From an opened file to a model on its devices: check all of it, see that it fits, then upload it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.errors import DeviceError, PinningError, UsageError
from hipfire_cli.families.dflash import DFlash
from hipfire_cli.families.gemma4_assistant import GemmaAssistant
from hipfire_cli.families.loader import Home, Loader, Placement
from hipfire_cli.families.network import Network
from hipfire_cli.families.registry import check_architecture, load_networks, longest_context
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.families.towers.base import Tower
from hipfire_cli.ops.experts import LARGEST_BUFFER
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.reporter import SILENT, format_size
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.lanes import ChunkRows, spare_rows
from hipfire_cli.runtime.memory_plan import (
    HOST_RESERVE_BYTES,
    USEFUL_CONTEXT,
    ArenaSize,
    MemoryPlan,
    Needs,
    Planner,
)
from hipfire_cli.runtime.offload import Offload
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.stage import Share
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system import machine
from hipfire_cli.weights.draft_checkpoint import is_drafter
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.sidecar import check_sidecar, holds_head

MAX_CONTEXT = 1 << 24
_PROBE_TOKENS = 6
_PINNED_SHARE = 0.9  # of what could be pinned, which leaves some for buffers
HEADROOM_SHARE = 0.04  # of the free memory, for decode scratch, graphs and the runtime
HOST_HEADROOM_BYTES = 2 << 30  # pinned memory cannot be swapped out, so the system needs some of its own


class Runners(NamedTuple):
    trunk: Runner
    head: Runner | None


class _Measured(NamedTuple):
    """What a dry run found: each device's needs, and the arena of the trunk on each and then of the head."""

    needs: list[Needs]
    arenas: list[ArenaSize | None]


class Blueprint:
    """A checked model and its memory plan, which has room for one sequence. No weight moves until `load`.

    The first layers go to the `earlier` devices, so many to each, and all else to `backend`.
    `head_file` holds a drafter that reads taps; without it, the model's own head is used if it has one.
    Without `context`, the trained length is reduced until it fits.
    Experts that do not fit get a cache, of `expert_cache` bytes if that is given. `reserved` bytes of the
    device are left for something else. With a `tower`, prompts may have its pictures. Tests can fix the
    `expert_layers` that keep theirs on the device, and turn off the `offload` of the CPU's prefill to a
    discrete `backend`.
    """

    def __init__(
        self,
        backend: Backend,
        file: GgufModel,
        config: LoadConfig | None = None,
        *,
        earlier: Sequence[tuple[Backend, int]] = (),
        head_file: GgufModel | None = None,
        use_head: bool = True,
        context: int | None = None,
        expert_layers: int | None = None,
        expert_cache: int | None = None,
        reserved: int = 0,
        tower: Tower | None = None,
        offload: bool = True,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        check_architecture(file)
        if context is not None and not 1 <= context <= MAX_CONTEXT:
            raise UsageError(f"the context must be from 1 to {MAX_CONTEXT} tokens, not {context}")
        if context and (longest := longest_context(file)) and context > longest:
            raise UsageError(f"This model's attention changes past {longest} tokens, so -c can be no more.")
        if head_file and not is_drafter(head_file):
            check_sidecar(head_file, file)
        if head_file and head_file.architecture != file.architecture:
            check_architecture(head_file)
        self._file, self._config = file, config or LoadConfig(draft_vocabulary=0)
        self._tower = tower
        self._head_file = (head_file or (file if holds_head(file) else None)) if use_head else None
        self.backends = [*(each for each, _ in earlier), backend]
        cuts = [*accumulate((count for _, count in earlier), initial=0), trunk_layers(Keys(file))]
        self.layers = [range(*ends) for ends in pairwise(cuts)]
        measure, self.last_cut, self.offloaded = self._count_needs(offload and backend.discrete, note)
        self._measured = cache(measure)

        trained = trained_context(file)
        if context and context > trained:
            note(
                f"The context of {context} tokens is longer than the {trained} that the model was trained on."
            )
        wanted, ram = (
            context or trained,
            None if self._config.expert_ram is None else self._config.expert_ram << 20,
        )
        self._planners = planners = list(
            _planners(self.backends, self._needs, wanted, expert_cache, ram, reserved)
        )
        kept = [None if expert_layers is None else max(expert_layers - own.start, 0) for own in self.layers]

        def plans(length: int, *, reducible: bool) -> list[MemoryPlan]:
            pairs = zip(planners, kept, strict=True)
            return [each.plan(length, reducible=reducible, device_layers=count) for each, count in pairs]

        self.plans = plans(wanted, reducible=context is None)
        if not self.refusal and len(lengths := {plan.context for plan in self.plans}) > 1:
            self.plans = plans(min(lengths), reducible=False)
        cached = self.on_disk or any(each.discrete for each in self.backends)
        on_gpu = any(each.is_gpu for each in self.backends)
        for flag, given, applies in (
            ("--expert-cache", expert_cache, cached),
            ("--expert-ram", ram is not None, on_gpu),
        ):
            if given and not applies:
                note(f"{flag} has no effect: {backend.name} uses the host's memory.")
            elif given and not any(each.experts for each in self._needs(wanted)):
                note(f"{flag} has no effect: this model has no experts.")
        # Whether more free memory would give a better plan.
        spills = any(plan.host_experts for plan in self.plans) and expert_layers is None and not expert_cache
        self.cramped = bool(self.refusal) or self.plan.context < wanted or spills
        if not self.refusal:
            if self.plan.context < wanted:
                note(f"The context is reduced from {wanted} to {self.plan.context} tokens to fit in memory.")
            for each, plan in zip(self.backends, self.plans, strict=True):
                _explain_experts(plan, each, note)

    def _needs(self, context: int) -> list[Needs]:
        return self._measured(context).needs

    @property
    def plan(self) -> MemoryPlan:
        """The last device's plan."""
        return self.plans[-1]

    @property
    def on_disk(self) -> bool:
        return any(plan.disk_experts for plan in self.plans)

    @property
    def refusal(self) -> str | None:
        for backend, layers, plan in zip(self.backends, self.layers, self.plans, strict=True):
            if plan.refusal:
                share = f"{_layers(layers)} cannot go on {backend.id}: "
                return share * (len(self.plans) > 1) + plan.refusal
        return None

    @property
    def device(self) -> str:
        if len(self.backends) == 1:
            return f"{self.backends[0].kind} ({self.backends[0].name})"
        shares = zip(self.backends, self.layers, strict=True)
        return " + ".join(f"{backend.id} ({backend.name}; {_layers(own)})" for backend, own in shares)

    @property
    def placement(self) -> str:
        """Where the layers and experts lie, as part of a cost table's key."""
        if len(self.plans) == 1:
            return self.plan.placement
        return " + ".join(
            f"{len(own)} {plan.placement}" for own, plan in zip(self.layers, self.plans, strict=True)
        )

    @property
    def spare(self) -> int:
        """What further sequences may take of all devices, before the first is full."""
        caches = sum(plan.caches for plan in self.plans)
        return min(plan.spare * caches // plan.caches for plan in self.plans if plan.caches)

    def load(
        self,
        progress: Callable[[int, int], None] = lambda *_: None,
        note: Callable[[str], None] = SILENT.note,
    ) -> Runners:
        """Uploads the weights. `progress` gets the bytes done and in all."""
        if self.refusal:
            raise DeviceError(self.refusal)
        placements: list[Placement] = []
        try:
            return self._load(placements, progress, note)
        except PinningError:
            if self.on_disk or not any(plan.host_experts for plan in self.plans):
                raise
        pinned = [each.pinned_bytes for each in placements]
        del placements
        gc.collect()  # so that what was loaded is freed
        for at, (planner, plan) in enumerate(zip(self._planners, self.plans, strict=True)):
            if plan.host_experts:
                short = replace(planner, ram=int(pinned[at] * _PINNED_SHARE))
                self.plans[at] = short.plan(plan.context, reducible=False, device_layers=None)
                note(f"Only {format_size(pinned[at])} of the host's memory could be pinned.")
                _explain_experts(self.plans[at], self.backends[at], note)
        if self.refusal:
            raise DeviceError(self.refusal)
        return self._load([], progress, note)

    def _load(
        self, placements: list[Placement], progress: Callable[[int, int], None], note: Callable[[str], None]
    ) -> Runners:
        (needs, arenas), done = self._measured(self.plan.context), 0
        weights = sum(own.weights for own in needs)

        def count(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            progress(done, weights)

        for backend, plan, own in zip(self.backends, self.plans, needs, strict=True):
            cached = own.experts[plan.device_layers :] if backend.discrete or plan.disk_experts else ()
            kept = plan.device_layers if plan.host_experts else None
            placements.append(
                Placement(
                    backend, kept, cached, plan.cached_share, plan.host_experts if plan.disk_experts else None
                )
            )
        homes = self._homes(self.backends, placements)
        networks = load_networks(replace(self._loader(homes), on_upload=count), self._head_file)
        chunks = ChunkRows(self.plan.own_chunk, self.plan.chunk if self.plan.borrowed else 0, pauses=True)
        shares = _shares(self.backends, homes, self.offloaded, arenas)
        runners = _runners(shares, *networks, self.plan.context, chunks, arenas[-1])
        for runner in filter(None, runners):
            runner.record_prefill()
        for tier in runners.trunk.disk_tiers:
            tier.pin()
            if len(tier.ram) < tier.planned_ram_slots:
                pinned = format_size(len(tier.ram) * tier.slot_bytes)
                note(f"Only {pinned} of the host's memory could be pinned, so more experts stay on disk.")
        progress(weights, weights)
        for backend in self.backends:
            backend.check_replay(lambda: _probe(runners.trunk))
        return runners

    def _homes(self, backends: Sequence[Backend], placements: Sequence[Placement]) -> list[Home]:
        shares = zip(self.layers, backends, placements, strict=True)
        eight_bit = self._config.cache_type_k == "q8_0", self._config.cache_type_v == "q8_0"
        return [Home(*share, StateLayout(eight_bit)) for share in shares]

    def _loader(self, homes: Sequence[Home]) -> Loader:
        *earlier, last = homes
        return Loader(
            last.backend,
            self._file,
            last.placement,
            self._config.state_quant == "q8",
            draft_vocabulary=self._config.draft_vocabulary,
            layout=last.layout,
            earlier=tuple(earlier),
            sees=self._tower is not None,
            two_way_rows=self._tower.most_tokens if self._tower and self._tower.two_way else 0,
        )

    def _count_needs(
        self, offload: bool, note: Callable[[str], None]
    ) -> tuple[Callable[[int], _Measured], int, list[range]]:
        """Checks the file. Returns the measures by context, `last_cut`, and the layers to offload."""
        loaded = list(map(DryRun, self.backends))
        homes = self._homes(loaded, list(map(Placement, loaded)))
        trunk, head = load_networks(self._loader(homes), self._head_file)
        if (first := self.layers[-1].start) > trunk.last_cut:
            raise UsageError(
                f"The model cannot be split at layer {first}: later layers or its assistant read the "
                f"cache of layer {trunk.last_cut}. Give the last device at least "
                f"{len(trunk.layers) - trunk.last_cut} layers."
            )
        offloaded = _layers_to_offload(homes, loaded, note) if offload else []

        def measure(context: int) -> _Measured:
            running = list(map(DryRun, self.backends))
            shares = _shares(running, homes, offloaded, [None] * len(homes))
            runners = _runners(shares, trunk, head, context, ChunkRows(pauses=True), None)
            rows, drafting = runners.trunk.chunk_rows, runners.head.record_prefill() if runners.head else []
            arenas = [_arena_of(plan, trunk.most_chunk_rows) for plan in runners.trunk.record_prefill()]
            arenas.append(_arena_of(drafting[0], 0) if drafting else None)
            for run, arena in zip(running, arenas, strict=False):
                run.working_bytes += arena.nbytes + arena.bytes_for(spare_rows(rows)) if arena else 0
            running[-1].working_bytes += arenas[-1].nbytes if arenas[-1] else 0
            before, found = [each.working_bytes for each in running], []
            for runner in filter(None, runners):
                runner.new_sequence()
            for home, load, run, scratch, arena in zip(homes, loaded, running, before, arenas, strict=False):
                # Warming up takes a short sequence more, which has whole sliding windows all the same.
                more = load.working_bytes + home.layout.state_bytes * (not home.layout.recurrent)
                if home.layers in offloaded[:1]:  # What the card pins is the host's memory, counted once.
                    more += running[-1].pinned_bytes
                movable, caches = home.placement.layer_bytes * load.is_card, run.working_bytes - scratch
                found.append(
                    Needs(
                        load.weight_bytes, caches, scratch + more, movable, trunk.token_bytes, rows,
                        arena if len(homes) == 1 else None, home.placement.experts,
                    )
                )  # fmt: skip
            return _Measured(found, arenas)

        return measure, trunk.last_cut, offloaded


def trained_context(file: GgufModel) -> int:
    return min(Keys(file).size("context_length", 1 << 62), longest_context(file) or MAX_CONTEXT, MAX_CONTEXT)


def _layers(layers: range) -> str:
    return f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"


def _planners(
    backends: Sequence[Backend],
    needs: Callable[[int], list[Needs]],
    context: int,
    expert_cache: int | None,
    ram: int | None,
    reserved: int,
) -> Iterator[Planner]:
    """A planner for each device. Those that draw on one memory divide it in proportion to their needs."""

    def own_needs(index: int, length: int) -> Needs:
        return needs(length)[index]

    def own_share(sizes: dict[Backend, int], backend: Backend) -> float:
        return (sizes[backend] + 1) / (sum(sizes.values()) + len(sizes))

    usual = dict(zip(backends, needs(min(context, USEFUL_CONTEXT) if backends[1:] else context), strict=True))
    totals = {backend: own.weights + own.caches + own.scratch for backend, own in usual.items()}
    experts = {backend: sum(own.experts) for backend, own in usual.items()}
    for index, backend in enumerate(backends):
        twins = {other: total for other, total in totals.items() if other.id == backend.id}
        in_ram = sum(total for other, total in totals.items() if other.ram_backed and other not in twins)
        free = (backend.free_bytes() - (0 if backend.is_card else in_ram)) * own_share(twins, backend)
        available = int((free - reserved * (backend is backends[-1])) * (1 - HEADROOM_SHARE))
        host_free = machine.available_memory() - HOST_HEADROOM_BYTES - in_ram if backend.is_card else 0
        most = backend.most_pinned()
        pinned = most if ram is None and most is not None and most < host_free - HOST_RESERVE_BYTES else ram
        yield Planner(
            partial(own_needs, index),
            backend.name,
            max(available, 0),
            max(int(host_free * own_share(experts, backend)), 0),
            expert_cache,
            unified=backend.is_card and not backend.discrete,
            ram_backed=backend.ram_backed and not backend.discrete,
            reads_disk=backend.is_gpu,
            most_cache=backend.most_cache,
            ram=None if pinned is None else int(pinned * own_share(experts, backend)),
        )


def _layers_to_offload(
    homes: Sequence[Home], loaded: Sequence[DryRun], note: Callable[[str], None]
) -> list[range]:
    """The CPU's layers, if they are dense and the host has room for a second copy."""
    dense = {
        home.layers: load.weight_bytes
        for home, load in zip(homes, loaded, strict=True)
        if not (load.is_card or home.placement.layer_bytes)
    }
    if dense and 2 * sum(dense.values()) + HOST_RESERVE_BYTES > machine.available_memory():
        note("The host has no room to pin a copy of the CPU's layers, so prompts are read more slowly.")
        return []
    return list(dense)


def _arena_of(plan: Plan, most_rows: int) -> ArenaSize | None:
    if not plan.arena_bytes:
        return None
    return ArenaSize(
        plan.rows, plan.arena_bytes, min(most_rows, plan.rows * LARGEST_BUFFER // plan.largest_bytes)
    )


def _shares(
    backends: Sequence[Backend],
    homes: Sequence[Home],
    offloaded: Sequence[range],
    arenas: Sequence[ArenaSize | None],
) -> list[Share]:
    return [
        Share(
            Workspace(backend), home.layers, home.layout, arena,
            Offload(backend, backends[-1]) if home.layers in offloaded else None, home.placement.cache,
        )
        for backend, home, arena in zip(backends, homes, arenas, strict=False)
    ]  # fmt: skip


def _runners(
    shares: Sequence[Share], trunk: Network, head: Network | None, context: int, chunks: ChunkRows,
    head_arena: ArenaSize | None,
) -> Runners:  # fmt: skip
    runner, drafting = Runner(shares, trunk, context, chunks), None
    if head:
        share = Share(shares[-1].workspace, range(len(head.layers)), head.layout, head_arena)
        drafting = Runner([share], head, context, ChunkRows())
        runner.expose(head.taps)
        if not isinstance(head, DFlash | GemmaAssistant):  # A head's next draft starts from its own state.
            drafting.expose([drafting.last_tap])
    return Runners(runner, drafting)


def _probe(runner: Runner) -> NDArray[np.float32]:
    """Replays each of two graphs at a new position, which a faulty runtime would miss."""
    sequence, last, logits = runner.new_sequence(_PROBE_TOKENS), runner.vocabulary - 1, []
    for ids in [0], [last], [last, 0], [0, last]:
        if sequence.position + len(ids) <= sequence.capacity:
            logits.append(runner.logits(Span(sequence, ids)))
            sequence.commit(len(ids))
    return np.concatenate(logits)


def _explain_experts(plan: MemoryPlan, backend: Backend, note: Callable[[str], None]) -> None:
    if not plan.host_experts:
        return
    if plan.disk_experts:
        shares = f"{plan.cached_share:.0%} of them, and RAM {plan.ram_share:.0%}"
        note(f"{format_size(plan.disk_experts)} of experts are read from disk. The card caches {shares}.")
        return
    layers = f"{plan.expert_layers - plan.device_layers} of {plan.expert_layers} layers"
    cached = f"and the card caches {plan.cached_share:.0%} of them" if plan.expert_cache else "which is slow"
    how = cached if backend.discrete else "where the GPU reads them"
    note(f"The experts of {layers} ({format_size(plan.host_experts)}) stay in host memory, {how}.")
    if machine.available_memory() - HOST_HEADROOM_BYTES - plan.host_experts < HOST_RESERVE_BYTES:
        note("That leaves the host little memory, which can stall the GPU. Close other programs.")

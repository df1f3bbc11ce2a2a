"""Decides which devices a model runs on, and how many layers each gets."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.devices import open_backend, open_others
from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.loading.blueprint import Blueprint, trained_context
from hipfire_cli.loading.files import Files
from hipfire_cli.loading.neighbours import ALONE, Neighbours
from hipfire_cli.loading.tower_plan import reserved_bytes, usable_tower
from hipfire_cli.runtime.memory_plan import USEFUL_CONTEXT

_DEFAULT_DRAFT_CONTEXT = 32768
_USEFUL_CHUNK = 8192


class Placed(NamedTuple):
    target: Blueprint
    draft: Blueprint | None
    notes: list[str]


class Placer:
    """Opens the devices that the config names, and plans the model on them. A drafter goes on the last."""

    def __init__(self, files: Files, note: Callable[[str], None], neighbours: Neighbours = ALONE) -> None:
        self.config, self.note, self._neighbours = files.config, note, neighbours
        self.target, self.head, self.draft = files.target.model, files.head, files.draft and files.draft.model
        self.tower = usable_tower(files, note)

    def place(self, opened: ExitStack) -> Placed:
        """The plans of the model and of a draft model. `opened` is given the devices to close."""
        named = self.config.device.split(",")
        backends = [self._open(device, opened) for device in named]
        if self.config.gpu_layers:
            backends = self._with_cpu(backends, opened)
        try:
            placed = self._divide(backends)
        except ModelError as fault:
            if not self.head or self.config.draft or self.config.spec != "auto":
                raise
            self.head = None
            placed = self._divide(backends)  # which fails again if the head was not at fault
            self.note(f"The MTP head is left out: {str(fault.__cause__ or fault).rstrip('.')}.")
        while self._made_room(placed, backends):
            placed = self._divide(backends)
        overflows = placed.target.refusal or (placed.target.on_disk and self.config.expert_ram is None)
        if overflows and named == ["auto"] and not self._counts_given:
            placed = self._spill(backends, opened) or placed
        if self.head and not self.config.draft and self.config.spec == "auto":
            placed = self._making_do(placed, backends[: len(named) + bool(self.config.gpu_layers)])
        for idle in (each for each in backends if each not in placed.target.backends):
            if len(named) > 1 and not self.config.split:
                placed.notes.append(f"{idle.id} gets no layers. --split gives it some.")
            idle.close()
        for message in placed.notes:
            self.note(message)
        return placed

    def _making_do(self, placed: Placed, backends: Sequence[Backend]) -> Placed:
        """Leaves out the MTP head if a disk tier needs its room: every short chunk reads the whole disk."""
        plan = placed.target.plan
        cramped = (
            placed.target.on_disk and plan.chunk < min(_USEFUL_CHUNK, plan.context) and len(backends) == 1
        )
        if self.config.expert_cache or not (plan.expert_layers and (placed.target.refusal or cramped)):
            return placed
        head, self.head = self.head, None
        without = self._divide(backends)
        if not without.target.on_disk or (
            not placed.target.refusal and without.target.plan.chunk <= plan.chunk
        ):
            self.head = head
            return placed
        without.notes.append("The MTP head is left out, to make room for experts.")
        return without

    def _spill(self, backends: list[Backend], opened: ExitStack) -> Placed | None:
        """Adds the machine's other devices to `backends`. None if the model does not fit them all either."""
        (best,) = backends
        for other in open_others(
            best, threads=self.config.threads, graphs=self.config.graphs, note=self.note
        ):
            opened.callback(other.close)
            backends.append(other)
        if (
            len(backends) == 1
            or (placed := self._divide(slowest_first(backends))).target.refusal
            or placed.target.on_disk
        ):
            return None
        placed.notes.insert(0, f"The model does not fit {best.name}, so it runs on {placed.target.device}.")
        return placed

    @property
    def _counts_given(self) -> bool:
        return bool(self.config.split or self.config.gpu_layers)

    def _open(self, device: str, opened: ExitStack) -> Backend:
        backend = open_backend(device, threads=self.config.threads, graphs=self.config.graphs, note=self.note)
        opened.callback(backend.close)
        return backend

    @property
    def _layers(self) -> int:
        return trunk_layers(Keys(self.target))

    def _with_cpu(self, backends: list[Backend], opened: ExitStack) -> list[Backend]:
        if len(backends) > 1 or self.config.split:
            raise UsageError(
                "-ngl divides the layers between one card and the CPU. For more, use only --split."
            )
        if backends[0].kind == "cpu":
            self.note("-ngl has no effect: the model runs on the CPU.")
        elif (self.config.gpu_layers or 0) < self._layers:
            return [self._open("cpu", opened), *backends]
        return backends

    def _made_room(self, placed: Placed, backends: Sequence[Backend]) -> bool:
        """Stops one idle resident model, if memory holds this one back."""
        target, draft, _ = placed
        overflows = not self._counts_given and len({each.discrete for each in target.backends}) > 1
        if not (target.cramped or overflows or (draft and draft.cramped)):
            return False
        only = backends[0].name if len(backends) == 1 and backends[0].discrete else None
        return self._neighbours.make_room(self.config, None if target.plan.host_experts else only, self.note)

    def _divide(self, backends: Sequence[Backend]) -> Placed:
        plan, split, on_card = partial(self._plan, backends), self.config.split, self.config.gpu_layers
        if split:
            check_counts(split, len(backends), self._layers)
            return plan(split, self.config.context)
        if len(backends) == 1:
            return plan([1], self.config.context)
        if on_card:
            return plan([self._layers - on_card, on_card], self.config.context)
        useful = self.config.context or min(trained_context(self.target), USEFUL_CONTEXT)

        def overfull(counts: list[int]) -> set[Backend]:
            tried = plan(counts, useful).target
            return {
                each
                for each, own in zip(tried.backends, tried.plans, strict=True)
                if own.refusal or own.disk_experts
            }

        last_cut = self._plan(backends[-1:], [1], useful).target.last_cut
        return plan(fill(backends, self._layers, last_cut, overfull), self.config.context)

    def _plan(self, backends: Sequence[Backend], counts: Sequence[int], context: int | None) -> Placed:
        """Plans these counts of layers. The last device that has any gets all that are left."""
        *earlier, (last, _) = (pair for pair in zip(backends, counts, strict=True) if pair[1])
        config, notes, draft = self.config, list[str](), None
        if self.draft:  # Past its context, it simply stops drafting.
            length = min(trained_context(self.draft), context or _DEFAULT_DRAFT_CONTEXT)
            draft = Blueprint(last, self.draft, config, use_head=False, context=length, note=notes.append)
        reserved = (draft.plan.total if draft else 0) + self._neighbours.promised_on(last)
        target = Blueprint(
            last,
            self.target,
            config,
            earlier=earlier,
            head_file=None if self.head is self.target else self.head,
            use_head=self.head is not None,
            context=context,
            expert_cache=None if config.expert_cache is None else config.expert_cache << 20,
            reserved=reserved + reserved_bytes(self.tower, config) * last.is_gpu,
            tower=self.tower,
            note=notes.append,
        )
        return Placed(target, draft, notes)


def _slowness(backend: Backend) -> int:
    """A device's class. No driver gives a bandwidth that compares across vendors, so that is all it has."""
    return 0 if backend.discrete else 1 if backend.kind != "cpu" else 2


def slowest_first(backends: Sequence[Backend]) -> list[Backend]:
    """The order that gives the best device the output and the drafter. Among equals, the first is best."""
    return sorted(backends, key=_slowness)[::-1]


def check_counts(counts: Sequence[int], devices: int, layers: int) -> None:
    spelt = f"--split {','.join(map(str, counts))}"
    if len(counts) != devices:
        noun = "devices" if len(counts) > 1 else "device"
        raise UsageError(f"{spelt} is for {len(counts)} {noun}, but --device names {devices}.")
    if sum(counts) != layers:
        raise UsageError(f"{spelt} adds up to {sum(counts)} layers, but the model has {layers}.")


def fill(
    backends: Sequence[Backend], layers: int, last_cut: int, overfull: Callable[[list[int]], set[Backend]]
) -> list[int]:
    """Each device's layers. A class takes all that it has room for, and shares that by free memory.

    `overfull` tells which devices some counts do not fit. No device begins after layer `last_cut`.
    """
    free, counts = [backend.free_bytes() + 1 for backend in backends], [0] * len(backends)
    speeds = sorted(set(map(_slowness, backends)))

    def adding(before: list[int], speed: int, count: int) -> list[int]:
        shares = [nbytes * (_slowness(each) == speed) for each, nbytes in zip(backends, free, strict=True)]
        ends = (round(count * end / sum(shares)) for end in accumulate(shares, initial=0))
        return [had + end - start for had, (start, end) in zip(before, pairwise(ends), strict=True)]

    def allowed(wanted: list[int]) -> list[int]:
        cuts = (cut if cut == layers else min(cut, last_cut) for cut in accumulate(wanted, initial=0))
        return [end - start for start, end in pairwise(cuts)]

    def room(before: list[int], speed: int, slower: int) -> int:
        left = layers - sum(before)

        def too_many(count: int) -> bool:
            tried = allowed(adding(adding(before, speed, count), slower, left - count))
            return any(_slowness(each) == speed for each in overfull(tried))

        return bisect_left(range(1, left), True, key=too_many) if too_many(left) else left

    for speed, slower in pairwise(speeds):
        counts = adding(counts, speed, room(counts, speed, slower))
    return allowed(adding(counts, speeds[-1], layers - sum(counts)))

"""Which devices a model runs on, and how it fits them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.devices import open_backend, open_others
from hipfire_cli.errors import UsageError
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.residents import stop_an_idle_one
from hipfire_cli.runtime.blueprint import Blueprint, trained_context
from hipfire_cli.runtime.memory_plan import USEFUL_CONTEXT
from hipfire_cli.runtime.split import check_counts, fill, slowest_first
from hipfire_cli.settings import Settings
from hipfire_cli.weights.gguf_file import GgufModel

_DEFAULT_DRAFT_CONTEXT = 32768


class Placed(NamedTuple):
    target: Blueprint
    draft: Blueprint | None
    notes: list[str]


@dataclass(frozen=True)
class Placer:
    """`head` holds a drafter that reads taps, and `draft` is a whole model. Both go on the last device."""

    target: GgufModel
    head: GgufModel | None
    draft: GgufModel | None
    settings: Settings
    context: int | None
    threads: int | None
    note: Callable[[str], None]

    def place(self, opened: ExitStack, *, evict: bool = False) -> Placed:
        """`opened` is given the devices to close. With `evict`, idle resident models give way."""
        named = self.settings.device.split(",")
        backends = [self._open(device, opened) for device in named]
        if self.settings.gpu_layers:
            backends = self._with_cpu(backends, opened)
        placed = self._divide(backends)
        while evict and self._made_room(placed, backends):
            placed = self._divide(backends)
        if placed.target.refusal and named == ["auto"] and not self._counts_given:
            placed = self._spill(backends, opened) or placed
        for idle in (each for each in backends if each not in placed.target.backends):
            if len(named) > 1 and not self.settings.split:
                placed.notes.append(f"{idle.id} gets no layers. --split gives it some.")
            idle.close()
        for message in placed.notes:
            self.note(message)
        return placed

    def _spill(self, backends: list[Backend], opened: ExitStack) -> Placed | None:
        """Adds the machine's other devices to `backends`. None if the model does not fit them all either."""
        (best,) = backends
        for other in open_others(best, threads=self.threads, graphs=self.settings.graphs, note=self.note):
            opened.callback(other.close)
            backends.append(other)
        if len(backends) == 1 or (placed := self._divide(slowest_first(backends))).target.refusal:
            return None
        placed.notes.insert(0, f"The model does not fit {best.name}, so it runs on {placed.target.device}.")
        return placed

    @property
    def _counts_given(self) -> bool:
        return bool(self.settings.split or self.settings.gpu_layers)

    def _open(self, device: str, opened: ExitStack) -> Backend:
        backend = open_backend(device, threads=self.threads, graphs=self.settings.graphs, note=self.note)
        opened.callback(backend.close)
        return backend

    @property
    def _layers(self) -> int:
        return trunk_layers(Keys(self.target))

    def _with_cpu(self, backends: list[Backend], opened: ExitStack) -> list[Backend]:
        if len(backends) > 1 or self.settings.split:
            raise UsageError(
                "-ngl divides the layers between one card and the CPU. For more, use only --split."
            )
        if backends[0].kind == "cpu":
            self.note("-ngl has no effect: the model runs on the CPU.")
        elif (self.settings.gpu_layers or 0) < self._layers:
            return [self._open("cpu", opened), *backends]
        return backends

    def _made_room(self, placed: Placed, backends: Sequence[Backend]) -> bool:
        """Stops one idle resident model, if memory holds this one back."""
        target, draft, _ = placed
        overflows = not self._counts_given and len({each.discrete for each in target.backends}) > 1
        if not (target.cramped or overflows or (draft and draft.cramped)):
            return False
        only = backends[0].name if len(backends) == 1 and backends[0].discrete else None
        if stopped := stop_an_idle_one(self.settings, None if target.plan.host_experts else only):
            self.note(f"The resident {stopped.model} was idle, and is stopped to make room.")
        return bool(stopped)

    def _divide(self, backends: Sequence[Backend]) -> Placed:
        plan, split, on_card = partial(self._plan, backends), self.settings.split, self.settings.gpu_layers
        if split:
            check_counts(split, len(backends), self._layers)
            return plan(split, self.context)
        if len(backends) == 1:
            return plan([1], self.context)
        if on_card:
            return plan([self._layers - on_card, on_card], self.context)
        useful = self.context or min(trained_context(self.target), USEFUL_CONTEXT)

        def overfull(counts: list[int]) -> set[Backend]:
            tried = plan(counts, useful).target
            return {each for each, own in zip(tried.backends, tried.plans, strict=True) if own.refusal}

        last_cut = self._plan(backends[-1:], [1], useful).target.last_cut
        return plan(fill(backends, self._layers, last_cut, overfull), self.context)

    def _plan(self, backends: Sequence[Backend], counts: Sequence[int], context: int | None) -> Placed:
        """The last device that has a count gets all the layers that are left."""
        *earlier, (last, _) = (pair for pair in zip(backends, counts, strict=True) if pair[1])
        settings, notes = self.settings, list[str]()
        plan = partial(
            Blueprint,
            last,
            state_quant=settings.state_quant,
            cache_types=settings.cache_types,
            note=notes.append,
        )
        draft = None
        if self.draft:  # Past its context, it simply stops drafting.
            length = min(trained_context(self.draft), context or _DEFAULT_DRAFT_CONTEXT)
            draft = plan(self.draft, use_head=False, context=length)
        target = plan(
            self.target,
            earlier=earlier,
            head_file=None if self.head is self.target else self.head,
            use_head=self.head is not None,
            context=context,
            expert_layers=settings.expert_vram_layers,
            expert_cache=None if settings.expert_cache_mib is None else settings.expert_cache_mib << 20,
            draft_vocabulary=settings.draft_vocabulary,
            offload=settings.offload,
            reserved=draft.plan.total if draft else 0,
        )
        return Placed(target, draft, notes)

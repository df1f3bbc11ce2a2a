"""From an opened file to a model on a device: check all of it, see that it fits, then upload it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends import host
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.errors import DeviceError, UsageError
from hipfire_cli.families.dflash import DFlash
from hipfire_cli.families.gemma4_assistant import GemmaAssistant
from hipfire_cli.families.loader import Loader, Placement
from hipfire_cli.families.network import Network
from hipfire_cli.families.registry import check_architecture, load_networks
from hipfire_cli.families.sizes import Keys
from hipfire_cli.ops.plan import Workspace
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.reporter import format_size
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.memory_plan import HOST_RESERVE_BYTES, MemoryPlan, Needs, Planner, landing_bytes
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.weights.draft_checkpoint import is_drafter
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.sidecar import check_sidecar, holds_head

MAX_CONTEXT = 1 << 24
_PROBE_TOKENS = 6
HEADROOM_SHARE = 0.04  # of the free memory, for decode scratch, graphs and the runtime
HOST_HEADROOM_BYTES = 2 << 30  # pinned memory cannot be swapped out, so the system needs some of its own


class Runners(NamedTuple):
    trunk: Runner
    head: Runner | None


class Blueprint:
    """A checked model and its memory plan, which has room for one sequence. No weight moves until `load`.

    `head_file` holds a drafter that reads taps; without it, the model's own head is used if it has one.
    Without `context`, the trained length is reduced until it fits.
    Without `expert_layers`, experts that do not fit get a cache, of `expert_cache`
    bytes if that is given. `reserved` bytes of the device are left for something else.
    """

    def __init__(
        self,
        backend: Backend,
        file: GgufModel,
        *,
        head_file: GgufModel | None = None,
        use_head: bool = True,
        context: int | None = None,
        state_quant: str = "f32",
        cache_types: tuple[str, str] = ("f16", "f16"),
        expert_layers: int | None = None,
        expert_cache: int | None = None,
        draft_vocabulary: int = 0,
        reserved: int = 0,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        check_architecture(file)
        if context is not None and not 1 <= context <= MAX_CONTEXT:
            raise UsageError(f"the context must be from 1 to {MAX_CONTEXT} tokens, not {context}")
        if head_file and not is_drafter(head_file):
            check_sidecar(head_file, file)
        if head_file and head_file.architecture != file.architecture:
            check_architecture(head_file)
        self._backend, self._file, self._eight_bit_state = backend, file, state_quant == "q8"
        self._head_file = (head_file or (file if holds_head(file) else None)) if use_head else None
        self._draft_vocabulary = draft_vocabulary
        self._eight_bit_cache = cache_types[0] == "q8_0", cache_types[1] == "q8_0"
        self._places_experts = backend.discrete or backend.kind != "cpu"
        self._needs = cache(self._count_needs())

        trained = min(Keys(file).size("context_length", 1 << 62), MAX_CONTEXT)
        if context and context > trained:
            note(
                f"The context of {context} tokens is longer than the {trained} that the model was trained on."
            )
        if expert_layers is not None and not self._places_experts:
            note(f"HIPFIRE_QWEN4_EXPERT_VRAM_LAYERS has no effect: {backend.name} uses the host's memory.")
        if expert_cache and not (backend.discrete and self._needs(context or trained).experts):
            cause = (
                "this model has no experts" if backend.discrete else f"{backend.name} uses the host's memory"
            )
            note(f"--expert-cache has no effect: {cause}.")
        available = int((backend.free_bytes() - reserved) * (1 - HEADROOM_SHARE))
        host_available = host.available_memory() - HOST_HEADROOM_BYTES if self._places_experts else 0
        planner = Planner(
            self._needs,
            backend.name,
            max(available, 0),
            max(host_available, 0),
            expert_cache,
            unified=self._places_experts and not backend.discrete,
            ram_backed=backend.ram_backed and not backend.discrete,
        )
        self.plan = planner.plan(context or trained, reducible=context is None, device_layers=expert_layers)
        # Whether more free memory would give a better plan.
        spills = self.plan.host_experts > 0 and expert_layers is None and not expert_cache
        self.cramped = bool(self.plan.refusal) or self.plan.context < (context or trained) or spills
        if not self.plan.refusal:
            _explain(self.plan, context or trained, backend, note)

    def load(self, progress: Callable[[int, int], None] = lambda *_: None) -> Runners:
        """`progress` gets bytes done and in all."""
        plan, backend = self.plan, self._backend
        if plan.refusal:
            raise DeviceError(plan.refusal)
        needs, done = self._needs(plan.context), 0

        def count(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            progress(done, needs.weights)

        landing = landing_bytes(needs.experts, plan.device_layers) if backend.discrete else 0
        placement = Placement(
            backend, plan.device_layers if plan.host_experts else None, landing, plan.cached_share
        )
        load = replace(self._loader(backend, placement), on_upload=count)
        runners = _runners(backend, *load_networks(load, self._head_file), plan.context)
        runners.trunk.expert_tally = placement.tally if plan.expert_cache else None
        progress(needs.weights, needs.weights)
        backend.check_replay(lambda: _probe(runners.trunk))
        return runners

    def _loader(self, backend: Backend, placement: Placement) -> Loader:
        layout = StateLayout(self._eight_bit_cache)
        return Loader(
            backend,
            self._file,
            placement,
            self._eight_bit_state,
            draft_vocabulary=self._draft_vocabulary,
            layout=layout,
        )

    def _count_needs(self) -> Callable[[int], Needs]:
        """Checks the file, and returns a function from a context to the memory that it takes."""
        loaded = DryRun(self._backend)
        load = self._loader(loaded, Placement(loaded))
        networks = load_networks(load, self._head_file)
        movable = load.placement.layer_bytes if self._places_experts else ()

        def needs(context: int) -> Needs:
            running = DryRun(self._backend)
            runners, scratch = _runners(running, *networks, context), running.working_bytes
            for runner in filter(None, runners):
                runner.new_sequence()
            caches = running.working_bytes - scratch
            # Warming up takes a short sequence more, which has whole sliding windows all the same.
            scratch += loaded.working_bytes + load.layout.state_bytes * (not load.layout.recurrent)
            return Needs(loaded.weight_bytes, caches, scratch, movable, networks[0].token_bytes)

        return needs


def _runners(backend: Backend, trunk: Network, head: Network | None, context: int) -> Runners:
    workspace = Workspace(backend)
    runners = Runners(Runner(workspace, trunk, context), Runner(workspace, head, context) if head else None)
    if runners.head:
        runners.trunk.expose(runners.head.network.taps)
        if not isinstance(head, DFlash | GemmaAssistant):  # A head's next draft starts from its own state.
            runners.head.expose([runners.head.last_tap])
    for runner in filter(None, runners):
        runner.record_prefill()
    return runners


def _probe(runner: Runner) -> NDArray[np.float32]:
    """Replays each of two graphs at a new position, which a faulty runtime would miss."""
    sequence, last, logits = runner.new_sequence(_PROBE_TOKENS), runner.vocabulary - 1, []
    for ids in [0], [last], [last, 0], [0, last]:
        if sequence.position + len(ids) <= sequence.capacity:
            logits.append(runner.logits(Span(sequence, ids)))
            sequence.commit(len(ids))
    return np.concatenate(logits)


def _explain(plan: MemoryPlan, wanted_context: int, backend: Backend, note: Callable[[str], None]) -> None:
    if plan.context < wanted_context:
        note(f"The context is reduced from {wanted_context} to {plan.context} tokens to fit in memory.")
    if not plan.host_experts:
        return
    layers = f"{plan.expert_layers - plan.device_layers} of {plan.expert_layers} layers"
    cached = f"and the card caches {plan.cached_share:.0%} of them" if plan.expert_cache else "which is slow"
    how = cached if backend.discrete else "where the GPU reads them"
    note(f"The experts of {layers} ({format_size(plan.host_experts)}) stay in host memory, {how}.")
    if plan.host_available - plan.host_experts < HOST_RESERVE_BYTES:
        note("That leaves the host little memory, which can stall the GPU. Close other programs.")

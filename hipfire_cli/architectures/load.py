"""From an opened file to a model on a device: check all of it, see that it fits, then upload it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from hipfire_cli.architectures.families import check_architecture, load_networks
from hipfire_cli.architectures.loader import Keys, Loader
from hipfire_cli.architectures.memory_plan import MemoryPlan, Needs, Planner, landing_bytes
from hipfire_cli.architectures.model import Model
from hipfire_cli.architectures.placement import Placement
from hipfire_cli.backends import host
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.survey import Survey
from hipfire_cli.errors import DeviceError, UsageError
from hipfire_cli.reporter import format_size
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.sidecar import check_sidecar, holds_head

MAX_CONTEXT = 1 << 24
HEADROOM_SHARE = 0.04  # of the free memory, for decode scratch, graphs and the runtime
HOST_HEADROOM_BYTES = 2 << 30  # pinned memory cannot be swapped out, so the system needs some of its own


class Blueprint:
    """A checked model and its memory plan. No weight moves until `load`.

    Without `head_file`, the model's own head is used if it has one. Without `context`, the trained length is
    reduced until it fits. Without `expert_layers`, as many layers as fit keep their experts on the device.
    `reserved` bytes of the device are left for something else.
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
        expert_layers: int | None = None,
        reserved: int = 0,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        check_architecture(file)
        if context is not None and not 1 <= context <= MAX_CONTEXT:
            raise UsageError(f"the context must be from 1 to {MAX_CONTEXT} tokens, not {context}")
        if head_file:
            check_sidecar(head_file, file)
        self._backend, self._file, self._eight_bit_state = backend, file, state_quant == "q8"
        self._head_file = (head_file or (file if holds_head(file) else None)) if use_head else None
        self._needs = cache(self._survey)

        trained = min(Keys(file).size("context_length", 1 << 62), MAX_CONTEXT)
        if context and context > trained:
            note(
                f"The context of {context} tokens is longer than the {trained} that the model was trained on."
            )
        if expert_layers is not None and not backend.discrete:
            note(f"HIPFIRE_QWEN4_EXPERT_VRAM_LAYERS has no effect: {backend.name} uses the host's memory.")
        available = int((backend.free_bytes() - reserved) * (1 - HEADROOM_SHARE))
        host_available = host.available_memory() - HOST_HEADROOM_BYTES if backend.discrete else 0
        planner = Planner(self._needs, backend.name, max(available, 0), max(host_available, 0))
        self.plan = planner.plan(context or trained, reducible=context is None, device_layers=expert_layers)
        if not self.plan.refusal:
            _explain(self.plan, context or trained, note)

    def load(self, progress: Callable[[int, int], None] = lambda *_: None) -> Model:
        """`progress` gets bytes done and in all."""
        plan, backend = self.plan, self._backend
        if plan.refusal:
            raise DeviceError(plan.refusal)
        needs, done = self._needs(plan.context), 0

        def count(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            progress(done, needs.weights)

        placement = Placement(backend, plan.device_layers, landing_bytes(needs.experts, plan.device_layers))
        load = Loader(backend, self._file, plan.context, placement, self._eight_bit_state, count)
        model = Model(
            backend, *load_networks(load, self._head_file), plan.context, load.state, plan.placement
        )
        model.reserve_scratch()
        progress(needs.weights, needs.weights)
        backend.check_replay(
            lambda: np.concatenate([model.logits([token]) for token in (0, model.vocabulary - 1)])
        )
        model.reset()
        return model

    def _survey(self, context: int) -> Needs:
        counted = Survey(self._backend)
        load = Loader(counted, self._file, context, Placement(counted), self._eight_bit_state)
        networks, caches = load_networks(load, self._head_file), counted.working_bytes
        Model(counted, *networks, context, load.state, "").reserve_scratch()
        movable = load.placement.layer_bytes if self._backend.discrete else ()
        return Needs(counted.weight_bytes, caches, counted.working_bytes - caches, movable)


def _explain(plan: MemoryPlan, wanted_context: int, note: Callable[[str], None]) -> None:
    if plan.context < wanted_context:
        note(f"The context is reduced from {wanted_context} to {plan.context} tokens to fit in memory.")
    if plan.host_experts:
        layers = f"{plan.expert_layers - plan.device_layers} of {plan.expert_layers} layers"
        note(
            f"The experts of {layers} ({format_size(plan.host_experts)}) stay in host memory, which is slow."
        )

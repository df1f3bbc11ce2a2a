"""From an opened file to a model on a device: check all of it, see that it fits, then upload it."""

from collections.abc import Callable

import numpy as np

from hipfire_cli.architectures.families import check_architecture, load_networks
from hipfire_cli.architectures.loader import Keys, Loader
from hipfire_cli.architectures.model import Model
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.survey import Survey
from hipfire_cli.errors import DeviceError, UsageError
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.sidecar import check_sidecar, holds_head

MAX_CONTEXT = 1 << 24
CONTEXT_STEP = 256  # a reduced context is a multiple of this
HEADROOM_SHARE = 0.04  # of the free memory, for decode scratch, graphs and the runtime


def load_model(
    backend: Backend,
    file: GgufModel,
    *,
    head_file: GgufModel | None = None,
    use_head: bool = True,
    context: int | None = None,
    state_quant: str = "f32",
    expert_layers: int | None = None,
    note: Callable[[str], None] = lambda _: None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Without `head_file`, the model's own head is used if it has one.

    Without `context`, the trained length is reduced until it fits. `progress` gets bytes done and in all.
    """
    check_architecture(file)
    if context is not None and not 1 <= context <= MAX_CONTEXT:
        raise UsageError(f"the context must be from 1 to {MAX_CONTEXT} tokens, not {context}")
    if head_file:
        check_sidecar(head_file, file)
    head_source = (head_file or (file if holds_head(file) else None)) if use_head else None

    def build(target: Backend, context: int, on_upload: Callable[[int], None] = lambda _: None) -> Model:
        load = Loader(target, file, context, state_quant == "q8", on_upload)
        network, head = load_networks(load, head_source)
        model = Model(target, network, head, context, load.state, "device")
        model.reserve_scratch()
        return model

    def survey(context: int) -> Survey:
        counted = Survey(backend)
        build(counted, context)
        return counted

    trained = min(Keys(file).size("context_length", 1 << 62), MAX_CONTEXT)
    if context and context > trained:
        note(f"The context of {context} tokens is longer than the {trained} that the model was trained on.")
    needs = survey(context or trained)
    context = _fit(backend, needs, survey, context or trained, reducible=context is None, note=note)
    model = build(backend, context, _counter(progress, needs.weight_bytes))
    backend.check_replay(
        lambda: np.concatenate([model.logits([token]) for token in (0, model.vocabulary - 1)])
    )
    model.reset()
    return model


def _fit(
    backend: Backend,
    needs: Survey,
    survey: Callable[[int], Survey],
    context: int,
    *,
    reducible: bool,
    note: Callable[[str], None],
) -> int:
    """The context to load with."""
    free = backend.free_bytes() * (1 - HEADROOM_SHARE)
    if needs.total_bytes <= free:
        return context
    shortest = min(context, CONTEXT_STEP)
    least = survey(shortest).total_bytes
    shortfall = f"but {backend.name} has {free / 1e9:.1f} GB available"
    if least > free:
        raise DeviceError(
            f"the model needs {least / 1e9:.1f} GB ({needs.weight_bytes / 1e9:.1f} GB of weights), "
            f"{shortfall}. Use a smaller model or another device"
        )
    fitting = shortest + int((free - least) / (needs.total_bytes - least) * (context - shortest))
    fitting -= fitting % CONTEXT_STEP
    if not reducible:
        raise DeviceError(
            f"with a context of {context} tokens the model needs {needs.total_bytes / 1e9:.1f} GB, "
            f"{shortfall}. -c {fitting} would fit"
        )
    note(f"The context is reduced from {context} to {fitting} tokens to fit in memory.")
    return fitting


def _counter(progress: Callable[[int, int], None] | None, total: int) -> Callable[[int], None]:
    done = 0

    def add(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    return add

"""Where a pass's time goes, op by op."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hipfire_cli.backends.abi import Arguments
from hipfire_cli.backends.base import Backend, Launch, Step
from hipfire_cli.backends.memory import Matrix
from hipfire_cli.engine import Engine
from hipfire_cli.errors import ContextError
from hipfire_cli.measure.workloads import distinct_tokens
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Output

_REPEATS = 5
_PREFILL_ROWS = 512


@dataclass(frozen=True)
class OpTime:
    """Totals over one pass. `bytes` counts weights, and each expert that any row chose once."""

    op: str
    calls: int
    launches: int
    ms: float
    bytes: int
    gb_s: float


@dataclass(frozen=True)
class PassProfile:
    """One pass's ops. `distinct_experts` is the mean over layers, without the shared expert."""

    prefill: bool
    rows: int
    depth: int
    distinct_experts: float | None
    ops: list[OpTime]


@dataclass(frozen=True)
class Profile:
    model: str
    device: str
    passes: list[PassProfile]


def profile(engine: Engine, depths: Sequence[int], drafts: int) -> Profile:
    """Times, at each depth, an AR step, the pass that verifies `drafts` tokens, and a prefill."""
    runner, passes = engine.loaded.runner, []
    for depth in depths:
        room = runner.context - depth
        if room <= drafts:
            raise ContextError(
                f"Depth {depth} leaves no room in a context of {runner.context}. Lower --depth, or raise -c."
            )
        kinds = [(1, False), (drafts + 1, False), (min(_PREFILL_ROWS, runner.chunk_rows, room), True)]
        passes += [_profile_pass(engine, rows, depth, prefill) for rows, prefill in kinds]
    return Profile(engine.model, engine.device, passes)


def _profile_pass(engine: Engine, rows: int, depth: int, prefill: bool) -> PassProfile:
    """Times each kind of op over all layers at once, so that its weights are as cold as in a pass."""
    steps = _steps_on_distinct_tokens(engine, rows, depth, prefill)
    experts = list(_distinct_experts(steps, rows))
    kinds: dict[tuple[Backend, str], list[tuple[Step, int]]] = defaultdict(list)
    for (backend, step), chosen in zip(steps, experts, strict=True):
        nbytes = sum(w.nbytes * min(chosen or 1, w.experts) for w in _matrices(step.arguments))
        where = f" on {backend.id}" if len(engine.loaded.runner.backends) > 1 else ""
        kinds[backend, _label(step) + where].append((step, nbytes))
    ops = []
    for (backend, label), members in kinds.items():
        ms, nbytes = _time(backend, [step for step, _ in members], rows), sum(nbytes for _, nbytes in members)
        launches = (
            len(members) if backend.kind == "cpu" else sum(_launches(step, rows) for step, _ in members)
        )
        ops.append(OpTime(label, len(members), launches, ms, nbytes, nbytes / ms / 1e6))
    return PassProfile(prefill, rows, depth, _mean(experts), ops)


def mean_distinct_experts(engine: Engine, rows: int) -> float | None:
    """How many routed experts a layer reads for a window of distinct tokens."""
    steps = _steps_on_distinct_tokens(engine, rows, 0, prefill=False)
    return _mean(list(_distinct_experts(steps, rows)))


def _steps_on_distinct_tokens(
    engine: Engine, rows: int, depth: int, prefill: bool
) -> list[tuple[Backend, Step]]:
    runner, sequence = engine.loaded.runner, engine.scheduler.claim()
    ids = list(itertools.islice(distinct_tokens(runner.vocabulary, seed=3), depth + rows))
    for start in range(0, depth, runner.chunk_rows):
        runner.prefill(Span(sequence, ids[start : min(start + runner.chunk_rows, depth)]))
    span = Span(sequence, ids[depth:])
    ran = runner.run_prefill(span, Output.STATE) if prefill else runner.run_decode([span], Output.CANDIDATES)
    return [step for part in ran.passes for step in part.steps]


def _distinct_experts(steps: Sequence[tuple[Backend, Step]], rows: int) -> Iterator[int]:
    """How many experts each step reads. Layers share scratch, so the pass runs again step by step."""
    for backend, step in steps:
        backend.compile([step], graph=False)(rows)
        choices = step.arguments.operands.get("choices")
        yield len(np.unique(backend.download(choices[:rows]))) - 1 if choices else 0


def _launches(step: Step, rows: int) -> int:
    return sum(isinstance(each, Launch) and rows in each.tokens for each in step.launches)


def _mean(experts: list[int]) -> float | None:
    return statistics.mean(filter(None, experts)) if any(experts) else None


def _matrices(operand: object) -> Iterator[Matrix]:
    if isinstance(operand, Matrix):
        yield operand
    elif isinstance(operand, Arguments | list):
        for part in operand if isinstance(operand, list) else operand.operands.values():
            yield from _matrices(part)


def _label(step: Step) -> str:
    if step.op != "linear":
        return step.op
    weights = step.arguments.weights
    return f"linear {weights.outputs} x {weights.part[0].inputs}"


def _time(backend: Backend, steps: Sequence[Step], rows: int) -> float:
    start, times = backend.compile(steps, graph=True), []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        start(rows)
        backend.wait()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[1:])

"""Measure a cost table by timing the real loop at every depth."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from hipfire_cli.engine import Engine, Options
from hipfire_cli.engine.runtime import Runtime
from hipfire_cli.errors import ContextError
from hipfire_cli.measure.synthetic import SyntheticReferee, distinct_tokens
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH
from hipfire_cli.speculation.costs import CostTable
from hipfire_cli.speculation.ngrams import NgramPool
from hipfire_cli.speculation.policy import Choice
from hipfire_cli.speculation.speculator import Strategy
from hipfire_cli.speculation.window import Window

_DEPTHS = range(MAX_DEPTH + 1)
_PROMPT_TOKENS = 96
# A round visits every depth, so that a slow spell of the machine falls on all of them alike. The first
# window of a visit is not counted: it still pays for the depth before it.
_VISIT = 3
_ROUND_TOKENS = _VISIT * sum(depth + 1 for depth in _DEPTHS)
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 12
_ENOUGH_S = 5.0
_CONTEXT_NEEDED = _PROMPT_TOKENS + _LEAST_ROUNDS * _ROUND_TOKENS
# What a pass and a draft cost depends a little on how much the window before it kept.
_TYPICAL_ACCEPTANCE = [0.75**depth for depth in _DEPTHS[1:]]


class _EveryDepth:
    """A policy that goes through the depths in turn."""

    retirement = None

    def __init__(self, *, ngram: bool) -> None:
        self._choices = itertools.cycle(Choice(depth, ngram) for depth in _DEPTHS for _ in range(_VISIT))

    def choose(self, room: int, guess: Sequence[int]) -> Choice:
        return next(self._choices)

    def record(self, window: Window) -> None:
        """There is nothing to learn."""


class _EndlessPool(NgramPool):
    """Fills the rows for a model without a drafter."""

    def __init__(self, tokens: Iterator[int]) -> None:
        self._tokens = tokens

    def propose(self, tokens: list[int]) -> list[int]:
        return list(itertools.islice(self._tokens, MAX_DEPTH))


def calibrate(engine: Engine, progress: Callable[[int, int], None] | None = None) -> CostTable:
    """Times the windows and saves the table, which this engine and later ones then use."""
    runtime = engine._runtime
    if runtime.model.context < _CONTEXT_NEEDED:
        raise ContextError(f"Calibrating needs a context of {_CONTEXT_NEEDED}, not {runtime.model.context}.")
    windows = _timed_windows(runtime, progress)
    by_depth = [[window for window in windows if len(window.drafts) == depth] for depth in _DEPTHS]
    rows_ms = tuple(statistics.median(window.verify_ms for window in same) for same in by_depth)
    # A first draft costs more than the next, so the step is averaged over the depths in common use.
    usual = [
        window for window in windows if window.source != "ngram" and 0 < len(window.drafts) <= DEFAULT_DEPTH
    ]
    draft_ms = statistics.median(window.draft_ms / len(window.drafts) for window in usual) if usual else 0.0

    table = CostTable(rows_ms, draft_ms, "calibrated")
    runtime.cost_file.save(table)
    runtime.speculator.table = table
    return table


def _timed_windows(runtime: Runtime, progress: Callable[[int, int], None] | None) -> list[Window]:
    drafter = runtime.speculator.drafter
    tokens = distinct_tokens(runtime.model.vocabulary, seed=0)
    referee = SyntheticReferee(
        runtime.request("Calibrate.", Options(raw=True)).sampler, _TYPICAL_ACCEPTANCE, tokens
    )
    runtime.claim()
    strategy = (
        Strategy(drafter.source, depth=MAX_DEPTH) if drafter else Strategy("ngram", ngram_depth=MAX_DEPTH)
    )
    loop = runtime.speculator.loop(strategy, referee, replayable=True)
    loop.policy = _EveryDepth(ngram=not drafter)
    loop.pool = None if drafter else _EndlessPool(tokens)

    prompt = list(itertools.islice(tokens, _PROMPT_TOKENS))
    loop.prefill(prompt)
    most = min(_MOST_ROUNDS, (runtime.model.context - _PROMPT_TOKENS) // _ROUND_TOKENS)
    stream = loop.decode(prompt, most * _ROUND_TOKENS)
    windows: list[Window] = []
    started = time.perf_counter()
    for rounds in range(1, most + 1):
        for _ in _DEPTHS:
            windows += itertools.islice(stream, 1, _VISIT)
        affordable = int(_ENOUGH_S * rounds / (time.perf_counter() - started))
        planned = max(min(affordable, most), _LEAST_ROUNDS, rounds)
        if progress:
            progress(rounds, planned)
        if rounds == planned:
            break
    return windows

"""Measure a cost table by timing the real loop at every depth."""

import itertools
import math
import statistics
import time
from collections import abc
from collections.abc import Callable, Iterator

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.policy import Choice
from hipfire_cli.decoding.speculator import Strategy
from hipfire_cli.decoding.window import Window
from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import ContextError, DeviceError
from hipfire_cli.measure.workloads import SyntheticVerifier, distinct_tokens, filler_text
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH

_DEPTHS = range(MAX_DEPTH + 1)
_PROMPT_TOKENS = 96
_FILLER_CHARACTERS = 50_000
# A round visits every depth, so that a slow spell of the machine falls on all of them alike. The first
# window of a visit is not counted: it still pays for the depth before it.
_VISIT = 3
_VISIT_TOKENS = _VISIT * (MAX_DEPTH + 1)  # at most
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 12
_ENOUGH_S = 5.0
_MOST_ERROR = 0.03  # of a pass's median time; a further row can add little more than that
_PATIENCE = 4  # A noisy machine gets up to this many times the planned rounds.
_CONTEXT_NEEDED = _PROMPT_TOKENS + _VISIT_TOKENS
# What a pass and a draft cost depends a little on how much the window before it kept.
_TYPICAL_ACCEPTANCE = [0.75**depth for depth in _DEPTHS[1:]]


class _EveryDepth:
    """A policy that goes through the depths in turn. Those past the drafter's `most` are the free one's."""

    retirement = None

    def __init__(self, most: int) -> None:
        self._choices = itertools.cycle(
            Choice(depth, depth > most) for depth in _DEPTHS for _ in range(_VISIT)
        )

    def choose(self, room: int, guess: abc.Sequence[Draft], requests: int = 1) -> Choice:
        return next(self._choices)

    def record(self, window: Window) -> None:
        """Does nothing, since there is nothing to learn."""


class _Filler(Drafter):
    """Fills the rows for which there is no drafter."""

    name = "filler"
    step_cost = 0.0

    def __init__(self, tokens: Iterator[int]) -> None:
        self._tokens = tokens

    def observe(self, sequence: Sequence) -> None:
        """Does nothing, since its drafts follow from nothing."""

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> list[Draft]:
        return [Draft(token, {token: 1.0}) for token in itertools.islice(self._tokens, depth)]


def calibrate(engine: Engine, progress: Callable[[int, int], None] | None = None) -> CostTable:
    """Times the windows and saves the table for this engine and later ones, unless it is too uncertain."""
    loaded = engine.loaded
    if loaded.runner.context < _CONTEXT_NEEDED:
        raise ContextError(f"Calibrating needs a context of {_CONTEXT_NEEDED}, not {loaded.runner.context}.")
    windows = _enough_windows(_rounds(engine), progress)
    rows_ms = tuple(map(statistics.median, _pass_times(windows)))
    drafted = [window for window in windows if window.drafts and not window.free]
    draft_ms, block_ms = _drafting_times(drafted, loaded.speculator.drafter)
    table = CostTable(rows_ms, draft_ms, "calibrated", block_ms)
    loaded.cost_file.save(table)
    loaded.speculator.table = table
    return table


def _drafting_times(windows: list[Window], drafter: Drafter | None) -> tuple[float, float]:
    """The milliseconds of drafting: for each draft, and for any window."""
    if not drafter:
        return 0.0, 0.0
    if not drafter.block_cost:
        # A first draft costs more than the next, so the step is averaged over the depths in common use.
        usual = [window for window in windows if len(window.drafts) <= DEFAULT_DEPTH]
        return statistics.median(window.draft_ms / len(window.drafts) for window in usual), 0.0
    depths = range(1, drafter.most_depth + 1)
    times = [
        statistics.median(each.draft_ms for each in windows if len(each.drafts) == depth) for depth in depths
    ]
    step = max(statistics.linear_regression(depths, times).slope, 0.0) if len(depths) > 1 else 0.0
    return step, max(statistics.mean(times) - step * statistics.mean(depths), 0.0)


def _pass_times(windows: list[Window]) -> list[list[float]]:
    return [[each.verify_ms for each in windows if len(each.drafts) == depth] for depth in _DEPTHS]


def _error_of_median(times: list[float]) -> float:
    """Its standard error, roughly, as a share of it."""
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return (high - low) / middle / math.sqrt(len(times))


def _enough_windows(
    rounds: Iterator[list[Window]], progress: Callable[[int, int], None] | None
) -> list[Window]:
    """Takes rounds for a few seconds, and then until the medians are certain enough."""
    windows: list[Window] = []
    started, done, planned = time.perf_counter(), 0, _LEAST_ROUNDS
    while True:
        windows += next(rounds)
        done += 1
        if done <= planned:
            affordable = int(_ENOUGH_S * done / (time.perf_counter() - started))
            planned = max(min(affordable, _MOST_ROUNDS), _LEAST_ROUNDS, done)
        error = statistics.mean(map(_error_of_median, _pass_times(windows)))
        is_enough = done >= planned and error <= _MOST_ERROR
        if progress:
            progress(done, done if is_enough else planned if done < planned else _PATIENCE * planned)
        if is_enough:
            return windows
        if done >= _PATIENCE * planned:
            raise DeviceError(
                f"The machine is too busy to calibrate: after {done} rounds the times are still uncertain by "
                f"{error:.1%}. Nothing is saved. Close other programs, and calibrate again."
            )


def _rounds(engine: Engine) -> Iterator[list[Window]]:
    """Timed windows, a round at a time and without end."""
    loaded, sequence = engine.loaded, engine.scheduler.claim()
    drafter = loaded.speculator.drafter
    tokens = distinct_tokens(loaded.runner.vocabulary, seed=0)
    # Real text returns to the same experts, and a row's price depends on that.
    if any(cache.slots for cache in loaded.runner.expert_caches):
        tokens = itertools.cycle(loaded.tokenizer.encode(filler_text()[:_FILLER_CHARACTERS]))
    verifier = SyntheticVerifier(
        engine.request("Calibrate.", Options(raw=True)).sampler, _TYPICAL_ACCEPTANCE, tokens
    )
    most = drafter.most_depth if drafter else 0
    loop = loaded.speculator.loop(sequence, Strategy("calibration", most, MAX_DEPTH), verifier, by_table=True)
    loop.policy, loop.free_drafter = _EveryDepth(most), _Filler(tokens) if most < MAX_DEPTH else None

    prompt = list(itertools.islice(tokens, _PROMPT_TOKENS))
    for number in itertools.count():
        windows: list[Window] = []
        for _ in _DEPTHS:
            if not (number or windows) or len(sequence.tokens) + _VISIT_TOKENS > sequence.capacity:
                loop.begin(prompt)
                while loop.unread:
                    loop.read()
            proposals = (loop.propose(_VISIT_TOKENS) for _ in range(_VISIT))
            windows += [loop.settle(each, *loaded.runner.candidates(each.span)) for each in proposals][1:]
        yield windows

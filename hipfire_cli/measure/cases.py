"""One run of a benchmark: a fresh process that loads a model and times each of its cases once."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.decoding.window import Window
from hipfire_cli.engine import Engine, Options, Result
from hipfire_cli.engine.job import Job
from hipfire_cli.errors import ContextError, DeviceError, HipfireError, UsageError
from hipfire_cli.loading.neighbours import ALONE, Neighbours
from hipfire_cli.measure.profile import mean_distinct_experts
from hipfire_cli.measure.workloads import SyntheticVerifier, distinct_tokens, filler_text
from hipfire_cli.request.prompt_builder import Request
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.child import Channel, Child, ChildEnded

# One more than 512, since the last token of a prompt is decoded, not prefilled.
_SYNTHETIC_PROMPT_TOKENS = 513
_WARM_UP_TOKENS = 8
_CHARACTERS_A_TOKEN = 8  # at most, in ordinary text
_FEWEST_WINDOWS = 3  # of one depth, for their time to be worth reporting


@dataclass(frozen=True)
class Case:
    prompt: str
    depth: int
    sampling: str
    parallel: int = 1


class Way(NamedTuple):
    speculative: bool
    cap: int | None = None


PLAIN_WAY = Way(False)


@dataclass(frozen=True)
class BenchmarkSpec:
    """What to time on one model. `rates` makes the verdicts synthetic."""

    config: LoadConfig
    options: Options
    prompts: Mapping[str, str]
    depths: tuple[int, ...]
    samplings: tuple[str, ...]
    rates: tuple[float, ...] = ()
    parallels: tuple[int, ...] = (1,)
    caps: tuple[int | None, ...] = (None,)  # on a window's drafts, to try in turn
    neighbours: Neighbours = ALONE

    def open_engine(self, note: Callable[[str], None]) -> Engine:
        return Engine(settings=self.config, note=note, neighbours=self.neighbours)

    @property
    def cases(self) -> list[Case]:
        return [
            Case(prompt, depth, sampling, parallel)
            for depth, prompt, sampling, parallel in itertools.product(
                self.depths, self.prompts, self.samplings, self.parallels
            )
        ]

    @property
    def sides(self) -> list[Way]:
        """How each request of a case is decoded."""
        return [PLAIN_WAY, *(Way(True, cap) for cap in self.caps if self.config.spec != "off")]


@dataclass(frozen=True)
class Sample:
    """One timing of a case. Window times go by depth, for the main drafter, or else for n-grams.

    Of requests that run together, `result` is the first one's, with the speed of them all.
    """

    case: Case
    way: Way
    result: Result
    token_ids: list[list[int]]
    gb_s: float
    host_share: float
    distinct_experts: float | None
    window_ms: dict[int, float]
    predicted_ms: dict[int, float]


def run_in_fresh_process(job: BenchmarkSpec, number: int, note: Callable[[str], None]) -> Iterator[Sample]:
    with closing(Child(f"{__name__}:serve", job, number)) as child:
        try:
            while (message := child.receive()) is not None:
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, str):
                    note(message)
                else:
                    yield message
        except ChildEnded as end:
            raise DeviceError(f"The benchmark's process {end}.") from None


def serve(parent: Channel, job: BenchmarkSpec, number: int) -> None:
    """The fresh process. It sends notes and samples, then None or the error that stopped it."""
    try:
        for sample in run_cases(job, number, parent.send):
            parent.send(sample)
        parent.send(None)
    except (HipfireError, OSError, MemoryError) as error:
        parent.send(error)


def run_cases(job: BenchmarkSpec, number: int, note: Callable[[str], None]) -> Iterator[Sample]:
    """Times each case. AR and speculation take turns to go first by `number`, so drift favours neither."""
    with job.open_engine(note) as engine:
        sides = job.sides[::-1] if number % 2 else job.sides
        requests = [
            (case, side, [_request(engine, job, case, side, copy) for copy in range(case.parallel)])
            for case in job.cases
            for side in sides
        ]
        _warm_up(engine, job, {(side, case.sampling): together[0] for case, side, together in requests})
        if max(job.parallels) > 1:
            engine.loaded.runner.warm_up(DECODE_ROWS)
        for case, side, together in requests:
            yield _sample(engine, job, case, side, together)


def _warm_up(engine: Engine, job: BenchmarkSpec, kinds: dict[tuple[Way, str], Request]) -> None:
    """A short request of each kind, so that no case pays for a first use. One real prefill is enough."""
    prompt_tokens = _SYNTHETIC_PROMPT_TOKENS
    for kind in sorted(kinds, key=lambda kind: (kind[0].speculative, kind[1]), reverse=True):
        options = replace(kinds[kind].options, max_tokens=_WARM_UP_TOKENS)
        _time(
            engine,
            job,
            [replace(kinds[kind], options=options).with_ids(kinds[kind].prompt.ids[-prompt_tokens:])],
        )
        prompt_tokens = _WARM_UP_TOKENS


def _request(engine: Engine, job: BenchmarkSpec, case: Case, way: Way, copy: int) -> Request:
    """A case's request. Copies that run together differ, since equal rows would share all their experts."""
    options = replace(
        job.options, ignore_eos=True, think=False, spec=None if way.speculative else "off", mtp_k=way.cap
    )
    if case.sampling == "greedy":
        options = replace(options, temperature=0)
    if options.seed is not None:
        options = replace(options, seed=options.seed + copy)
    loaded, request = (
        engine.loaded,
        engine.request(f"{copy + 1}. " * (copy > 0) + job.prompts[case.prompt], options),
    )
    prompt_tokens = case.depth + (_SYNTHETIC_PROMPT_TOKENS if job.rates else len(request.prompt.ids))
    if (needed := prompt_tokens + (options.max_tokens or 0)) > loaded.runner.context:
        raise ContextError(
            f"The {case.prompt} case needs {needed} tokens, but the context holds {loaded.runner.context}. "
            "Lower --depth or -n, or raise -c."
        )
    if job.rates and job.config.spec != "off" and not loaded.speculator.drafter:
        raise UsageError("--synthetic-acceptance needs an MTP head, or a --draft, to do the drafting.")
    if job.rates:
        ids = list(
            itertools.islice(distinct_tokens(loaded.runner.vocabulary, seed=1 + 2 * copy), prompt_tokens)
        )
    else:
        filler = (
            loaded.tokenizer.encode(filler_text()[: _CHARACTERS_A_TOKEN * case.depth]) if case.depth else []
        )
        ids = [*itertools.islice(itertools.cycle(filler), case.depth), *request.prompt.ids]
    return request.with_ids(ids)


class _Mark(NamedTuple):
    """Running totals, as a window ends."""

    seconds: float
    waited_s: float
    passes: int
    tokens: int


def _time(
    engine: Engine, job: BenchmarkSpec, requests: list[Request]
) -> tuple[list[Result], list[Window], _Mark]:
    """Runs requests together: their results, the first's windows, and the totals once all have begun."""
    loaded = engine.loaded
    windows: list[list[Window]] = [[] for _ in requests]
    first = last = _Mark(0, 0, 0, 0)

    def record(own: list[Window], window: Window) -> None:
        nonlocal first, last
        own.append(window)
        tokens = last.tokens + len(window.emitted)
        last = _Mark(
            time.perf_counter(),
            sum(each.waited_s for each in loaded.runner.backends),
            engine.scheduler.passes,
            tokens,
        )
        if len(own) == 1:
            first = last

    jobs = []
    for copy, (request, own) in enumerate(zip(requests, windows, strict=True)):
        tokens = distinct_tokens(loaded.runner.vocabulary, seed=2 + 2 * copy) if job.rates else None
        verifier = SyntheticVerifier(request.sampler, job.rates, tokens) if tokens else None
        jobs.append(Job(loaded, request, verifier=verifier, on_window=partial(record, own)))
    results = engine.scheduler.run(*jobs)
    return results, windows[0], _Mark(*(end - start for start, end in zip(first, last, strict=True)))  # type: ignore[arg-type]


def _sample(engine: Engine, job: BenchmarkSpec, case: Case, way: Way, requests: list[Request]) -> Sample:
    loaded = engine.loaded
    results, windows, spent = _time(engine, job, requests)
    result, host_share = results[0], 1 - spent.waited_s / spent.seconds if spent.seconds else 0.0
    passes_per_s = result.timings.decode_tok_s * len(windows) / len(result.token_ids)
    if case.parallel > 1 and spent.seconds:
        result = replace(result, timings=replace(result.timings, decode_tok_s=spent.tokens / spent.seconds))
        passes_per_s = spent.passes / spent.seconds
    mode, table = result.speculation.mode, loaded.speculator.table
    times = defaultdict(list)
    for window in windows:
        if window.source == ("ar" if mode == "off" else mode):
            times[len(window.drafts)].append(window.ms)
    window_ms = {
        depth: statistics.median(ms) for depth, ms in sorted(times.items()) if len(ms) >= _FEWEST_WINDOWS
    }
    predicted_ms = {depth: table.window_ms(depth, free_drafts=mode == "ngram") for depth in window_ms}
    gb_s = loaded.runner.network.token_bytes * passes_per_s / 1e9
    rows = min(case.parallel * (1 + max(len(window.drafts) for window in windows)), DECODE_ROWS)
    experts = mean_distinct_experts(engine, rows) if job.rates else None
    return Sample(
        case,
        way,
        result,
        [each.token_ids for each in results],
        gb_s,
        host_share,
        experts,
        window_ms,
        {} if table.source == "generic" or case.parallel > 1 else predicted_ms,
    )

"""AR beside speculation: each case's median and range over fresh processes."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hipfire_cli.loading.files import find_files
from hipfire_cli.measure.cases import BenchmarkSpec, Case, Sample, Way, run_in_fresh_process
from hipfire_cli.measure.confidence import interval
from hipfire_cli.reporter import Reporter, once


@dataclass(frozen=True)
class Spread:
    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])


@dataclass(frozen=True)
class WindowTime:
    """The time of a window with so many drafts, and the cost table's, unless that is the generic one."""

    drafts: int
    measured_ms: float
    predicted_ms: float | None


@dataclass(frozen=True)
class Side:
    """A case decoded one way. `gb_s` counts the weights of one token for each pass.

    `host_share` is the part of the time not spent waiting for kernels. `distinct_experts`, in synthetic runs,
    is how many a layer reads in one window.
    """

    mode: str
    prefill_tok_s: Spread
    decode_tok_s: Spread
    gb_s: float
    host_share: float
    distinct_experts: float | None
    expert_miss_rate: float | None
    expert_ram_miss_rate: float | None
    tokens_per_window: float
    acceptance_by_depth: list[float]
    retired_runs: int
    windows: list[WindowTime]


@dataclass(frozen=True)
class Comparison:
    """A case decoded both ways. `same_ids` is for greedy cases.

    `speedups` has one for each run, from the two sides in its process, and `speedup` sums them up.
    `draft` and `mtp_k` are the flags' values, if they were given.
    """

    model: str
    device: str
    prompt: str
    prompt_tokens: int
    depth: int
    sampling: str
    parallel: int
    synthetic: bool
    cost_source: str
    settings: dict[str, Any]
    ar: Side
    speculative: Side | None
    speedup: Spread | None
    same_ids: bool | None
    draft: str | None = None
    mtp_k: int | None = None
    speedups: list[float] = field(default_factory=list)

    @property
    def workload(self) -> tuple[str, Case]:
        return self.model, Case(self.prompt, self.depth, self.sampling, self.parallel)


def by_workload(results: Sequence[Comparison]) -> list[list[Comparison]]:
    workloads = dict.fromkeys(result.workload for result in results)
    return [[result for result in results if result.workload == workload] for workload in workloads]


def best_choices(cases: Sequence[Comparison]) -> list[Comparison]:
    """Of one workload's choices that surely beat AR: the fastest, then those that it does not surely beat."""
    gains = [case for case in cases if interval(case.speedups).low > 1]
    gains.sort(key=lambda case: statistics.median(case.speedups), reverse=True)
    return [
        case
        for case in gains
        if interval([first / own for first, own in zip(gains[0].speedups, case.speedups, strict=True)]).low
        <= 1
    ]


def benchmark(jobs: Sequence[BenchmarkSpec], runs: int, reporter: Reporter) -> list[Comparison]:
    """Runs the jobs, one for each model and drafter. They take turns within each run."""
    note_once = once(reporter.note)
    for job in jobs:  # Any download or mistake comes first, and under a progress bar.
        find_files(job.config, Reporter(note_once, reporter.progress))
    samples = _collect(jobs, runs, note_once, reporter.progress)
    return [
        _compare(job, case, way, [sample for sample in taken if sample.case == case])
        for job, taken in zip(jobs, samples, strict=True)
        for case in job.cases
        for way in job.sides[1:] or job.sides
    ]


def _collect(
    jobs: Sequence[BenchmarkSpec],
    runs: int,
    note: Callable[[str], None],
    progress: Callable[[str, int, int], None],
) -> list[list[Sample]]:
    samples: list[list[Sample]] = [[] for _ in jobs]
    total = runs * sum(len(job.cases) * len(job.sides) for job in jobs)
    progress("Benchmarking", 0, total)
    for number in range(runs):
        for job, taken in zip(jobs, samples, strict=True):
            for sample in run_in_fresh_process(job, number, note):
                taken.append(sample)
                progress("Benchmarking", sum(map(len, samples)), total)
    return samples


def _compare(job: BenchmarkSpec, case: Case, way: Way, samples: list[Sample]) -> Comparison:
    plain = [sample for sample in samples if not sample.way.speculative]
    drafted = [sample for sample in samples if sample.way == way and way.speculative]
    pairs = list(zip(drafted, plain, strict=False))
    speedups = [ours.result.timings.decode_tok_s / ar.result.timings.decode_tok_s for ours, ar in pairs]
    exact = pairs and case.sampling == "greedy" and not job.rates
    result = (drafted or plain)[0].result
    return Comparison(
        model=result.model,
        device=result.device,
        prompt=case.prompt,
        prompt_tokens=result.prompt_tokens,
        depth=case.depth,
        sampling=case.sampling,
        parallel=case.parallel,
        synthetic=bool(job.rates),
        cost_source=result.speculation.cost_source,
        settings=result.settings,
        ar=_side(plain),
        speculative=_side(drafted) if drafted else None,
        speedup=Spread.of(speedups) if speedups else None,
        same_ids=all(ours.token_ids == ar.token_ids for ours, ar in pairs) if exact else None,
        draft=job.config.draft,
        mtp_k=way.cap,
        speedups=speedups,
    )


def _median_rate(rates: Iterable[float | None]) -> float | None:
    known = [rate for rate in rates if rate is not None]
    return statistics.median(known) if known else None


def _side(samples: list[Sample]) -> Side:
    results = [sample.result for sample in samples]
    acceptances = _medians(dict(enumerate(result.speculation.acceptance_by_depth)) for result in results)
    predicted = _medians(sample.predicted_ms for sample in samples)
    return Side(
        mode=results[0].speculation.mode,
        prefill_tok_s=Spread.of(result.timings.prefill_tok_s for result in results),
        decode_tok_s=Spread.of(result.timings.decode_tok_s for result in results),
        gb_s=statistics.median(sample.gb_s for sample in samples),
        host_share=statistics.median(sample.host_share for sample in samples),
        distinct_experts=samples[0].distinct_experts,
        expert_miss_rate=_median_rate(result.expert_miss_rate for result in results),
        expert_ram_miss_rate=_median_rate(result.expert_ram_miss_rate for result in results),
        tokens_per_window=statistics.median(
            len(result.token_ids) / result.speculation.windows for result in results
        ),
        acceptance_by_depth=list(acceptances.values()),
        retired_runs=sum(result.speculation.mtp_retired for result in results),
        windows=[
            WindowTime(depth, ms, predicted.get(depth))
            for depth, ms in _medians(sample.window_ms for sample in samples).items()
        ],
    )


def _medians(runs: Iterable[dict[int, float]]) -> dict[int, float]:
    """Each depth's median, over the runs that reached it."""
    by_depth: dict[int, list[float]] = {}
    for run in runs:
        for depth, value in run.items():
            by_depth.setdefault(depth, []).append(value)
    return {depth: statistics.median(by_depth[depth]) for depth in sorted(by_depth)}

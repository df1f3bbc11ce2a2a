"""`hipfire bench`: the speed of plain (autoregressive, AR) decoding beside that of speculative decoding."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.prompt_input import read_text
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError
from hipfire_cli.request.options import DECLARED, SAMPLING, SPECULATION
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH, MODEL, PARALLEL

if TYPE_CHECKING:
    from hipfire_cli.measure.cases import BenchmarkSpec

T = TypeVar("T")

_NO_DRAFT = "none"
_SAMPLINGS = ("greedy", "sampled")


@flag("--runs", "Fresh processes for each model.", type=click.IntRange(1), default=3)
@flag(
    "-n --max-tokens --n-predict max_tokens",
    "Tokens to decode in each case.",
    type=click.IntRange(1),
    default=128,
)
@flag("--prompts", "Which of the built-in prompts: code,prose,repetitive. All by default.", type=str)
@flag("-f --file files", "Use this prompt file instead. Repeatable.", type=Path, multiple=True)
@flag("--sampling", "Which samplers to run.", type=str, default=",".join(_SAMPLINGS))
@flag("--depth", "Tokens to put in the context first, such as 0,32768.", type=str, default="0")
@flag(
    "--parallel",
    "Requests to run at once, such as 1,4,8. Decode speeds are their total.",
    type=str,
    default="1",
)
@flag("--profile", "Instead, time each op of an AR step, a verify pass and a prefill.")
@flag(
    "-m --model models", "A model, as for `run`. Repeatable.", MODEL, type=str, metavar="MODEL", multiple=True
)
@flag(
    "--draft drafts",
    f"A drafter, as for `run`. Repeatable; {_NO_DRAFT} is the model alone.",
    MODEL,
    type=str,
    metavar="MODEL",
    multiple=True,
)
@flags.shared(MODEL, SAMPLING, "spec", but=("model", "draft"))
@flag(
    "--mtp-k depth_caps",
    "The most drafts at a time. Several, such as 1,3 or 1-7, are compared.",
    SPECULATION,
    type=str,
    metavar="N",
)
@flag(
    "--fixed-depth/--no-fixed-depth",
    f"{DECLARED['fixed_depth'].help} The default with synthetic rates.",
    SPECULATION,
    default=None,
)
@flag(
    "--synthetic-acceptance",
    "For random weights: keep draft 1, 2, 3 in these shares of windows, such as 0.85,0.65,0.5.",
    SPECULATION,
    type=str,
)
@flags.plot
@flags.quiet
@flags.as_json
def bench(
    runs: int,
    prompts: str | None,
    files: tuple[Path, ...],
    sampling: str,
    depth: str,
    parallel: str,
    profile: bool,
    models: tuple[str, ...],
    drafts: tuple[str, ...],
    depth_caps: str | None,
    synthetic_acceptance: str | None,
    plot: Path | None,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Compare plain and speculative decoding, greedy and sampled.

    Examples:
        hipfire bench -m flash-next:tiny
        hipfire bench -m smollm2:1.7b --draft smollm2:135m --prompts code --sampling greedy
        hipfire bench -m smollm2:135m -m smollm2:360m --depth 0,2048 --plot speed.svg
        hipfire bench -m qwen3:8b --draft eagle3-folder --draft dflash-folder --mtp-k 2-7 --plot drafts.svg
        hipfire bench -m smollm2:360m --parallel 1,4,8 --prompts prose
        hipfire bench -m flash-next:tiny --profile
    """
    from hipfire_cli.cli import bench_report
    from hipfire_cli.cli.charts import check_plot
    from hipfire_cli.measure.benchmark import benchmark, best_choices, by_workload
    from hipfire_cli.measure.cases import BenchmarkSpec
    from hipfire_cli.reporter import Reporter
    from hipfire_cli.resident.registry import IDLE_RESIDENTS

    if profile and plot:
        raise UsageError("--profile prints tables, so it takes no --plot.")
    check_plot(plot)
    caps = _caps(depth_caps)
    rates = _rates(synthetic_acceptance, max(caps, default=0))
    options = flags.options(given | ({"fixed_depth": bool(rates)} if given["fixed_depth"] is None else {}))
    max_tokens = given["max_tokens"]
    samplings = ("greedy",) if options.temperature == 0 else _names("--sampling", sampling, _SAMPLINGS)
    if options.temperature == 0 and "greedy" not in _names("--sampling", sampling, _SAMPLINGS):
        raise UsageError("-t 0 is greedy, so it cannot go with --sampling sampled.")
    depths = tuple(dict.fromkeys(_numbers("--depth", depth, int)))
    parallels = tuple(dict.fromkeys(_numbers("--parallel", parallel, int)))
    for count in parallels:
        PARALLEL.checked("parallel", count)
    if profile and parallels != (1,):
        raise UsageError("--profile times one sequence's passes, so it takes no --parallel.")
    if profile and (len(caps) > 1 or len(drafts) > 1):
        raise UsageError(
            "--profile times the model's own passes, so it takes one --mtp-k and --draft at most."
        )
    if rates and (prompts or files):
        raise UsageError("--synthetic-acceptance runs on random tokens, so it takes no --prompts or -f.")

    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal).with_flags(
            parallel=max(parallels), mtp_ngram=False if rates else None
        )
        texts = {"synthetic": "Synthetic."} if rates else _prompts(prompts, list(files), terminal)
        jobs = [
            BenchmarkSpec(
                settings.with_flags(model=model, draft=None if draft == _NO_DRAFT else draft),
                options,
                texts,
                depths,
                samplings,
                rates,
                parallels,
                caps or (len(rates) or None,),
                IDLE_RESIDENTS,
            )
            for model in models or [None]
            for draft in dict.fromkeys(drafts or [_NO_DRAFT])
        ]
        if profile:
            _profile(jobs, terminal, as_json)
            return
        results = benchmark(jobs, runs, Reporter(terminal.warn, terminal.progress))
        for title in dict.fromkeys(map(bench_report.title, results)):
            terminal.inform(f"Measured {title}")
        if any(result.same_ids is False for result in results):
            terminal.warn("Greedy speculation did not give AR's tokens. This is a bug in hipfire.")

    if as_json:
        heading = {"runs": runs, "max_tokens": max_tokens, "synthetic_acceptance": rates or None}
        names = ("model", "prompt", "depth", "sampling", "parallel", "draft", "mtp_k", "speedup")
        winners = [result for cases in by_workload(results) for result in best_choices(cases)]
        best = [{name: asdict(result)[name] for name in names} for result in winners]
        print_json({**heading, "results": [asdict(result) for result in results], "best": best})
    else:
        bench_report.print_report(results, runs, max_tokens)
    if plot:
        bench_report.plot(results, plot)


def _profile(jobs: Sequence["BenchmarkSpec"], terminal: Terminal, as_json: bool) -> None:
    from hipfire_cli.cli.bench_report import print_profile
    from hipfire_cli.measure.profile import profile

    profiles = []
    for job in jobs:
        with job.open_engine(terminal.warn) as engine:
            drafts = job.caps[0] or job.config.mtp_k or DEFAULT_DEPTH
            profiles.append(profile(engine, job.depths, drafts))
    if as_json:
        print_json({"profiles": [asdict(one) for one in profiles]})
    else:
        for one in profiles:
            print_profile(one)


def _prompts(names: str | None, files: list[Path], terminal: Terminal) -> dict[str, str]:
    from hipfire_cli.measure.workloads import PROMPTS

    chosen = _names("--prompts", names, PROMPTS) if names is not None else () if files else PROMPTS
    texts = {name: PROMPTS[name] for name in chosen}
    for file in files:
        text = read_text(file, warn=terminal.warn).rstrip("\n")
        if not text.strip():
            raise UsageError(f"The prompt file {file} is empty.")
        texts[str(file) if file.name in texts else file.name] = text
    return texts


def _names(flag: str, text: str, known: Collection[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not all(name in known for name in names):
        raise UsageError(f"{flag} takes some of {','.join(known)}, not {text!r}.")
    return names


def _numbers(flag: str, text: str, kind: Callable[[str], T]) -> tuple[T, ...]:
    try:
        if all(float(part) >= 0 for part in text.split(",")):
            return tuple(map(kind, text.split(",")))
    except ValueError:
        pass
    noun = "whole numbers" if kind is int else "numbers"
    raise UsageError(f"{flag} takes {noun} of 0 or more, separated by commas, not {text!r}.")


def _caps(text: str | None) -> tuple[int, ...]:
    caps: list[int] = []
    for part in [] if text is None else text.split(","):
        ends = re.fullmatch(r"\s*\+?(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", part)
        if not (ends and 1 <= int(ends[1]) <= int(ends[2] or ends[1]) <= MAX_DEPTH):
            raise UsageError(
                f"--mtp-k takes numbers from 1 to {MAX_DEPTH}, such as 3, 1,3 or 1-7, not {text!r}."
            )
        caps += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return tuple(dict.fromkeys(caps))


def _rates(text: str | None, mtp_k: int) -> tuple[float, ...]:
    if text is None:
        return ()
    rates = _numbers("--synthetic-acceptance", text, float)
    if len(rates) > MAX_DEPTH or rates[0] > 1 or list(rates) != sorted(rates, reverse=True):
        raise UsageError(
            f"--synthetic-acceptance takes up to {MAX_DEPTH} shares from 1 down to 0. They cannot rise, "
            "since a draft is kept only if those before it were."
        )
    if mtp_k > len(rates):
        raise UsageError(f"--mtp-k {mtp_k} needs {mtp_k} synthetic rates, and {len(rates)} were given.")
    return rates

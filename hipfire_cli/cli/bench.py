"""`hipfire bench`: the speed of plain (autoregressive, AR) decoding beside that of speculative decoding."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import MODEL, SPECULATION, SamplingFlags
from hipfire_cli.cli.prompt_input import read_text
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH, Settings

if TYPE_CHECKING:
    from hipfire_cli.measure.cases import BenchmarkSpec

T = TypeVar("T")

_NO_DRAFT = "none"
_SAMPLINGS = ("greedy", "sampled")


def bench(
    *,
    runs: Annotated[int, Option(min=1, help="Fresh processes for each model.")] = 3,
    max_tokens: Annotated[
        int, Option("-n", "--max-tokens", "--n-predict", min=1, help="Tokens to decode in each case.")
    ] = 128,
    prompts: Annotated[
        str | None, Option(help="Which of the built-in prompts: code,prose,repetitive. All by default.")
    ] = None,
    files: Annotated[
        list[Path] | None, Option("-f", "--file", help="Use this prompt file instead. Repeatable.")
    ] = None,
    sampling: Annotated[str, Option(help="Which samplers to run.")] = ",".join(_SAMPLINGS),
    depth: Annotated[str, Option(help="Tokens to put in the context first, such as 0,32768.")] = "0",
    parallel: Annotated[
        str, Option(help="Requests to run at once, such as 1,4,8. Decode speeds are their total.")
    ] = "1",
    profile: Annotated[
        bool, Option("--profile", help="Instead, time each op of an AR step, a verify pass and a prefill.")
    ] = False,
    models: Annotated[
        list[str] | None,
        Option(
            "-m", "--model", metavar="MODEL", help=f"{flags.MODEL_HELP} Repeatable.", rich_help_panel=MODEL
        ),
    ] = None,
    device: flags.DeviceFlag = None,
    split: flags.SplitFlag = None,
    gpu_layers: flags.GpuLayersFlag = None,
    context: flags.ContextFlag = None,
    threads: flags.ThreadsFlag = None,
    drafts: Annotated[
        list[str] | None,
        Option(
            "--draft",
            metavar="MODEL",
            help=f"{flags.DRAFT_HELP} Repeatable; {_NO_DRAFT} is the model alone.",
            rich_help_panel=MODEL,
        ),
    ] = None,
    expert_cache: flags.ExpertCacheFlag = None,
    requantize: flags.RequantizeFlag = None,
    cache_type_k: flags.CacheTypeKFlag = None,
    cache_type_v: flags.CacheTypeVFlag = None,
    sampler: SamplingFlags,
    spec: flags.SpecFlag = None,
    mtp_k: Annotated[
        str | None,
        Option(
            metavar="N",
            help="The most drafts at a time. Several, such as 1,3 or 1-7, are compared.",
            rich_help_panel=SPECULATION,
        ),
    ] = None,
    fixed_depth: Annotated[
        bool | None,
        Option(
            help=f"{flags.FIXED_DEPTH_HELP} The default with synthetic rates.", rich_help_panel=SPECULATION
        ),
    ] = None,
    synthetic_acceptance: Annotated[
        str | None,
        Option(
            help="For random weights: keep draft 1, 2, 3 in these shares of windows, such as 0.85,0.65,0.5.",
            rich_help_panel=SPECULATION,
        ),
    ] = None,
    plot: flags.PlotFlag = None,
    quiet: flags.QuietFlag = False,
    as_json: flags.JsonFlag = False,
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
    from hipfire_cli.engine.arguments import check_limits, overridden
    from hipfire_cli.measure.benchmark import benchmark, best_choices
    from hipfire_cli.measure.cases import BenchmarkSpec
    from hipfire_cli.reporter import Reporter

    if profile and plot:
        raise UsageError("--profile prints tables, so it takes no --plot.")
    check_plot(plot)
    caps = _caps(mtp_k)
    rates = _rates(synthetic_acceptance, max(caps, default=0))
    options = sampler.options(
        max_tokens=max_tokens,
        fixed_depth=bool(rates) if fixed_depth is None else fixed_depth,
    )
    samplings = ("greedy",) if sampler.temperature == 0 else _names("--sampling", sampling, _SAMPLINGS)
    if sampler.temperature == 0 and "greedy" not in _names("--sampling", sampling, _SAMPLINGS):
        raise UsageError("-t 0 is greedy, so it cannot go with --sampling sampled.")
    depths = tuple(dict.fromkeys(_numbers("--depth", depth, int)))
    parallels = tuple(dict.fromkeys(_numbers("--parallel", parallel, int)))
    for count in parallels:
        check_limits(context, threads, count)
    if profile and parallels != (1,):
        raise UsageError("--profile times one sequence's passes, so it takes no --parallel.")
    if profile and (len(caps) > 1 or len(drafts or ()) > 1):
        raise UsageError(
            "--profile times the model's own passes, so it takes one --mtp-k and --draft at most."
        )
    if rates and (prompts or files):
        raise UsageError("--synthetic-acceptance runs on random tokens, so it takes no --prompts or -f.")

    with Terminal(quiet=quiet) as terminal:
        settings = Settings.from_environment(note=terminal.warn)
        if rates:
            settings = replace(settings, mtp_ngram=False)
        texts = {"synthetic": "Synthetic."} if rates else _prompts(prompts, files or [], terminal)
        references: Sequence[str | None] = models if models else (None,)
        jobs = [
            BenchmarkSpec(
                overridden(
                    settings,
                    model,
                    device,
                    spec,
                    expert_cache,
                    requantize,
                    None,
                    cache_type_k,
                    cache_type_v,
                    split,
                    gpu_layers,
                ),
                context,
                threads,
                None if draft == _NO_DRAFT else draft,
                options,
                texts,
                depths,
                samplings,
                rates,
                parallels,
                caps or (len(rates) or None,),
            )
            for model in references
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
        best = [{name: asdict(result)[name] for name in names} for result in best_choices(results)]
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
            drafts = job.caps[0] or job.settings.mtp_k or DEFAULT_DEPTH
            profiles.append(profile(engine.loaded, job.depths, drafts))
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

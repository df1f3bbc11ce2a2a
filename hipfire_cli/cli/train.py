"""`hipfire train`: make an EAGLE-3, DFlash or DSpark drafter for a model."""

import importlib.util
import math
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import MODEL, PROMPT, SamplingFlags
from hipfire_cli.cli.prompt_input import open_input
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.settings import MAX_DEPTH, Settings
from hipfire_cli.text.control_characters import neutralise
from hipfire_cli.training.recipe import CONTEXT, EPOCHS, REPLY_TOKENS, Kind, Recipe, StatesMode

if TYPE_CHECKING:
    from hipfire_cli.training.job import Report

DRAFTER = "Drafter"


def train(
    *,
    prompts: Annotated[
        Path, Option(metavar="FILE", help="A batch file, as for `run --batch`. - is standard input.")
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="FOLDER", help="Where the drafter goes.")],
    kind: Annotated[Kind, Option(help="The kind of drafter.")] = "eagle3",
    minutes: Annotated[float | None, Option(help="End the whole job within this time.")] = None,
    epochs: Annotated[int, Option(min=1, help="The most passes over the replies.")] = EPOCHS,
    states: Annotated[
        StatesMode,
        Option(
            help="Make the model's hidden states for each batch, all first, or once each as they are needed."
        ),
    ] = "hybrid",
    layers: Annotated[
        int | None, Option(min=1, max=32, help="By default 1 for eagle3, else 5.", rich_help_panel=DRAFTER)
    ] = None,
    block: Annotated[
        int | None,
        Option(
            min=2,
            max=MAX_DEPTH + 1,
            help="Rows in a block: by default 16 for dflash, 8 for dspark.",
            rich_help_panel=DRAFTER,
        ),
    ] = None,
    vocabulary: Annotated[
        int | None,
        Option(min=64, help="How many tokens it can draft. By default up to 32000.", rich_help_panel=DRAFTER),
    ] = None,
    model: flags.ModelFlag = None,
    device: flags.DeviceFlag = None,
    split: flags.SplitFlag = None,
    gpu_layers: flags.GpuLayersFlag = None,
    context: Annotated[
        int,
        Option("-c", "--context", help="The most tokens of a prompt and its reply.", rich_help_panel=MODEL),
    ] = CONTEXT,
    threads: flags.ThreadsFlag = None,
    expert_cache: flags.ExpertCacheFlag = None,
    requantize: flags.RequantizeFlag = None,
    chat_template_file: flags.ChatTemplateFlag = None,
    system: flags.SystemFlag = None,
    think: flags.ThinkFlag = None,
    max_tokens: Annotated[
        int, Option("-n", "--max-tokens", help="The most tokens of a reply.", rich_help_panel=PROMPT)
    ] = REPLY_TOKENS,
    sampler: SamplingFlags,
    quiet: flags.QuietFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Train a drafter on the model's own replies to your prompts.

    After an interruption the same command resumes. After a finished job it adds replies, and trains further.
    For several GPUs, start it by `torchrun --nproc-per-node N -m -- hipfire_cli train`.

    Examples:
        hipfire train -m smollm2:135m --prompts prompts.jsonl -o drafter --minutes 10
        hipfire train -m qwen3:8b --kind dspark --prompts prompts.jsonl -o drafter --states online
    """
    started = time.monotonic()
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes must be a number above 0, not {minutes}.")
    if block and kind == "eagle3":
        raise UsageError("--block is for dflash and dspark. eagle3 drafts one token at a time.")
    if not importlib.util.find_spec("torch"):
        raise UsageError(
            "Training needs PyTorch. Install its build for your card, or hipfire's `train` extra."
        )
    from hipfire_cli.engine.arguments import check_limits, overridden
    from hipfire_cli.text.prompt_file import decode_lines
    from hipfire_cli.training.replies import read_prompts

    check_limits(context, threads)
    options = sampler.options(system=system, think=think, max_tokens=max_tokens)
    with Terminal(quiet=quiet) as terminal:
        settings = overridden(
            Settings.from_environment(note=terminal.warn),
            model,
            device,
            None,
            expert_cache,
            requantize,
            chat_template_file,
            split=split,
            gpu_layers=gpu_layers,
        )
        read = read_prompts(decode_lines(open_input(prompts), terminal.warn), options, terminal.warn)
        from hipfire_cli.training.job import TrainingJob

        recipe = Recipe(kind, output, states, minutes, epochs, layers, block, vocabulary)
        reporter = Reporter(terminal.inform, terminal.progress)
        report = TrainingJob(recipe, settings, context, threads, reporter, started).run(read)
    if report and as_json:
        print_json(asdict(report))
    elif report:
        _print_report(report)


def _print_report(report: "Report") -> None:
    held = report.held_out
    lines = [
        f"On {held.prompts} held-out prompts, greedy, on {report.device}:",
        f"  {held.tokens_per_window:.2f} tokens a window at depth {held.depth}, "
        f"with {held.first_draft_acceptance:.0%} of first drafts kept",
        f"  {held.speedup:.2f} times the speed of plain decoding, which is {held.ar_tok_s:.1f} tok/s",
        f"Use it with: {shlex.join(['hipfire', 'run', '-m', report.model, '--draft', report.path])}",
    ]
    print(neutralise("\n".join(lines)))

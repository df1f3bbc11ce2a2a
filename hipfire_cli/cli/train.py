"""`hipfire train`: make an EAGLE-3, DFlash or DSpark drafter for a model."""

import importlib.util
import math
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.prompt_input import open_input
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.options import PROMPT, SAMPLING
from hipfire_cli.settings import MAX_DEPTH, MODEL
from hipfire_cli.system.console import as_command, neutralise
from hipfire_cli.training.recipe import CONTEXT, EPOCHS, REPLY_TOKENS, Kind, Recipe, StatesMode

if TYPE_CHECKING:
    from hipfire_cli.training.job import Report

DRAFTER = "Drafter"
_HOW_TO_IMPROVE = "Add prompts, or raise --epochs or --minutes, and run the command again: it trains further."


@flag("--prompts", "A batch file, as for `run --batch`. - is standard input.", type=Path, required=True)
@flag("-o --output", "Where the drafter goes.", type=Path, metavar="FOLDER", required=True)
@flag("--kind", "The kind of drafter.", type=click.Choice(get_args(Kind)), default="eagle3")
@flag("--minutes", "End the whole job within this time.", type=float)
@flag("--epochs", "The most passes over the replies.", type=click.IntRange(1), default=EPOCHS)
@flag(
    "--states",
    "Make the model's hidden states for each batch, all first, or once each as they are needed.",
    type=click.Choice(get_args(StatesMode)),
    default="hybrid",
)
@flag("--layers", "By default 1 for eagle3, else 5.", DRAFTER, type=click.IntRange(1, 32))
@flag(
    "--block",
    "Rows in a block: by default 16 for dflash, 8 for dspark.",
    DRAFTER,
    type=click.IntRange(2, MAX_DEPTH + 1),
)
@flag(
    "--vocabulary", "How many tokens it can draft. By default up to 32000.", DRAFTER, type=click.IntRange(64)
)
@flags.shared(MODEL, "system", "think", SAMPLING, but=("draft", "context"))
@flag("-c --context", "The most tokens of a prompt and its reply.", MODEL, type=int, default=CONTEXT)
@flag("-n --max-tokens", "The most tokens of a reply.", PROMPT, type=int, default=REPLY_TOKENS)
@flags.quiet
@flags.as_json
def train(prompts: Path, minutes: float | None, quiet: bool, as_json: bool, **given: Any) -> None:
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
    recipe = Recipe(
        minutes=minutes, **{each.name: given[each.name] for each in fields(Recipe) if each.name in given}
    )
    if recipe.block and recipe.kind == "eagle3":
        raise UsageError("--block is for dflash and dspark. eagle3 drafts one token at a time.")
    if not importlib.util.find_spec("torch"):
        raise UsageError(
            "Training needs PyTorch. Install its build for your card, or hipfire's `train` extra."
        )
    from hipfire_cli.resident.registry import IDLE_RESIDENTS
    from hipfire_cli.text.prompt_file import decode_lines
    from hipfire_cli.training.replies import read_prompts

    options = flags.options(given)
    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal)
        read = read_prompts(decode_lines(open_input(prompts), terminal.warn), options, terminal.warn)
        from hipfire_cli.training.job import TrainingJob

        reporter = Reporter(terminal.inform, terminal.progress)
        report = TrainingJob(recipe, settings, reporter, started, IDLE_RESIDENTS).run(read)
    if report and as_json:
        print_json(asdict(report))
    elif report:
        _print_report(report)


def _print_report(report: "Report") -> None:
    held = report.held_out
    lines = [
        f"On {held.prompts} held-out prompt{'s' * (held.prompts > 1)}, greedy, on {report.device}:",
        f"  {held.tokens_per_window:.2f} tokens a window at depth {held.depth}, "
        f"with {held.first_draft_acceptance:.0%} of first drafts kept",
        f"  {held.speedup:.2f} times the speed of plain decoding, which is {held.ar_tok_s:.1f} tok/s",
        _advice(report),
    ]
    print(neutralise("\n".join(lines)))


def _advice(report: "Report") -> str:
    from hipfire_cli.measure.confidence import interval

    if report.held_out.speedup <= 1:
        return f"The drafter does not help yet. {_HOW_TO_IMPROVE}"
    if interval(report.held_out.speedups).low > 1:
        return f"Use it with: {as_command(['hipfire', 'run', '-m', report.model, '--draft', report.path])}"
    return f"The drafter does not clearly help yet: the times vary by more than its gain. {_HOW_TO_IMPROVE}"

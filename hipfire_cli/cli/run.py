"""`hipfire run`: one prompt in, one streamed answer out."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import OUTPUT, PROMPT, SPECULATION
from hipfire_cli.cli.prompt_input import read_text
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine, Options


def run(
    prompt: Annotated[
        str | None, Argument(help="The prompt. Piped input is the prompt, or follows this one.")
    ] = None,
    model: flags.Model = None,
    device: flags.Device = None,
    context: flags.Context = None,
    threads: flags.Threads = None,
    draft: flags.Draft = None,
    prompt_flag: Annotated[
        str | None, Option("-p", "--prompt", help="The same as PROMPT.", rich_help_panel=PROMPT)
    ] = None,
    file: Annotated[
        Path | None,
        Option("-f", "--file", help="Read the prompt from a file, after PROMPT.", rich_help_panel=PROMPT),
    ] = None,
    no_stdin: Annotated[
        bool, Option("--no-stdin", help="Leave standard input unread.", rich_help_panel=PROMPT)
    ] = False,
    system: Annotated[str | None, Option(help="The system message.", rich_help_panel=PROMPT)] = None,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.", rich_help_panel=PROMPT)] = False,
    think: Annotated[
        bool | None, Option("--think/--no-think", help="Reason before answering.", rich_help_panel=PROMPT)
    ] = None,
    reasoning_effort: Annotated[
        str | None, Option(help="Flash-Next takes xhigh, medium or low.", rich_help_panel=PROMPT)
    ] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    repeat_penalty: flags.RepeatPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    frequency_penalty: flags.FrequencyPenalty = None,
    penalty_window: flags.PenaltyWindow = None,
    spec: flags.Drafter = None,
    mtp_k: flags.MtpK = None,
    fixed_depth: Annotated[
        bool, Option("--fixed-depth", help=flags.FIXED_DEPTH_HELP, rich_help_panel=SPECULATION)
    ] = False,
    trace: Annotated[
        bool, Option("--trace", help="Show each window on stderr.", rich_help_panel=SPECULATION)
    ] = False,
    max_tokens: Annotated[
        int | None,
        Option(
            "-n", "--max-tokens", "--n-predict", help="Stop after this many tokens.", rich_help_panel=OUTPUT
        ),
    ] = None,
    stop: Annotated[
        list[str] | None, Option(help="End the answer before this text. Repeatable.", rich_help_panel=OUTPUT)
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Treat stop tokens as ordinary ones.", rich_help_panel=OUTPUT)
    ] = False,
    quiet: flags.Quiet = False,
    as_json: flags.Json = False,
) -> None:
    """Answer a prompt."""
    from hipfire_cli.engine import Engine, Options
    from hipfire_cli.settings import Settings

    options = Options(
        system=system,
        raw=raw,
        think=think,
        reasoning_effort=reasoning_effort,
        max_tokens=None if max_tokens == -1 else max_tokens,  # llama.cpp's spelling of no limit
        stop=stop or (),
        ignore_eos=ignore_eos,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=None if seed == -1 else seed,
        repeat_penalty=repeat_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        penalty_window=penalty_window,
        mtp_k=mtp_k,
        fixed_depth=fixed_depth,
    )
    with Terminal(quiet=quiet) as terminal:
        settings = Settings.from_environment(note=terminal.warn)
        typed = _typed_prompt(prompt, prompt_flag, model)
        piped = read_text(file, stdin=not no_stdin, remedy="--no-stdin leaves it unread.", warn=terminal.warn)
        text = _joined(typed, piped if raw else piped.rstrip("\n"))
        with Engine(
            model,
            device=device,
            context=context,
            threads=threads,
            draft=draft,
            spec=spec,
            settings=settings,
            note=terminal.warn,
            progress=terminal.progress,
        ) as engine:
            terminal.inform(f"{engine.model} on {engine.device}")
            _answer(engine, text, options, terminal, trace=trace, as_json=as_json)


def _typed_prompt(prompt: str | None, prompt_flag: str | None, model: str | None) -> str:
    from hipfire_cli.weights.resolve import names_a_model

    if prompt and model is None and names_a_model(prompt):
        command = f"hipfire run -m {shlex.quote(prompt)} {shlex.quote(prompt_flag or 'your prompt')}"
        raise UsageError(f"{prompt} is a model, not a prompt. Use: {command}")
    if prompt is not None and prompt_flag is not None:
        raise UsageError("The prompt was given twice, as an argument and with -p.")
    return prompt or prompt_flag or ""


def _joined(typed: str, piped: str) -> str:
    text = "\n\n".join(part for part in (typed, piped) if part)
    if not text.strip():
        raise UsageError(
            'There is no prompt. Give one as in `hipfire run "Hello"`, with -f FILE, or by a pipe.'
        )
    return text


def _answer(
    engine: "Engine", text: str, options: "Options", terminal: Terminal, *, trace: bool, as_json: bool
) -> None:
    from hipfire_cli.cli.run_report import report, trace_line
    from hipfire_cli.engine import Generation

    runtime = engine._runtime
    on_window = (lambda window: terminal.line(trace_line(window, runtime.tokenizer))) if trace else None
    generation = Generation(runtime, runtime.request(text, options), on_window)
    # Where the trace and the reply share a screen, the reply waits, so that neither cuts into the other.
    held = trace and sys.stdout.isatty() and sys.stderr.isatty()
    for piece in generation:
        if piece.kind == "answer" and not (as_json or held):
            terminal.answer(piece.text)
        elif piece.kind == "reasoning" and not (as_json or trace):
            terminal.reasoning(piece.text)
    result = generation.result()
    if as_json:
        print_json(asdict(result))
    elif held or not result.text:
        terminal.answer(result.text)
    terminal.end_line()
    report(result, generation._retirement, terminal)

"""`hipfire run`: answer one prompt as a stream, or a batch of prompts as JSON Lines."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.exceptions import Exit

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.prompt_input import STDIN, note_unread, open_input, read_picture, read_text_or_picture
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.request.options import PROMPT, SPECULATION
from hipfire_cli.settings import MODEL
from hipfire_cli.system.console import as_command, is_pipe, is_redirected

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine, Options, Result
    from hipfire_cli.engine.batch import Outcome
    from hipfire_cli.resident.client import ResidentEngine

    AnyEngine = Engine | ResidentEngine

_LONG_INPUT = 2000  # characters


@click.argument("prompt", required=False)
@flags.shared(MODEL, "keep_alive")
@flag("-p --prompt prompt_flag", "The same as PROMPT.", PROMPT, type=str)
@flag(
    "-f --file files",
    "Read the prompt from a file, joined to PROMPT. Repeatable.",
    PROMPT,
    type=Path,
    multiple=True,
)
@flag("--image images", "Show the model this picture. Repeatable.", PROMPT, type=Path, multiple=True)
@flag("--no-stdin", "Leave standard input unread.", PROMPT)
@flag(
    "--batch", "Answer each request in this JSON or JSON Lines file (- is standard input).", PROMPT, type=Path
)
@flag("--parallel", "How many of a batch's requests run at once.", PROMPT, type=int, default=1)
@flags.shared("raw", *flags.REPLY)
@flag("--trace", "Show on stderr which drafts each pass kept.", SPECULATION)
@flags.quiet
@flags.as_json
def run(
    prompt: str | None,
    prompt_flag: str | None,
    files: tuple[Path, ...],
    images: tuple[Path, ...],
    no_stdin: bool,
    batch: Path | None,
    parallel: int,
    trace: bool,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer a prompt, or a batch of them.

    Piped input is the prompt, or is joined to PROMPT. It may be a picture.

    Examples:
        hipfire run "Why is the sky blue?"
        git diff | hipfire run "Write a commit message for this change."
        hipfire run -m smollm2:1.7b --draft smollm2:135m -t 0 -f task.txt
        echo '{"id": 1, "prompt": "Name a colour."}' | hipfire run --batch -
        hipfire run --image photo.jpg "What is this?"
        hipfire run --regex '(yes|no)' "Is 91 a prime?"
        hipfire run --batch requests.jsonl --parallel 8
        for f in *.py; do hipfire run --keep-alive 10m "Summarise this." < "$f"; done
    """
    from hipfire_cli.resident.client import ResidentEngine

    options = flags.options(given)
    if options.logprobs is not None and not (as_json or batch):
        raise UsageError("--logprobs are given in the JSON, so add --json.")
    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal).with_flags(parallel=parallel)
        if STDIN in images and [*images, *files, batch].count(STDIN) > 1:
            raise UsageError("Standard input can be read only once, and `--image -` takes it.")
        no_stdin |= STDIN in images
        pictures = [read_picture(file, warn=terminal.warn) for file in images]

        def load() -> "tuple[AnyEngine, Options]":
            engine = flags.attach_or_open(settings, terminal)
            engine.trace = terminal.line if trace else None
            outlives_us = isinstance(engine, ResidentEngine)
            return engine, replace(options, images=pictures, reuse_prefix=outlives_us)

        if batch:
            if files or (prompt, prompt_flag) != (None, None):
                raise UsageError("--batch takes its prompts from its lines, so leave out PROMPT, -p and -f.")
            if not no_stdin:
                note_unread("--batch", [batch], "`--batch -` reads it.", terminal.warn)
            _answer_batch(load, batch, terminal, parallel)
            return
        if parallel > 1:
            raise UsageError("--parallel is for --batch. One prompt is one request.")
        if prompt is not None and prompt_flag is not None:
            raise UsageError("The prompt was given twice, as an argument and with -p.")
        parts, read = _read_parts(
            list(files), prompt or prompt_flag or "", terminal, stdin=not no_stdin, raw=options.raw
        )
        pictures += read
        if not (text := "\n\n".join(filter(None, parts))).strip():
            if pictures:
                raise UsageError('There is a picture but no prompt. Add one, such as "What is this?"')
            model = f" -m {as_command([given['model']])}" if given["model"] else ""
            raise UsageError(
                f'There is no prompt. Give one as in `hipfire run{model} "Hello"`, with -f FILE, or by a '
                f"pipe. `hipfire chat{model}` holds a conversation."
            )
        engine, own = load()
        with engine:
            _answer(engine, text, own, terminal, trace=trace, as_json=as_json)


def _read_parts(
    files: list[Path], typed: str, terminal: Terminal, *, stdin: bool, raw: bool
) -> tuple[list[str], list[bytes]]:
    """What was typed, and then each file or else standard input. Those that are pictures come apart.

    A long input goes first, so that prompts with different questions about it share their start.
    """
    from hipfire_cli.text.prompt_file import MAX_BYTES, too_large

    if files and stdin:
        note_unread("-f", files, "Add `-f -` to read it, or --no-stdin to hide this note.", terminal.warn)
    parts, pictures, empty = [typed], [], []
    for file in files or [STDIN] * (stdin and is_redirected()):
        text = read_text_or_picture(file, remedy="--no-stdin leaves it unread.", warn=terminal.warn)
        if isinstance(text, bytes):
            pictures.append(text)
            continue
        parts.append(text if raw else text.rstrip("\n"))
        if sum(map(len, parts[1:])) > MAX_BYTES:
            raise too_large("The text of the files together")
        if not text.strip() and (files or is_pipe()):
            empty.append("Standard input" if file == STDIN else str(file))
    if empty and any(map(str.strip, parts)):
        terminal.warn(f"{empty[0]} is empty, so the prompt has nothing from it.")
    if sum(map(len, parts[1:])) > _LONG_INPUT and not (raw or typed.rstrip().endswith(":")):
        return [*parts[1:], typed], pictures
    return parts, pictures


def _answer_batch(
    load: Callable[[], "tuple[AnyEngine, Options]"], file: Path, terminal: Terminal, parallel: int
) -> None:
    from hipfire_cli.engine.batch import run_batch
    from hipfire_cli.text.prompt_file import decode_lines

    # The stream is its reader's to close: that may be a thread which is still waiting for a line.
    lines = decode_lines(open_input(file), terminal.warn)
    engine, options = load()
    with engine:
        _print_outcomes(run_batch(engine, lines, options, terminal.warn, parallel), terminal)


def _answer(
    engine: "AnyEngine", text: str, options: "Options", terminal: Terminal, *, trace: bool, as_json: bool
) -> None:
    generation = engine.generate(text, options)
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
    _report(result, generation.retirement, terminal)


def _print_outcomes(outcomes: Iterable["Outcome"], terminal: Terminal) -> None:
    """A line of JSON for each request, then a summary. The exit status is that of the first failure."""
    answered, cut, failures = 0, 0, []
    for outcome in outcomes:
        print_json(outcome.as_json())
        if isinstance(outcome.result, HipfireError):
            failures.append(outcome.result.exit_code)
            terminal.warn(f"Line {outcome.line} failed. {outcome.result}")
        else:
            answered += 1
            cut += outcome.result.finish_reason == "length"
    if not (answered or failures):
        terminal.warn("The batch holds no requests.")
    if cut:
        terminal.warn(f'Replies cut short, with a finish_reason of "length": {cut} of {answered}.')
    terminal.inform(f"{answered} answered | {len(failures)} failed")
    if failures:
        raise Exit(failures[0])


def _report(result: "Result", retirement: str | None, terminal: Terminal) -> None:
    if warning := _warning(result):
        terminal.warn(warning)
    terminal.inform(_statistics(result, retirement))


def _warning(result: "Result") -> str | None:
    if result.finish_reason != "length":
        return None
    count = len(result.token_ids)
    if count == result.settings["max_tokens"]:
        limit, flag = f"the limit of {count} tokens", "-n"
    else:
        limit, flag = f"the context of {result.settings['context']} tokens", "-c"
    if result.reasoning and not result.text:
        return f"The answer is empty: thinking used up {limit}. Raise {flag}, or use --no-think."
    return f"The reply was cut short by {limit}. {flag} raises it."


def _statistics(result: "Result", retirement: str | None) -> str:
    timings, speculation = result.timings, result.speculation
    cached = f", {result.cached_tokens} cached," if result.cached_tokens else ""
    parts = [
        f"{len(result.token_ids)} tokens at {timings.decode_tok_s:.1f} tok/s",
        f"prompt {result.prompt_tokens}{cached} at {timings.prefill_tok_s:.0f} tok/s",
        f"load {timings.load_s:.1f} s",
    ]
    if speculation.drafted:
        kept = f"kept {speculation.accepted} of {speculation.drafted} drafts"
        parts.append(f"{speculation.mode} {kept} in {speculation.windows} windows")
    if result.expert_miss_rate is not None:
        parts.append(f"{result.expert_miss_rate:.0%} of experts missed the cache")
    if result.expert_ram_miss_rate is not None:
        parts.append(f"{result.expert_ram_miss_rate:.0%} came from disk")
    if retirement:
        parts.append(f"{speculation.mode} retired, as {retirement}")
    return " | ".join(parts)

"""`hipfire embed`: a vector for each line or file, as JSON Lines or a NumPy array."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.prompt_input import STDIN, note_unread, open_input, read_text
from hipfire_cli.cli.terminal import Terminal
from hipfire_cli.errors import ContextError, LongTextError, OptionError, UsageError
from hipfire_cli.request.options import OUTPUT
from hipfire_cli.settings import MODEL
from hipfire_cli.system.console import is_redirected, matching

DEFAULT_MODEL = "all-minilm"

Source = dict[str, Any]  # a text's file, its line, or both


@click.argument("files", nargs=-1, type=Path)
@flag(
    "-m --model", "The embedder, named as for `run`.", MODEL, type=str, default=DEFAULT_MODEL, metavar="MODEL"
)
@flags.shared("device", "context", "threads", "pooling", "keep_alive")
@flag("--lines", "Take each line of the FILES as a text, and not each file.")
@flag("--truncate", "Cut a text that is too long, and do not refuse it.")
@flag("--dimensions", "Keep only the first N of each vector.", OUTPUT, type=click.IntRange(1))
@flag("-o --output", "Write to this file: an array if it ends in .npy, else JSON Lines.", OUTPUT, type=Path)
@flag("-q --quiet", "Hide progress and statistics.", OUTPUT)
@flag("--json as_json", "Print JSON Lines, as is the default.", OUTPUT)
def embed(
    files: tuple[Path, ...],
    lines: bool,
    truncate: bool,
    dimensions: int | None,
    output: Path | None,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Turn each line of standard input, or each of the FILES, into a vector.

    Examples:
        printf 'A cat sleeps.\\nStocks fell.\\n' | hipfire embed
        hipfire embed --truncate README.md LICENSE -o files.jsonl
        hipfire embed --lines README.md -o lines.npy
    """
    import numpy as np
    from pydantic_core import to_json

    from hipfire_cli.system.files import replacing

    files = tuple(each for file in files for each in matching(file))
    if not (files or is_redirected()):
        raise UsageError("There is nothing to embed. Name files, or pipe in a text on each line.")
    if output and output.exists() and any(file.exists() and file.samefile(output) for file in files):
        raise UsageError(f"{output} is one of the inputs, so it cannot be the output too.")
    with Terminal(quiet=quiet) as terminal, ExitStack() as opened:
        if files:
            note_unread("a file", files, "`-` names it.", terminal.warn)
        read = [each for file in files or [STDIN] for each in _texts(file, lines or not files, terminal)]
        sources = [source for source, text in read if text.strip()]
        texts = [text for _, text in read if text.strip()]
        is_array = bool(output) and str(output).lower().endswith(".npy")
        if len(texts) < len(read) and (is_array or (files and not lines)):
            first = next(source for source, text in read if not text.strip())
            blanks = len(read) - len(texts)
            terminal.warn(f"Blank texts get no vector. There are {blanks}, the first being {_where(first)}.")
        target = (
            opened.enter_context(opened.enter_context(replacing(output)).open("wb"))
            if output
            else sys.stdout.buffer
        )

        with flags.attach_or_open(flags.settings(given, terminal), terminal) as engine:
            try:
                vectors = engine.embed(texts, dimensions=dimensions, truncate=truncate)
            except LongTextError as error:
                message = error.worded(_where(sources[error.index]), "--truncate")
                raise ContextError(
                    message[0].upper() + message[1:] if message.startswith("line ") else message
                ) from None
            except OptionError as error:
                raise OptionError(error.name, error.complaint) from None
        terminal.end_progress()
        if is_array:
            np.save(target, vectors)
        else:
            for index, (source, vector) in enumerate(zip(sources, vectors, strict=True)):
                target.write(
                    json.dumps({"index": index, **source}).encode()[:-1]
                    + b', "embedding": %s}\n' % to_json(vector.tolist())
                )
        target.flush()
        terminal.inform(f"{len(texts)} texts | {vectors.shape[1]} dimensions")


def _texts(file: Path, by_line: bool, terminal: Terminal) -> Iterator[tuple[Source, str]]:
    from hipfire_cli.text.prompt_file import decode_lines

    named = {} if file == STDIN and by_line else {"file": str(file)}
    if not by_line:
        yield named, read_text(file, warn=terminal.warn).rstrip("\n")
        return
    for number, line in enumerate(decode_lines(open_input(file), terminal.warn), 1):
        if isinstance(line, UsageError):
            raise type(line)(f"At {_where(named | {'line': number})}: {line}")
        yield named | {"line": number}, line.rstrip("\n")


def _where(source: Source) -> str:
    return " of ".join(
        [f"line {source.get('line')}"] * ("line" in source) + [str(source.get("file"))] * ("file" in source)
    )

"""`hipfire score`: perplexity and logits of a text."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.prompt_input import STDIN, note_unread, read_text
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError
from hipfire_cli.settings import MAX_DEPTH, MODEL
from hipfire_cli.system.console import is_redirected


@flag("-f --file", "The text. By default, standard input.", type=Path)
@flag("--ids", "A .npy file of token ids, in place of a text.", type=Path)
@flag("--logits", "Save the float32 logits to this .npy file.", type=Path)
@flag("--against", "Compare with the logits that --logits saved to this .npy file.", type=Path)
@flag(
    "--rows",
    f"Tokens in a pass; 1 to {MAX_DEPTH + 1} use the decode kernels. By default, prefill.",
    type=click.IntRange(1),
)
@flag("--head", "Score the MTP head, with its full logits.")
@flags.shared(MODEL)
@flags.quiet
@flags.as_json
def score(
    file: Path | None,
    ids: Path | None,
    logits: Path | None,
    against: Path | None,
    rows: int | None,
    head: bool,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure the perplexity of a text, and save or compare its logits.

    Examples:
        hipfire score -f chapter.txt
        hipfire score -m flash-next:tiny --ids ids.npy --rows 4 --logits out.npy
        hipfire score -m small.gguf -f chapter.txt --against large.npy
    """
    from hipfire_cli.measure import scoring

    if file and ids:
        raise UsageError("Give either -f or --ids, not both.")
    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal).with_flags(spec="mtp" if head else "off")
        if named := ids or file:
            note_unread("--ids" if ids else "-f", [named], "", terminal.warn)
        text = _read_ids(ids) if ids else ""
        if file or (not ids and is_redirected()):
            text = read_text(file or STDIN, remedy="-f FILE reads a file instead.", warn=terminal.warn)
        if against:
            scoring.saved_logits(against)  # A wrong file is refused before the model loads.
        if not len(text):
            raise UsageError("There is nothing to score. Give -f FILE or --ids FILE.npy, or pipe a text in.")
        with flags.open_engine(settings, terminal) as engine:
            progress = partial(terminal.progress, "Scoring")
            result = scoring.score(
                engine, text, rows=rows, head=head, logits=logits, against=against, progress=progress
            )
    if as_json:
        measured = {name: value for name, value in asdict(result).items() if value is not None}
        print_json({**measured, "model": engine.model, "device": engine.device})
        return
    print(f"perplexity {result.perplexity:.4f} over {result.scored} tokens")
    if against:
        print(f"mean KL divergence {result.kl:.6f} | top-1 agreement {result.top1_agreement:.2%}")


def _read_ids(path: Path) -> Any:
    from hipfire_cli.measure.scoring import mapped_array

    array = mapped_array(path)
    if array.dtype.kind not in "iu" or array.squeeze().ndim > 1:
        raise UsageError(f"{path} holds {array.dtype} of shape {array.shape}, not one list of integer ids.")
    return array.ravel()

"""`hipfire score`: perplexity and logits of a text."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import ModelFlags
from hipfire_cli.cli.prompt_input import STDIN, is_redirected, note_unread, read_text
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import UsageError
from hipfire_cli.settings import MAX_DEPTH, Settings


def score(
    *,
    file: Annotated[Path | None, Option("-f", "--file", help="The text. By default, standard input.")] = None,
    ids: Annotated[Path | None, Option(help="A .npy file of token ids, in place of a text.")] = None,
    logits: Annotated[Path | None, Option(help="Save the float32 logits to this .npy file.")] = None,
    against: Annotated[
        Path | None, Option(help="Compare with the logits that --logits saved to this .npy file.")
    ] = None,
    rows: Annotated[
        int | None,
        Option(
            min=1, help=f"Tokens in a pass; 1 to {MAX_DEPTH + 1} use the decode kernels. By default, prefill."
        ),
    ] = None,
    head: Annotated[bool, Option("--head", help="Score the MTP head, with its full logits.")] = False,
    loading: ModelFlags,
    quiet: flags.QuietFlag = False,
    as_json: flags.JsonFlag = False,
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
        settings = Settings.from_environment(note=terminal.warn)
        if named := ids or file:
            note_unread("--ids" if ids else "-f", [named], "", terminal.warn)
        text = _read_ids(ids) if ids else ""
        if file or (not ids and is_redirected()):
            text = read_text(file or STDIN, remedy="-f FILE reads a file instead.", warn=terminal.warn)
        if against:
            scoring.saved_logits(against)  # A wrong file is refused before the model loads.
        if not len(text):
            raise UsageError("There is nothing to score. Give -f FILE or --ids FILE.npy, or pipe a text in.")
        with loading.open("mtp" if head else "off", settings, terminal) as engine:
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

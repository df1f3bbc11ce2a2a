"""What `hipfire pull` says before a download: the table of `--dry-run`, and that a model does not fit."""

import sys
from typing import TYPE_CHECKING

from hipfire_cli.cli.terminal import Terminal
from hipfire_cli.errors import HipfireError, ModelError
from hipfire_cli.reporter import format_size
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.console import is_typed, neutralise

if TYPE_CHECKING:
    from hipfire_cli.hub.resolve import Resolved
    from hipfire_cli.loading.forecast import Fit, Forecast
    from hipfire_cli.weights.gguf_file import GgufModel

_FREE_NOW = "That counts the memory that is free now; `hipfire ps` lists models that hold some."


def print_forecast(found: "Forecast") -> None:
    rows: list[tuple[str, ...]] = [("QUANT", "SIZE", "DOWNLOAD", "FITS", "CARD", "RAM", "DISK", "CONTEXT")]
    for fit in found.files:
        tiers = (
            format_size(size) if size else "-" for size in (fit.card_bytes, fit.ram_bytes, fit.disk_bytes)
        )
        download = format_size(fit.download_bytes) if fit.download_bytes else "-"
        fits = "yes" if fit.fits else "no"
        rows.append((fit.quant, format_size(fit.bytes), download, fits, *tiers, str(fit.context or "-")))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([quant.ljust(first), *map(str.rjust, cells, widths)]) for quant, *cells in rows]
    lines += ["", *(f"{fit.quant}: {fit.problem}" for fit in found.files if fit.problem)]
    if sidecar := max(fit.sidecar_bytes for fit in found.files):
        lines.append(f"The downloads and plans include an MTP sidecar of {format_size(sidecar)}.")
    if tower := max(fit.tower_bytes for fit in found.files):
        lines.append(f"A vision tower of {format_size(tower)} comes too.")
    lines.append(_advice(found.files, found.recommended))
    for line in lines:
        print(neutralise(line).replace("\n", "␊"))


def _advice(files: "list[Fit]", recommended: str | None) -> str:
    if best := next((fit for fit in files if fit.quant == recommended), None):
        return f"Recommended for {best.device}: hipfire pull {best.name}"
    if any(fit.fits for fit in files):
        return "It drafts for another model, so the memory that it needs depends on that."
    return f"Nothing here would run. {_FREE_NOW}"


def warn_if_too_large(
    target: "Resolved", sidecar: "GgufModel | None", *, config: LoadConfig, terminal: Terminal, ask: bool
) -> None:
    """Says that a model does not fit. It may be for another machine, so only a terminal's user is asked."""
    from hipfire_cli.loading.forecast import shortfall

    try:
        refusal = shortfall(target, sidecar, config)
    except HipfireError as error:
        terminal.warn(f"Whether {target.name} fits this machine is not known: {str(error).rstrip('.')}.")
        return
    if not refusal:
        return
    terminal.end_progress()
    terminal.warn(
        f"{target.name} does not fit this machine: {refusal}. {_FREE_NOW} "
        "`hipfire pull --dry-run` with no quant compares the repository's files."
    )
    if ask and is_typed() and sys.stderr.isatty():
        print("Download it anyway? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ModelError(f"{target.name} was not downloaded. --force fetches it without asking")

"""`hipfire calibrate`: time verification and drafting on this device, so that speculation can be priced."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, console, print_json
from hipfire_cli.settings import MODEL
from hipfire_cli.system.console import neutralise

if TYPE_CHECKING:
    from hipfire_cli.decoding.costs import CostTable


@flags.shared(MODEL)
@flags.plot
@flags.quiet
@flags.as_json
def calibrate(plot: Path | None, quiet: bool, as_json: bool, **given: Any) -> None:
    """Time passes of every row count and a draft step, and save them for later runs.

    Examples:
        hipfire calibrate -m flash-next:tiny
        hipfire calibrate -m smollm2:1.7b --draft smollm2:135m --plot costs.svg
    """
    from hipfire_cli.cli.charts import check_plot, save_plot
    from hipfire_cli.decoding.costs import BASIC_ROWS
    from hipfire_cli.measure import calibration

    check_plot(plot)
    with (
        Terminal(quiet=quiet) as terminal,
        flags.open_engine(flags.settings(given, terminal).with_flags(spec="auto"), terminal) as engine,
    ):
        table = calibration.calibrate(engine, partial(terminal.progress, "Timing windows"))
        path = engine.loaded.cost_file.path

    depths = range(len(table.rows_ms))
    if plot:
        times = {"pass": table.rows_ms, "window, with its drafts": [*map(table.window_ms, depths)]}
        series = {name: [(ms, ms, ms) for ms in values] for name, values in times.items()}
        title = f"{engine.model} on {engine.device}"
        save_plot(plot, title, "ms", [f"{depth + 1} rows" if depth else "1 row" for depth in depths], series)
    if not as_json:
        _print_table(table)
        print(neutralise(f"Saved to {path}"))
        return
    base_ms, per_row_ms = table.fit()
    print_json(
        {
            "model": engine.model,
            "device": engine.device,
            **table.as_json(),
            "base_ms": base_ms,
            "per_row_ms": per_row_ms,
            "break_even_tokens": [table.break_even(depth) for depth in range(1, BASIC_ROWS)],
            "path": str(path),
        }
    )


def _print_table(table: "CostTable") -> None:
    from rich import box
    from rich.table import Column, Table

    from hipfire_cli.cli.charts import bar

    headers = ("rows", "pass ms", "window ms", "break-even\ntokens")
    shown = Table(*(Column(header, justify="right") for header in headers), "", box=box.SIMPLE_HEAD)
    windows = [table.window_ms(depth) for depth in range(len(table.rows_ms))]
    for depth, ms in enumerate(windows):
        numbers = (table.rows_ms[depth], ms, table.break_even(depth))
        shown.add_row(str(depth + 1), *(f"{number:.2f}" for number in numbers), bar(ms, max(windows)))
    console(sys.stdout).print(shown)
    base_ms, per_row_ms = table.fit()
    step = f"a draft step takes {table.draft_ms:.2f} ms" if table.draft_ms else "n-gram drafts are free"
    if table.block_ms:
        step = f"a block of drafts takes {table.block_ms:.2f} ms + {table.draft_ms:.2f} ms for each"
    print(f"A pass takes about {base_ms:.2f} ms + {per_row_ms:.2f} ms for each further row; {step}.")

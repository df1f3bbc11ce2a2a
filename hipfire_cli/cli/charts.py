"""Bar charts, in the terminal and as image files."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from hipfire_cli.errors import UsageError
from hipfire_cli.files import replacing

_BAR_WIDTH = 32
_EIGHTHS = " ▏▎▍▌▋▊▉"
_IMAGE_TYPES = (".svg", ".png", ".pdf")


def bar(value: float, largest: float, style: str = "cyan") -> Text:
    whole, eighths = divmod(round(8 * _BAR_WIDTH * value / largest), 8)
    return Text(("█" * whole + _EIGHTHS[eighths]).rstrip(), style=style)


def bar_chart(bars: Sequence[tuple[str, str, float]], styles: Mapping[str, str]) -> Table:
    """Each bar is a group's label, a series and a value."""
    chart = Table.grid(padding=(0, 1))
    largest = max(value for *_, value in bars)
    for label, series, value in bars:
        chart.add_row(label, series, bar(value, largest, styles[series]) + f" {value:.1f}")
    return chart


def check_plot(path: Path | None) -> None:
    """Refuse a bad `--plot` now, not after minutes of measuring."""
    if path is None:
        return
    if path.suffix.lower() not in _IMAGE_TYPES:
        raise UsageError(f"--plot writes {', '.join(_IMAGE_TYPES)} files, not {path.name}.")
    if not path.parent.is_dir():
        raise UsageError(f"--plot cannot write {path}: there is no folder {path.parent}.")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib. Install it, or hipfire's `plot` extra.")


def save_plot(
    path: Path, title: str, unit: str, groups: Sequence[str], series: Mapping[str, Sequence[Sequence[float]]]
) -> None:
    """Horizontal bars. For each group, a series holds a value, then the low and high ends of its range."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.3 * len(groups) * len(series)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(series)
    for index, (name, triples) in enumerate(series.items()):
        places = [group - 0.4 + (index + 0.5) * height for group in range(len(groups))]
        ranges = [[value - low for value, low, _ in triples], [high - value for value, _, high in triples]]
        bars = axes.barh(places, [value for value, *_ in triples], height, xerr=ranges, label=name)
        axes.bar_label(bars, fmt="%.4g", padding=3)
    axes.set_yticks(range(len(groups)), groups, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(unit)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False, wrap=True)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())

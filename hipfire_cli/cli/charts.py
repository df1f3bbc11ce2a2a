"""Bar charts, in the terminal and as image files."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from hipfire_cli.errors import UsageError
from hipfire_cli.system.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BAR_WIDTH = 32
_EIGHTHS = " ▏▎▍▌▋▊▉"
_HEIGHTS = "_▁▂▃▄▅▆▇█"
_IMAGE_TYPES = (".svg", ".png", ".pdf")


def bar(value: float, largest: float, style: str = "cyan", width: int = _BAR_WIDTH) -> Text:
    whole, eighths = divmod(round(8 * width * value / largest), 8)
    return Text(("█" * whole + _EIGHTHS[eighths]).rstrip(), style=style)


def columns(shares: Sequence[float]) -> str:
    """A column chart, with one character for each value from 0 to 1."""
    return "".join(_HEIGHTS[round(share * (len(_HEIGHTS) - 1))] for share in shares)


def bar_chart(bars: Sequence[tuple[str, str, float]], styles: Mapping[str, str]) -> Table:
    """A chart of bars, each given as a group's label, a series and a value."""
    chart = Table.grid(padding=(0, 1))
    largest = max(value for *_, value in bars)
    for label, series, value in bars:
        chart.add_row(label, series, bar(value, largest, styles.get(series, "green")) + f" {value:.1f}")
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
    _save(figure, path)


def save_choices_plot(
    path: Path, title: str, workloads: Mapping[str, Mapping[str, tuple[Sequence[float], Sequence[float]]]]
) -> None:
    """For each workload and choice: the speed-up with its range, and the acceptance at each position."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    height = max(2.4, 1.2 + 0.25 * max(map(len, workloads.values())))
    figure = Figure(figsize=(11, 0.5 + height * len(workloads)), layout="constrained")
    rows = figure.subplots(len(workloads), 2, squeeze=False, width_ratios=(3, 2))
    for (speeds, kept), (workload, choices) in zip(rows, workloads.items(), strict=True):
        for place, ((value, low, high), shares) in enumerate(choices.values()):
            bars = speeds.barh(place, value, xerr=[[value - low], [high - value]], color=f"C{place}")
            speeds.bar_label(bars, fmt="%.2f", padding=3)
            kept.plot(range(1, len(shares) + 1), shares, "o-", color=f"C{place}", markersize=4)
        speeds.set_yticks(range(len(choices)), list(choices), parse_math=False)
        speeds.invert_yaxis()
        speeds.margins(x=0.12)
        speeds.axvline(1, color="grey", linewidth=1)
        speeds.set_title(workload, loc="left", fontsize="medium", parse_math=False)
        speeds.set_xlabel("speed-up over AR, median and range")
        kept.set(xlabel="draft position", ylabel="kept", ylim=(0, 1))
        kept.xaxis.set_major_locator(MaxNLocator(integer=True))
        kept.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in speeds, kept:
            axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False, wrap=True)
    _save(figure, path)


def _save(figure: "Figure", path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())

"""What side_by_side.py has measured, by case and engine."""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

from hipfire_cli.cli.charts import save_plot

RUNS = 3

figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def record(case: str, engine: str, *values: float) -> None:
    figures[case][engine] += values
    print(f"{case}, {engine}:", *(f"{value:.4g}" for value in values), file=sys.stderr)


def print_medians() -> None:
    print("| Case (tok/s unless named) | llama.cpp | hipfire | Ratio |\n|---|--:|--:|--:|")
    for case, by_engine in figures.items():
        theirs, ours = (statistics.median(by_engine[engine] or [0]) for engine in ("llama.cpp", "hipfire"))
        compared = f"{theirs:.4g} | {ours:.4g} | {ours / theirs:.2f}" if theirs else f" | {ours:.4g} | "
        print(f"| {case} | {compared} |")


def plot(path: Path, title: str) -> None:
    cases = [case for case in figures if case.startswith(("AR", "Greedy", "Sampled"))]
    series = {
        engine: [(statistics.median(runs := figures[case][engine]), min(runs), max(runs)) for case in cases]
        for engine in ("llama.cpp", "hipfire")
    }
    save_plot(path, title, "decode tok/s, median and range", cases, series)

"""What `hipfire bench` prints: tables and charts of its speeds, or of each op's time with `--profile`."""

import itertools
import statistics
import sys
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from hipfire_cli.cli.charts import bar, bar_chart, columns, save_choices_plot, save_plot
from hipfire_cli.cli.terminal import console
from hipfire_cli.measure.benchmark import Comparison, Side, Spread, best_choices, by_workload
from hipfire_cli.measure.confidence import interval
from hipfire_cli.measure.profile import PassProfile, Profile
from hipfire_cli.system.console import as_command, neutralise

_STYLES = {"AR": "blue"}
_NOTICEABLE = 0.05  # of a speed


def title(result: Comparison) -> str:
    label = ", with SYNTHETIC acceptance" if result.synthetic else ""
    return neutralise(f"{result.model} on {result.device}{label}")


def print_report(results: Sequence[Comparison], runs: int, max_tokens: int) -> None:
    screen = console(sys.stdout)
    for heading, group in itertools.groupby(results, title):
        cases = list(group)
        screen.print(heading, style="bold")
        screen.print(f"Tokens: {max_tokens}. Runs: {runs}. Under each median is its range.")
        if _has_choices(cases):
            _print_choices(screen, cases)
            continue
        screen.print(_speeds(cases, runs))
        for side in _sides(cases[0]):
            if side.expert_miss_rate is not None:
                read = side.expert_ram_miss_rate
                from_disk = "" if read is None else f", and {read:.1%} came from disk"
                screen.print(
                    f"{_name(side)}: {side.expert_miss_rate:.1%} of experts missed the cache{from_disk}."
                )
            if side.distinct_experts:
                screen.print(
                    f"{_name(side)}: {side.distinct_experts:.1f} distinct experts a layer in each window."
                )
        if (windows := _window_times(cases)).rows:
            screen.print(windows)
        bars = [
            ("" if index else _label(case), _name(side), side.decode_tok_s.median)
            for case in cases
            for index, side in enumerate(_sides(case))
        ]
        screen.print("Decode tok/s", bar_chart(bars, _STYLES), "", sep="\n")
        if verdict := _verdict(cases):
            screen.print(verdict, end="\n\n", soft_wrap=True)


def _has_choices(results: Sequence[Comparison]) -> bool:
    """Whether several drafters or depths were compared."""
    return len({_choice(result) for result in results if result.speedup}) > 1


def _choice(result: Comparison) -> str:
    """The flags that choose this drafter and depth."""
    flags = ["--draft", result.draft] * bool(result.draft) + ["--mtp-k", result.mtp_k] * bool(result.mtp_k)
    return neutralise(as_command(list(map(str, flags)))) or "no --draft"


def _print_choices(screen: Console, results: Sequence[Comparison]) -> None:
    for cases in by_workload(results):
        ar = Spread.of(case.ar.decode_tok_s.median for case in cases).median
        screen.print(f"\n{_label(cases[0])}: AR gives {ar:.1f} tok/s", style="bold")
        table = _table(["choice", "mode"], ("tokens/\nwindow", "speed-up"), ["", "drafts kept,\nby position"])
        drafted = [
            (case, case.speculative, case.speedup) for case in cases if case.speculative and case.speedup
        ]
        highest = max(speedup.median for *_, speedup in drafted)
        for case, side, speedup in drafted:
            kept = side.acceptance_by_depth
            table.add_row(
                _choice(case),
                side.mode,
                f"{side.tokens_per_window:.2f}",
                _spread(speedup, 2),
                bar(speedup.median, highest, "green", width=16),
                f"{columns(kept)} {kept[0]:.0%} to {kept[-1]:.0%}" if kept else "",
            )
        screen.print(table)
        screen.print(_best(cases), soft_wrap=True)
    screen.print()


def _best(cases: Sequence[Comparison]) -> str:
    drafted = [case for case in cases if case.speedups]
    if best := best_choices(drafted):
        ties = f" The runs cannot tell it from {' or '.join(map(_choice, best[1:]))}." * (len(best) > 1)
        return f"Best: {_choice(best[0])}, at {statistics.median(best[0].speedups):.2f} times AR.{ties}"
    if all(interval(case.speedups).high < 1 for case in drafted):
        return "Best: --spec off. Every choice is slower than AR."
    return _undecided(len(drafted[0].speedups))


def _verdict(cases: Sequence[Comparison]) -> str | None:
    """What to do about speculation. Synthetic acceptance says nothing of that."""
    by_case = [case.speedups for case in cases if case.speedups and not case.synthetic]
    if not by_case:
        return None
    by_run = list(map(statistics.geometric_mean, zip(*by_case, strict=True)))
    low, high = interval(by_run)
    ratio = f"{statistics.geometric_mean(by_run):.2f} times as fast as plain decoding (AR)"
    if low > 1 - _NOTICEABLE and high < 1 + _NOTICEABLE:
        return f"Speculation makes little difference overall, at {ratio}: leave it as it is."
    if low > 1:
        return f"Speculation is {ratio} here: keep it on."
    if high >= 1:
        return _undecided(len(by_run))
    if any(interval(speedups).low > 1 for speedups in by_case):
        return (
            f"Speculation is only {ratio} overall: use --spec off, except for work like the cases that gain."
        )
    return f"Speculation is only {ratio} here: use --spec off."


def _undecided(runs: int) -> str:
    cause = "One run is too few" if runs == 1 else "The runs vary too much"
    return f"{cause} to say whether speculation helps: repeat with more --runs."


def plot(results: Sequence[Comparison], path: Path) -> None:
    titles = list(dict.fromkeys(map(title, results)))
    if _has_choices(results):
        panels = {
            f"{neutralise(cases[0].model)}: {_label(cases[0])}\n{_best(cases)}": {
                _choice(case): (astuple(case.speedup), case.speculative.acceptance_by_depth)
                for case in cases
                if case.speedup and case.speculative
            }
            for cases in by_workload(results)
        }
        save_choices_plot(path, "\n".join(titles), panels)
        return
    groups = [
        _label(result) if len(titles) == 1 else f"{result.model}\n{_label(result)}" for result in results
    ]
    series = {"AR": [astuple(result.ar.decode_tok_s) for result in results]}
    if drafted := [astuple(result.speculative.decode_tok_s) for result in results if result.speculative]:
        series["speculative"] = drafted
    save_plot(path, "\n".join(titles), "decode tok/s, median and range", groups, series)


def _speeds(cases: Sequence[Comparison], runs: int) -> Table:
    numbers = ("prefill\ntok/s", "decode\ntok/s", "speed-up", "GB/s", "tokens/\nwindow")
    table = _table(["case", ""], numbers, ["drafts\nkept"])
    for case in cases:
        for side in _sides(case):
            drafted = side is case.speculative
            retired = [f"gave up in {side.retired_runs} of {runs} runs"] if side.retired_runs else []
            kept = [f"#{at}: {share:.0%}" for at, share in enumerate(side.acceptance_by_depth, 1)]
            table.add_row(
                "" if drafted else _label(case).replace(", ", "\n"),
                _name(side),
                _spread(side.prefill_tok_s, 0),
                _spread(side.decode_tok_s, 1 if side.decode_tok_s.max < 100 else 0),
                _spread(case.speedup, 2) if drafted and case.speedup else "",
                f"{side.gb_s:.1f}",
                f"{side.tokens_per_window:.2f}",
                "\n".join([*kept, *retired]),
            )
    return table


def _window_times(cases: Sequence[Comparison]) -> Table:
    table = _table(["case"], ("drafts", "window ms", f"{cases[0].cost_source} ms", "error"), [])
    for case in cases:
        label = _label(case)
        for window in itertools.chain.from_iterable(side.windows for side in _sides(case)):
            if window.predicted_ms:
                times = f"{window.measured_ms:.2f}", f"{window.predicted_ms:.2f}"
                table.add_row(
                    label, str(window.drafts), *times, f"{window.predicted_ms / window.measured_ms - 1:+.0%}"
                )
                label = ""
    return table


def _table(before: Sequence[str], numbers: Sequence[str], after: Sequence[str]) -> Table:
    """A table with `numbers` aligned right. On a narrow screen a cell folds, and never loses digits."""
    headers = [
        Column(header, justify="right" if header in numbers else "left", overflow="fold")
        for header in (*before, *numbers, *after)
    ]
    return Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _sides(case: Comparison) -> list[Side]:
    return [case.ar, case.speculative] if case.speculative else [case.ar]


def _name(side: Side) -> str:
    return "AR" if side.mode == "off" else side.mode


def _label(case: Comparison) -> str:
    depth, together = (
        f", depth {case.depth}" * (case.depth > 0),
        f", {case.parallel} at once" * (case.parallel > 1),
    )
    return neutralise(f"{case.prompt}, {case.sampling}{depth}{together}")


def _spread(spread: Spread, digits: int) -> str:
    median, low, high = (f"{value:.{digits}f}" for value in astuple(spread))
    return median if low == high else f"{median}\n{low}-{high}"


def print_profile(profile: Profile) -> None:
    screen = console(sys.stdout)
    screen.print(neutralise(f"{profile.model} on {profile.device}, on random tokens"), style="bold")
    for one in profile.passes:
        total_ms, total_bytes = sum(op.ms for op in one.ops), sum(op.bytes for op in one.ops)
        table = _table(["op"], ("calls", "launches", "ms", "share", "weights MB", "GB/s"), [])
        rows = [
            (op.op, op.calls, op.launches, op.ms, op.bytes) for op in sorted(one.ops, key=lambda op: -op.ms)
        ]
        rows.append(
            (
                "all",
                sum(op.calls for op in one.ops),
                sum(op.launches for op in one.ops),
                total_ms,
                total_bytes,
            )
        )
        for name, calls, launches, ms, nbytes in rows:
            traffic = (f"{nbytes / 1e6:.1f}", f"{nbytes / ms / 1e6:.1f}") if nbytes else ()
            table.add_row(name, str(calls), str(launches), f"{ms:.3f}", f"{ms / total_ms:.0%}", *traffic)
        screen.print(_pass_heading(one), table)


def _pass_heading(one: PassProfile) -> str:
    experts = f", {one.distinct_experts:.1f} distinct experts a layer" if one.distinct_experts else ""
    kind = "Prefill" if one.prefill else "Decode"
    return f"{kind} of {one.rows} row{'s' * (one.rows > 1)} at depth {one.depth}{experts}"

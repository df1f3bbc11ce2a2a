"""`calibrate`, `bench` and `train` conclude only what their times support. The times here are made up."""

import itertools
import statistics
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from hipfire_cli.decoding.window import Window
from hipfire_cli.measure import calibration
from hipfire_cli.measure.benchmark import Comparison, Side, Spread
from hipfire_cli.measure.confidence import interval

QUIET, BUSY = (10, 10.2), (10, 25)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 10, 64])
def test_the_interval_is_student_s(count):
    logs = np.random.default_rng(count).normal(size=count)
    expected = scipy.stats.t.interval(0.95, count - 1, logs.mean(), scipy.stats.sem(logs))
    assert np.log(interval(np.exp(logs))) == pytest.approx(expected, abs=0.02)


@pytest.fixture
def calibrate(hipfire, monkeypatch):
    """Calibrates on rounds in which each depth takes the next pair of times."""
    monkeypatch.setattr(calibration, "_ENOUGH_S", 0)

    def run(pairs):
        rounds = (
            [Window("mtp", 0, [0] * n, [0], 1.0, ms) for n in range(16) for ms in each] for each in pairs
        )
        monkeypatch.setattr(calibration, "_rounds", lambda _: rounds)
        return hipfire("calibrate", "--json")

    return run


def test_a_busy_machine_leaves_the_earlier_table(calibrate):
    earlier = (path := Path(calibrate([QUIET] * 3).json["path"])).read_bytes()
    outcome = calibrate(itertools.repeat(BUSY))
    assert outcome.status == 1 and "too busy" in outcome.err and path.read_bytes() == earlier


def test_calibrate_measures_on_through_a_busy_spell(calibrate):
    table = calibrate(itertools.chain([(20, 50)] * 2, itertools.repeat(QUIET))).json
    assert table["rows_ms"] == pytest.approx([10.2] * 16, abs=0.2)


@pytest.fixture
def bench(hipfire, monkeypatch):
    """Reports on cases of a prompt, a depth cap and each run's speed-up."""
    speed = Spread(10, 10, 10)
    sides = [Side(mode, speed, speed, 1, 0, None, None, None, 1, [0.33, 0], 1, []) for mode in ("off", "mtp")]

    def run(cases, *flags):
        common = 9, 0, "greedy", 1, False, "generic", {}, *sides
        results = [
            Comparison("m", "cpu", prompt, *common, Spread.of(speedups), True, None, cap, speedups)
            for prompt, cap, speedups in cases
        ]
        monkeypatch.setattr("hipfire_cli.measure.benchmark.benchmark", lambda *_: results)
        return hipfire("bench", *flags)

    return run


@pytest.mark.parametrize(
    ("by_case", "advice"),
    [
        ([[0.92, 0.93, 0.94]], "0.93 times as fast as plain decoding (AR) here: use --spec off."),
        ([[1.4, 1.5, 1.6]], "keep it on."),
        ([[1.0, 1.01, 1.02]], "leave it as it is."),
        ([[1.2, 1.21, 1.22], [0.5, 0.51, 0.52]], "except for work like the cases that gain."),
        ([[0.67]], "One run is too few"),
        ([[1.12], [1.3]], "One run is too few"),
        ([[0.8, 1.2, 1.6]], "vary too much"),
        ([[0.6, 1.0, 1.6]], "vary too much"),
        ([[1.02, 1.4]], "vary too much"),
        ([[0.5, 0.9, 1.5], [1.01, 1.3, 1.4]], "vary too much"),
    ],
)
def test_bench_ends_with_what_the_runs_support(bench, by_case, advice):
    shown = bench([(f"case {number}", None, speedups) for number, speedups in enumerate(by_case)]).out
    assert advice in shown.strip().splitlines()[-1]
    assert "#1: 33%" in shown and "gave up in 1 of 3 runs" in shown


@pytest.mark.parametrize(
    ("first", "second", "best", "advice"),
    [
        ([1.2, 1.21, 1.22], [1.5, 1.52, 1.51], [2], "Best: --mtp-k 2, at 1.51 times AR."),
        ([1.4, 1.5, 1.6], [1.55, 1.52, 1.51], [2, 1], "The runs cannot tell it from --mtp-k 1."),
        ([0.5, 0.51, 0.52], [0.8, 0.81, 0.82], [], "Every choice is slower than AR."),
        ([0.5, 0.51, 0.52], [0.7, 0.9, 1.3], [], "repeat with more --runs."),
        ([1.2], [1.5], [], "repeat with more --runs."),
    ],
)
def test_the_best_choice_must_surely_beat_plain_decoding(bench, first, second, best, advice):
    cases = [("code", 1, first), ("code", 2, second)]
    assert bench(cases).out.strip().endswith(advice)
    assert [each["mtp_k"] for each in bench(cases, "--json").json["best"]] == best


@pytest.mark.parametrize(
    ("speedups", "advice"),
    [
        ([0.92, 0.93, 0.94], "does not help yet. Add prompts"),
        ([0.8, 1.1, 1.5], "does not clearly help yet"),
        ([1.4], "does not clearly help yet"),
        ([1.4, 1.5, 1.6], "Use it with: hipfire run -m m --draft d"),
    ],
)
def test_train_recommends_only_a_drafter_that_helps(hipfire, monkeypatch, speedups, advice):
    from hipfire_cli.training import job

    held_out = job.Evaluation(1, 3, 1.5, 0.4, 100, statistics.median(speedups), speedups)
    report = job.Report("m", "cpu", "eagle3", "d", 3, 48, 1, held_out)
    monkeypatch.setattr(job.TrainingJob, "run", lambda *_: report)
    shown = hipfire("train", "--prompts", "-", "-o", "d", stdin=b'{"prompt": "a"}\n{"prompt": "b"}').out
    assert advice in shown and ("Use it" in shown) == ("Use it" in advice)

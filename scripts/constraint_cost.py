"""Time a model's MTP windows with and without a constraint, and print the medians.

Random weights accept almost no drafts, which does not change what a window of three costs. They repeat
themselves when greedy, so the replies are sampled hot. The cases take turns.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from hipfire_cli.decoding.window import Window
from hipfire_cli.engine import Engine, Options
from hipfire_cli.engine.job import Job

RUNS, TOKENS, DEPTH = 3, 96, 3
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "note": {"type": "string", "maxLength": 80}},
    "required": ["name", "note"],
    "additionalProperties": False,
}
FREE = Options(raw=True, temperature=2, max_tokens=TOKENS, spec="mtp", mtp_k=DEPTH, fixed_depth=True)
CASES = {
    "Free": FREE,
    "A long string": replace(FREE, json_schema={"type": "string"}),
    "Records of short strings": replace(FREE, json_schema={"type": "array", "items": RECORD, "minItems": 99}),
    "A regular expression": replace(FREE, regex="( [a-z0-9]+){999}"),
}


def window_times(engine: Engine, options: Options) -> list[float]:
    windows: list[Window] = []
    engine.scheduler.run(Job(engine.loaded, engine.request("def", options), on_window=windows.append))
    return [each.ms for each in windows if each.source == "mtp" and len(each.drafts) == DEPTH]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    times: dict[str, list[float]] = {case: [] for case in CASES}
    with Engine(args.model, device=args.device, context=4096) as engine:
        for seed in range(RUNS):
            for case, options in CASES.items():
                times[case] += window_times(engine, replace(options, seed=seed))
    free = statistics.median(times["Free"])
    print("| Constraint | Windows | Median, ms | Over a free one |\n|---|--:|--:|--:|")
    for case, each in times.items():
        median = statistics.median(each or [float("nan")])
        print(f"| {case} | {len(each)} | {median:.2f} | {median / free - 1:+.1%} |")


if __name__ == "__main__":
    main()

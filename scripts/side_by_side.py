"""Time hipfire and llama.cpp on the same files and machine, and print the medians side by side.

    side_by_side.py LLAMA_BIN gpu BENCHMARK_MODEL
    side_by_side.py LLAMA_BIN host BENCHMARK_MODEL --host-layers N
    side_by_side.py LLAMA_BIN cpu MODEL... [--draft SMALL_MODEL]

LLAMA_BIN holds llama-bench and llama-server. The host suite keeps N layers' experts in host memory. With
--draft, the last model is also run with that drafter.
"""

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from peer import llama_bench, llama_server, output_of, served_speed

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.cli.charts import check_plot, save_plot
from hipfire_cli.engine import Engine
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.runtime.feed import Span
from hipfire_cli.weights.gguf_file import open_gguf

HIPFIRE = [sys.executable, "-m", "hipfire_cli"]
RUNS = 3
RATES = "0.85,0.65,0.5"
TOKENS = 256
DEPTH = 32768
SAMPLED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0, "presence_penalty": 1.5}
DRAFT_PROMPT, DRAFT_TOKENS, DRAFT_DEPTHS = (
    "Write a Python function that merges two sorted lists.",
    96,
    (3, 5, 7),
)

figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def record(case: str, engine: str, *values: float) -> None:
    figures[case][engine] += values
    print(f"{case}, {engine}:", *(f"{value:.4g}" for value in values), file=sys.stderr)


def pass_speeds(model: Path, device: str, row_counts: tuple[int, ...], repeats: int) -> list[list[float]]:
    """Tokens a second from an empty context, after a warm-up, as llama-bench times them."""
    with Engine(model, device=device, spec="off") as engine:
        target, sequence, speeds = engine.loaded.runner, engine.loaded.sequence, []
        for rows in row_counts:
            times = []
            for repeat in range(1 + repeats):
                ids = [(7919 * (repeat * rows + row) + 1000) % target.vocabulary for row in range(rows)]
                sequence.rewind(0)
                began = time.perf_counter()
                prefilled = rows - 1 if rows > DECODE_ROWS else 0
                for start in range(0, prefilled, target.chunk_rows):
                    target.prefill(Span(sequence, ids[start : min(start + target.chunk_rows, prefilled)]))
                target.candidates(Span(sequence, ids[prefilled:]))
                times.append(time.perf_counter() - began)
            speeds.append([rows / seconds for seconds in times[1:]])
        return speeds


def fresh_pass_speeds(
    model: Path, device: str, row_counts: tuple[int, ...], repeats: int
) -> list[list[float]]:
    with ProcessPoolExecutor(1) as process:
        return process.submit(pass_speeds, model, device, row_counts, repeats).result()


def llama_on_gpu(folder: Path, model: Path) -> None:
    common = "-ngl", 99, "-fa", 1
    short = llama_bench(folder, model, *common, "-r", RUNS, "-p", 512, "-n", 128)
    record("AR decode", "llama.cpp", *short[0, 128, 0])
    record("Prefill 512", "llama.cpp", *short[512, 0, 0])
    wide = *common, "-r", RUNS, "-b", 4096, "-ub", 2048
    record("Prefill 4096", "llama.cpp", *llama_bench(folder, model, *wide, "-p", 4096, "-n", 0)[4096, 0, 0])
    deep = llama_bench(folder, model, *wide, "-p", 0, "-n", 64, "-d", DEPTH)
    record(f"AR at depth {DEPTH}", "llama.cpp", *deep[0, 64, DEPTH])
    for run in range(RUNS):
        began = time.perf_counter()
        with llama_server(
            folder, model, *common, "--spec-type", "draft-mtp", "--spec-synth-rates", RATES
        ) as server:
            served_speed(f"{server}/completion", prompt="def", n_predict=1)
            record("Start to first token, s", "llama.cpp", time.perf_counter() - began)
            for name, sampler in ("Greedy", {"temperature": 0}), ("Sampled", SAMPLED):
                speed = served_speed(
                    f"{server}/completion", prompt="def", n_predict=TOKENS, seed=run, **sampler
                )
                record(f"{name} MTP, synthetic", "llama.cpp", speed)


def hipfire_on_gpu(model: Path, device: str) -> None:
    sampler = [f"--{name.replace('_', '-')}={value}" for name, value in SAMPLED.items()]
    bench = *HIPFIRE, "bench", "-m", model, "--device", device, "--synthetic-acceptance", RATES, "--json"
    greedy, sampled = output_of(*bench, "--runs", RUNS, "-n", 2 * TOKENS, *sampler)["results"]
    (deep,) = output_of(*bench, "--runs", RUNS, "-n", 64, "-t", 0, "--spec", "off", "--depth", DEPTH)[
        "results"
    ]
    sides = {
        "AR decode": greedy["ar"],
        "Greedy MTP, synthetic": greedy["speculative"],
        "Sampled MTP, synthetic": sampled["speculative"],
        f"AR at depth {DEPTH}": deep["ar"],
    }
    for case, side in sides.items():
        record(case, "hipfire", *side["decode_tok_s"].values())  # of three runs, the median, least and most
    step, window = (greedy[side]["windows"][-1]["measured_ms"] for side in ("ar", "speculative"))
    record("A window minus an AR step, ms", "hipfire", window - step)
    record("Host time in a window, %", "hipfire", 100 * greedy["speculative"]["host_share"])
    record("Distinct experts a layer in a window", "hipfire", greedy["speculative"]["distinct_experts"])
    for rows, speeds in zip((512, 4096), fresh_pass_speeds(model, device, (512, 4096), RUNS), strict=True):
        record(f"Prefill {rows}", "hipfire", *speeds)
    for _ in range(RUNS):
        began = time.perf_counter()
        output_of(*HIPFIRE, "run", "-m", model, "--device", device, "--raw", "-n", 1, "--json", "def")
        record("Start to first token, s", "hipfire", time.perf_counter() - began)


def both_with_host_experts(folder: Path, model: Path, device: str, host_layers: int) -> None:
    """llama.cpp decodes those experts on the CPU; hipfire's GPU reads them over the bus."""
    layers = trunk_layers(Keys(open_gguf(model)))
    os.environ["HIPFIRE_QWEN4_EXPERT_VRAM_LAYERS"] = str(layers - host_layers)
    bench = *HIPFIRE, "bench", "-m", model, "--device", device, "--synthetic-acceptance", RATES, "--json"
    (ours,) = output_of(*bench, "--runs", RUNS, "-n", TOKENS // 2, "-t", 0)["results"]
    record("AR decode", "hipfire", *ours["ar"]["decode_tok_s"].values())
    record("Greedy MTP, synthetic", "hipfire", *ours["speculative"]["decode_tok_s"].values())
    lengths = 512, 2048
    for rows, speeds in zip(lengths, fresh_pass_speeds(model, device, lengths, RUNS), strict=True):
        record(f"Prefill {rows}", "hipfire", *speeds)

    common = "-ngl", 99, "-fa", 1, "--n-cpu-moe", host_layers, "-t", len(os.sched_getaffinity(0))
    theirs = llama_bench(folder, model, *common, "-r", RUNS, "-ub", 2048, "-p", "512,2048", "-n", 64)
    record("AR decode", "llama.cpp", *theirs[0, 64, 0])
    for rows in lengths:
        record(f"Prefill {rows}", "llama.cpp", *theirs[rows, 0, 0])
    with llama_server(
        folder, model, *common, "--spec-type", "draft-mtp", "--spec-synth-rates", RATES
    ) as server:
        for run in range(RUNS):
            speed = served_speed(
                f"{server}/completion", prompt="def", n_predict=TOKENS // 2, seed=run, temperature=0
            )
            record("Greedy MTP, synthetic", "llama.cpp", speed)


def both_on_cpu(folder: Path, model: Path) -> None:
    """The engines take turns, since a shared machine's speed drifts."""
    threads = "-t", len(os.sched_getaffinity(0))
    for _ in range(RUNS):
        theirs = llama_bench(folder, model, *threads, "-r", 1, "-p", 256, "-n", 32)
        few = llama_bench(folder, model, *threads, "-r", 9, "-p", 4, "-n", 0)
        record(f"{model.stem}: AR", "llama.cpp", *theirs[0, 32, 0])
        record(f"{model.stem}: 4 rows", "llama.cpp", statistics.median(few[4, 0, 0]))
        record(f"{model.stem}: prefill 256", "llama.cpp", *theirs[256, 0, 0])
        plain = "--device", "cpu", "--spec", "off", "--raw", "-t", 0, "-n", 32, "--ignore-eos"
        run = output_of(*HIPFIRE, "run", "-m", model, *plain, "--json", "def")
        record(f"{model.stem}: AR", "hipfire", run["timings"]["decode_tok_s"])
        record(
            f"{model.stem}: 4 rows", "hipfire", statistics.median(fresh_pass_speeds(model, "cpu", (4,), 9)[0])
        )
        record(f"{model.stem}: prefill 256", "hipfire", *fresh_pass_speeds(model, "cpu", (256,), 1)[0])


def both_drafted_on_cpu(folder: Path, model: Path, draft: Path) -> None:
    messages = [{"role": "user", "content": DRAFT_PROMPT}]
    run = (
        *HIPFIRE,
        "run",
        "-m",
        model,
        "--draft",
        draft,
        "--device",
        "cpu",
        "-t",
        0,
        "-n",
        DRAFT_TOKENS,
        "--json",
    )
    for _ in range(RUNS):
        for depth in DRAFT_DEPTHS:
            case = f"{model.stem} drafted, at most {depth}"
            flags = (
                "-t",
                len(os.sched_getaffinity(0)),
                "-md",
                draft,
                "--spec-type",
                "draft-simple",
                "--spec-draft-n-max",
                depth,
            )
            with llama_server(folder, model, *flags) as server:
                url = f"{server}/v1/chat/completions"
                record(
                    case,
                    "llama.cpp",
                    served_speed(url, messages=messages, max_tokens=DRAFT_TOKENS, temperature=0),
                )
            record(
                case,
                "hipfire",
                output_of(*run, "--ignore-eos", "--mtp-k", depth, DRAFT_PROMPT)["timings"]["decode_tok_s"],
            )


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_bin", type=Path)
    parser.add_argument("suite", choices=["gpu", "host", "cpu"])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", default="auto", help="hipfire's GPU")
    parser.add_argument("--host-layers", type=int, default=32)
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--plot", type=Path, help="draw the gpu suite's decode speeds to this .svg file")
    args = parser.parse_args()
    check_plot(args.plot)
    if args.suite != "cpu" and (len(args.models) > 1 or args.draft):
        parser.error(f"the {args.suite} suite takes one model, with its head inside")
    if args.suite == "host":
        both_with_host_experts(args.llama_bin, args.models[0], args.device, args.host_layers)
    elif args.suite == "gpu":
        hipfire_on_gpu(args.models[0], args.device)
        llama_on_gpu(args.llama_bin, args.models[0])
        if args.plot:
            plot(args.plot, "Flash-Next's shape with random weights, Q8_0")
    else:
        for model in args.models:
            both_on_cpu(args.llama_bin, model)
        if args.draft:
            both_drafted_on_cpu(args.llama_bin, args.models[-1], args.draft)
    print_medians()


if __name__ == "__main__":
    main()

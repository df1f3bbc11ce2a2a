"""Time hipfire and llama.cpp on the same files and machine, and print the medians side by side.

    side_by_side.py LLAMA_BIN gpu BENCHMARK_MODEL
    side_by_side.py LLAMA_BIN serve BENCHMARK_MODEL
    side_by_side.py LLAMA_BIN dense DENSE_MODEL...
    side_by_side.py LLAMA_BIN drafted MODEL --draft DRAFTER [--rates 0.85,0.65,0.5]
    side_by_side.py LLAMA_BIN trained MODEL DRAFTER... --prompts FILE
    side_by_side.py LLAMA_BIN host UNEVEN_MODEL --expert-cache MIB
    side_by_side.py LLAMA_BIN long UNEVEN_MODEL --expert-cache MIB
    side_by_side.py LLAMA_BIN disk UNEVEN_MODEL
    side_by_side.py LLAMA_BIN deep DENSE_MODEL
    side_by_side.py LLAMA_BIN pictures MODEL TOWER
    side_by_side.py LLAMA_BIN embed MODEL --prompts LINES [--checkpoint NAME]
    side_by_side.py LLAMA_BIN cpu MODEL... [--draft SMALL_MODEL]

LLAMA_BIN holds llama.cpp's programs. The host suite gives each engine that much of the card for
experts. The long suite reads a prompt of 32K tokens with that much, and the deep suite times passes after
one. The disk suite fills the RAM, so that half of the experts fit nowhere. The drafted suite keeps each
draft at a synthetic rate, and the trained suite answers a batch file's prompts. In the cpu suite, the last
model is also run with the drafter.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from embedding import both_embedding
from figures import RUNS, plot, print_medians, record
from long_context import DEPTH, both_deep, both_with_long_prompt
from on_disk import both_on_disk
from peer import clients_speed, llama_bench, llama_server, output_of, served_speed, served_timings, server_of
from towers import both_with_pictures

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.cli.charts import check_plot
from hipfire_cli.engine import Engine, Options, Result
from hipfire_cli.engine.job import Job
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.measure.workloads import SyntheticVerifier, distinct_tokens
from hipfire_cli.runtime.feed import Span
from hipfire_cli.settings import Settings
from hipfire_cli.system.machine import usable_cores
from hipfire_cli.weights.gguf_file import open_gguf

HIPFIRE = [sys.executable, "-m", "hipfire_cli"]
CORES = usable_cores()
RATES = "0.85,0.65,0.5"
TOKENS = 256
CLIENTS = 1, 4, 8
CPU_SHARES = 0, 0.5  # of its cache's misses, that the peer computes on the CPU; the faster is reported
SAMPLED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0, "presence_penalty": 1.5}
DRAFT_PROMPT, DRAFT_TOKENS, DRAFT_DEPTHS = (
    "Write a Python function that merges two sorted lists.",
    96,
    (3, 5, 7),
)
TRAINED_TOKENS, TRAINED_DEPTHS = 200, (1, 2, 3, 5)


def pass_speeds(
    model: Path, device: str, row_counts: tuple[int, ...], repeats: int, layers: int | None
) -> list[list[float]]:
    """Tokens a second from an empty context, after a warm-up, as llama-bench times them."""
    with Engine(model, device=device, gpu_layers=layers, spec="off") as engine:
        target, sequence, speeds = engine.loaded.runner, engine.scheduler.claim(), []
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
    model: Path, device: str, row_counts: tuple[int, ...], repeats: int, layers: int | None = None
) -> list[list[float]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(pass_speeds, model, device, row_counts, repeats, layers).result()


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
                request = {"prompt": "def", "n_predict": TOKENS, "seed": run, **sampler}
                speed = max(
                    served_speed(f"{server}/completion", **request, backend_sampling=on)
                    for on in (False, True)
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


def both_serving(folder: Path, model: Path, device: str) -> None:
    """Random weights accept no drafts, so neither engine drafts."""
    flags = "--device", device, "--spec", "off", "--parallel", max(CLIENTS), "-c", 4096 * max(CLIENTS)
    with server_of(*HIPFIRE, "serve", "-m", model, *flags) as server:
        for clients in CLIENTS:
            clients_speed(server, clients, TOKENS // 8, seed=RUNS)
            speeds = (clients_speed(server, clients, TOKENS, seed=run) for run in range(RUNS))
            record(f"{clients} at once, in all", "hipfire", *speeds)
    for clients in CLIENTS:
        layouts = ("--no-kv-unified", "--kv-unified") if clients > 1 else ("--no-kv-unified",)
        tries = [llama_serving(folder, model, clients, layout) for layout in layouts]
        record(f"{clients} at once, in all", "llama.cpp", *max(tries, key=statistics.median))


def llama_serving(folder: Path, model: Path, clients: int, layout: str) -> list[float]:
    """It is far slower with idle slots, so it gets one for each client, and its faster way to sample."""
    command = folder / "llama-server", "-m", model, "-ngl", 99, "-fa", 1, "-np", clients, "-c", 4096 * clients
    with server_of(*command, layout) as server:

        def speed(tokens: int, seed: int, on_card: bool) -> float:
            return clients_speed(server, clients, tokens, seed, backend_sampling=on_card)

        speed(TOKENS // 16, RUNS, True)
        on_card = max(False, True, key=lambda on_card: speed(TOKENS // 6, RUNS, on_card))
        speeds = [speed(TOKENS, run, on_card) for run in range(RUNS)]
    print(f"llama.cpp, {clients} {layout}, {on_card=} gave {statistics.median(speeds):.4g}", file=sys.stderr)
    return speeds


def both_dense(folder: Path, model: Path, device: str, layers: int | None) -> None:
    """From an empty context, as llama-bench does. Its -ngl counts the output matrix as one more layer."""
    tokens = 128 if layers is None else 32
    flags = "-ngl", 99 if layers is None else layers + 1, "-t", CORES, "-fa", 1, "-r", RUNS
    theirs = llama_bench(folder, model, *flags, "-p", 512, "-n", tokens)
    record(f"{model.stem}: AR", "llama.cpp", *theirs[0, tokens, 0])
    record(f"{model.stem}: prefill 512", "llama.cpp", *theirs[512, 0, 0])
    with Engine(model, device=device, gpu_layers=layers, spec="off", context=4096) as engine:
        options = Options(raw=True, temperature=0, max_tokens=tokens, ignore_eos=True)
        speeds = [engine.generate("def", options).result().timings.decode_tok_s for _ in range(1 + RUNS)]
    record(f"{model.stem}: AR", "hipfire", *speeds[1:])
    record(
        f"{model.stem}: prefill 512", "hipfire", *fresh_pass_speeds(model, device, (512,), RUNS, layers)[0]
    )


def both_drafted(folder: Path, model: Path, draft: Path, device: str, rates: str) -> None:
    """Both draft to a fixed depth, one for each rate."""
    case, depth = f"{model.stem} with {draft.stem}, synthetic", rates.count(",") + 1
    bench = *HIPFIRE, "bench", "-m", model, "--draft", draft, "--device", device, "-c", 4096, "-t", 0
    bench_flags = "--synthetic-acceptance", rates, "--runs", RUNS, "-n", TOKENS, "--json"
    (ours,) = output_of(*bench, *bench_flags)["results"]
    record(f"{model.stem}: AR after 512 tokens", "hipfire", *ours["ar"]["decode_tok_s"].values())
    record(case, "hipfire", *ours["speculative"]["decode_tok_s"].values())
    kind = f"draft-{ours['speculative']['mode']}"
    drafting = "-md", draft, "--spec-type", kind, "--spec-draft-n-max", depth
    prompt = random.Random(0).sample(range(1000, 2000), 512)
    with llama_server(folder, model, "-ngl", 99, "-fa", 1, *drafting, "--spec-synth-rates", rates) as server:
        ask = partial(served_speed, f"{server}/completion", prompt=prompt, n_predict=TOKENS, temperature=0)
        record(
            case, "llama.cpp", *(max(ask(backend_sampling=on) for on in (False, True)) for _ in range(RUNS))
        )


def hipfire_trained(model: Path, draft: Path, device: str, prompts: list[str]) -> str:
    """Greedy, without n-grams, and at the depths that it chooses. Returns the drafter's kind."""
    usual, settings = Options(temperature=0, max_tokens=TRAINED_TOKENS), Settings(mtp_ngram=False)
    with Engine(model, draft=draft, device=device, context=4096, settings=settings) as engine:

        def answers(options: Options) -> list[Result]:
            return [engine.generate(prompt, options).result() for prompt in prompts]

        fixed = answers(replace(usual, fixed_depth=True))
        tokens = sum(len(each.token_ids) + (each.finish_reason == "stop") for each in fixed)
        windows, depth = sum(each.speculation.windows for each in fixed), fixed[0].settings["mtp_k"]
        record(f"{draft.stem}: tokens a window at depth {depth}", "hipfire", tokens / windows)
        for case, options in ("AR", replace(usual, spec="off")), (draft.stem, usual):
            record(case, "hipfire", tokens / sum(each.timings.decode_s for each in answers(options)))
    return fixed[0].speculation.mode


def llama_trained(folder: Path, model: Path, prompts: list[str], *flags: object) -> float:
    """Tokens a second over all replies, by its faster way to sample."""
    with llama_server(folder, model, *flags) as server:

        def speed(asked: list[str], on_card: bool) -> float:
            greedy = {"max_tokens": TRAINED_TOKENS, "temperature": 0, "ignore_eos": False}
            ask = partial(served_timings, f"{server}/v1/chat/completions", **greedy, backend_sampling=on_card)
            runs = [ask(messages=[{"role": "user", "content": prompt}]) for prompt in asked]
            return 1000 * sum(run["predicted_n"] for run in runs) / sum(run["predicted_ms"] for run in runs)

        speed(prompts[:1], True)
        return speed(prompts, max(False, True, key=partial(speed, prompts[:1])))


def both_trained(folder: Path, model: Path, drafts: list[Path], device: str, batch: Path) -> None:
    """The peer has the best of a few depths."""
    prompts = [json.loads(line)["prompt"] for line in batch.read_text().splitlines()]
    placed = ("-ngl", 0, "-ngld", 0, "-t", CORES) if device == "cpu" else ("-ngl", 99, "-fa", 1)
    for draft in drafts:
        kind = hipfire_trained(model, draft, device, prompts)
        drafting = *placed, "-md", draft, "--spec-type", f"draft-{kind}", "--spec-draft-n-max"
        speeds = {depth: llama_trained(folder, model, prompts, *drafting, depth) for depth in TRAINED_DEPTHS}
        print(f"llama.cpp with {draft.stem} gave, by depth, {speeds}", file=sys.stderr)
        record(draft.stem, "llama.cpp", max(speeds.values()))
        record("AR", "llama.cpp", llama_trained(folder, model, prompts, *placed))


def hipfire_with_host_experts(model: Path, device: str, cache_mib: int) -> None:
    """Pinning takes long, so one load serves all runs. Each has its own tokens, after one to warm up."""
    with Engine(model, device=device, context=4096, expert_cache=cache_mib) as engine:
        loaded, rates = engine.loaded, [float(rate) for rate in RATES.split(",")]
        tokens = distinct_tokens(loaded.runner.vocabulary, seed=0)
        plain = Options(raw=True, temperature=0, max_tokens=TOKENS // 2, ignore_eos=True, spec="off")
        cases = {"AR decode": plain, "Default MTP, synthetic": replace(plain, spec="mtp")}
        for run, (case, options) in itertools.product(range(1 + RUNS), cases.items()):
            request = engine.request("def", options).with_ids(list(itertools.islice(tokens, 513)))
            verifier = SyntheticVerifier(request.sampler, rates, tokens)
            (result,) = engine.scheduler.run(Job(loaded, request, verifier=verifier))
            if run:
                record(case, "hipfire", result.timings.decode_tok_s)
                record("Prefill 512", "hipfire", result.timings.prefill_tok_s)
            if run and result.expert_miss_rate:
                record(f"{case}: misses, %", "hipfire", 100 * result.expert_miss_rate)


def llama_with_host_experts(
    folder: Path, model: Path, vocabulary: int, *flags: object
) -> tuple[list[float], list[float]]:
    """Decode and prefill speeds, after a run to warm up."""
    stream, varied = random.Random(0), {"n_predict": TOKENS // 2, "temperature": 2, "top_k": 200}
    with llama_server(folder, model, "-t", CORES, *flags) as server:
        _, *runs = (
            served_timings(
                f"{server}/completion", prompt=stream.sample(range(vocabulary), 512), seed=run, **varied
            )
            for run in range(1 + RUNS)
        )
    decode = [run["predicted_per_second"] for run in runs]
    print("llama.cpp", *flags, f"gave {statistics.median(decode):.4g}", file=sys.stderr)
    return decode, [run["prompt_per_second"] for run in runs]


def both_with_host_experts(folder: Path, model: Path, device: str, cache_mib: int) -> None:
    """A random model repeats a token when greedy, which would flatter a cache, so both get varied ones."""
    file = open_gguf(model)
    layers = trunk_layers(Keys(file))
    hipfire_with_host_experts(model, device, cache_mib)

    # Without mmap the peer pins its experts, as hipfire does.
    placed = "-ngl", 99, "-fa", 1, "--n-cpu-moe", layers, "--moe-cache-mib", cache_mib, "--load-mode", "none"
    drafting = "--spec-type", "draft-mtp", "--spec-synth-rates", RATES
    vocabulary = file.tensors["token_embd.weight"].shape[0]
    for case, flags in ("AR decode", ()), ("Default MTP, synthetic", drafting):
        tries = [
            llama_with_host_experts(
                folder, model, vocabulary, *placed, *flags, "--moe-cache-cpu-share", share
            )
            for share in CPU_SHARES
        ]
        decode, prefill = max(tries, key=lambda speeds: statistics.median(speeds[0]))
        record(case, "llama.cpp", *decode)
        record("Prefill 512", "llama.cpp", *prefill)


def both_on_cpu(folder: Path, model: Path) -> None:
    """The engines take turns, since a shared machine's speed drifts."""
    threads = "-t", CORES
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
            flags = ("-t", CORES, "-md", draft, "--spec-type", "draft-simple", "--spec-draft-n-max", depth)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_bin", type=Path)
    one_model = "gpu", "serve", "drafted", "host", "long", "disk", "deep", "embed"
    parser.add_argument("suite", choices=[*one_model, "dense", "trained", "pictures", "cpu"])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", default="auto", help="hipfire's GPU")
    parser.add_argument("--expert-cache", type=int, default=12000, metavar="MIB")
    parser.add_argument("--gpu-layers", type=int, help="layers on the card, in the dense suite")
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--prompts", type=Path, help="the trained suite's batch file, or lines to embed")
    parser.add_argument("--checkpoint", help="for sentence-transformers, in the embed suite")
    parser.add_argument("--rates", default=RATES, help="the share of windows that keep each draft")
    parser.add_argument("--plot", type=Path, help="draw the gpu suite's decode speeds to this .svg file")
    args = parser.parse_args()
    check_plot(args.plot)
    if args.suite in one_model and len(args.models) > 1:
        parser.error(f"the {args.suite} suite takes one model")
    if args.suite != "cpu" and bool(args.draft) != (args.suite == "drafted"):
        parser.error("the drafted suite needs --draft, and only the cpu suite takes it too")
    if (args.suite in ("trained", "embed")) != bool(args.prompts):
        parser.error("the trained and embed suites need --prompts, and no other takes it")
    if args.suite == "pictures" and len(args.models) != 2:
        parser.error("the pictures suite takes a model and its tower")
    if args.suite == "dense":
        for model in args.models:
            both_dense(args.llama_bin, model, args.device, args.gpu_layers)
    elif args.suite == "drafted":
        both_drafted(args.llama_bin, args.models[0], args.draft, args.device, args.rates)
    elif args.suite == "trained":
        both_trained(args.llama_bin, args.models[0], args.models[1:], args.device, args.prompts)
    elif args.suite == "serve":
        both_serving(args.llama_bin, args.models[0], args.device)
    elif args.suite == "host":
        both_with_host_experts(args.llama_bin, args.models[0], args.device, args.expert_cache)
    elif args.suite == "long":
        both_with_long_prompt(args.llama_bin, args.models[0], args.device, args.expert_cache)
    elif args.suite == "disk":
        both_on_disk(args.llama_bin, args.models[0], args.device, args.rates)
    elif args.suite == "pictures":
        both_with_pictures(args.llama_bin, args.models[0], args.models[1], args.device)
    elif args.suite == "embed":
        both_embedding(args.llama_bin, args.models[0], args.device, args.prompts, args.checkpoint)
    elif args.suite == "deep":
        both_deep(args.llama_bin, args.models[0], args.device)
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

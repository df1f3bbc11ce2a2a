"""The suite of side_by_side.py for a model whose experts fit neither the card nor the RAM."""

import itertools
import mmap
import multiprocessing
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from figures import RUNS, figures, record
from long_context import all_else_held, layers_in
from peer import llama_server, served_timings

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.engine import Engine, Options
from hipfire_cli.engine.job import Job
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.loading.blueprint import HOST_HEADROOM_BYTES
from hipfire_cli.loading.inspection import inspect_model
from hipfire_cli.measure.workloads import SyntheticVerifier, distinct_tokens
from hipfire_cli.settings import Settings
from hipfire_cli.system.machine import available_memory, usable_cores
from hipfire_cli.weights.gguf_file import open_gguf

PROMPT, SHORT_PROMPT, REPLY, CONTEXT = 8192, 8, 64, 8448
PROMPT_CASE, AR_CASE = f"Prefill {PROMPT}", "AR decode"
PROCESS_BYTES = 512 << 20  # for an engine's own code and driver
REPLIES = 1 + 2 * RUNS  # of each kind
PEER_S = 40  # after which a setting of the peer gets no more requests
MIB = 1 << 20


def forget(model: Path) -> None:
    """Takes the file out of the page cache."""
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(model: Path, threads: int, reads: int = 2048) -> float:
    """GB/s of reads of 1 MiB at random, past the page cache."""
    descriptor, pieces = os.open(model, os.O_RDONLY | os.O_DIRECT), model.stat().st_size // MIB

    def read(seed: int) -> None:
        target = mmap.mmap(-1, MIB)
        for piece in random.Random(seed).choices(range(pieces), k=reads // threads):
            os.preadv(descriptor, [target], piece * MIB)

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    os.close(descriptor)
    return reads * MIB / 1e9 / (time.perf_counter() - began)


@contextmanager
def all_ram_held(but: int) -> Iterator[None]:
    ballast = np.empty(max(available_memory() - but, 0), np.uint8)
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda part: part[::4096].fill(1), np.array_split(ballast, 256)))
    print(f"{available_memory() // MIB} MiB of RAM are left", file=sys.stderr)
    yield


def unreclaimable() -> int:
    """The bytes of this process that are no part of the page cache."""
    sizes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return sum(map(int, sizes)) << 10


def hipfire_on_disk(settings: Settings, rates: list[float]) -> dict[str, list[float]]:
    """Whole requests, each with its own tokens, after one of each kind to warm up."""
    with all_else_held(settings, CONTEXT), closing(open_backend(settings.device)) as card:
        plan = inspect_model(settings.with_flags(context=CONTEXT), print).memory
        assert plan and plan.disk_experts
        free, resident = card.free_bytes(), unreclaimable()
        with Engine(context=CONTEXT, settings=settings) as engine:
            loaded, (tier,) = engine.loaded, engine.loaded.runner.disk_tiers
            tokens = distinct_tokens(loaded.runner.vocabulary, seed=0)
            plain = Options(raw=True, temperature=0, max_tokens=REPLY, ignore_eos=True, spec="off")
            cases = {AR_CASE: plain, "Default MTP, synthetic": replace(plain, spec="auto")}
            turns = [(run, PROMPT_CASE, replace(plain, max_tokens=1)) for run in range(1 + RUNS)]
            turns += [(run, *case) for run in range(REPLIES) for case in cases.items()]
            for run, case, options in turns:
                length = 1 + PROMPT if case == PROMPT_CASE else SHORT_PROMPT
                request = engine.request("def", options).with_ids(list(itertools.islice(tokens, length)))
                job = Job(loaded, request, verifier=SyntheticVerifier(request.sampler, rates, tokens))
                before, (result,) = (tier.reader.bytes_read, tier.tally.read), engine.scheduler.run(job)
                if run and case == PROMPT_CASE:
                    record(case, "hipfire", result.timings.prefill_tok_s)
                    record(f"{case}: read, GB", "hipfire", (tier.reader.bytes_read - before[0]) / 1e9)
                elif run:
                    read = (tier.tally.read - before[1]) * tier.slot_bytes / len(tier.layers)
                    record(case, "hipfire", result.timings.decode_tok_s)
                    record(f"{case}: read for a token, MB", "hipfire", read / REPLY / 1e6)
                    record(f"{case}: not on the card, %", "hipfire", 100 * (result.expert_miss_rate or 0))
                    record(f"{case}: on disk, %", "hipfire", 100 * (result.expert_ram_miss_rate or 0))
            record(
                "The card's memory, % of the plan", "hipfire", 100 * (free - card.free_bytes()) / plan.total
            )
            record("RAM, % of the plan", "hipfire", 100 * (unreclaimable() - resident) / plan.host_experts)
    return {case: by_engine["hipfire"] for case, by_engine in figures.items()}


def llama_on_disk(folder: Path, model: Path, case: str, *flags: object) -> list[float]:
    """Its last requests' speeds. It maps the file, which it could not load, and samples hot to vary."""
    stream = random.Random(str(flags))
    vocabulary = open_gguf(model).tensors["token_embd.weight"].shape[0]
    prompt, reply, runs, name = SHORT_PROMPT, REPLY, 2 * REPLIES, "predicted_per_second"
    if case == PROMPT_CASE:
        prompt, reply, runs, name = PROMPT, 1, 2, "prompt_per_second"
    sizes = "-c", CONTEXT, "-b", PROMPT, "-ub", PROMPT, "-t", usable_cores()
    with llama_server(folder, model, *flags, *sizes, "-ngl", 99, "-fa", 1, "--no-warmup") as server:
        speeds, deadline = [], time.monotonic() + PEER_S
        for run in range(runs):
            asked = {"prompt": stream.sample(range(vocabulary), prompt), "n_predict": reply, "seed": run}
            speeds.append(served_timings(f"{server}/completion", temperature=2, top_k=2000, **asked)[name])
            print("llama.cpp", *flags, f"gave {speeds[-1]:.4g} {name}", file=sys.stderr)
            if run and time.monotonic() > deadline:
                break
    return speeds[1:][-RUNS:]


def both_on_disk(folder: Path, model: Path, device: str, rates: str) -> None:
    """The card has room for a sixth of the experts, and the RAM for a third. The peer's scratch is free."""
    file = open_gguf(model)
    layers = trunk_layers(Keys(file))
    experts = [
        t.nbytes for name, t in file.tensors.items() if "_exps" in name and int(name.split(".")[1]) < layers
    ]
    on_card, in_ram = sum(experts) // 6 // MIB, sum(experts) // 3 // MIB
    forget(model)
    for threads in 1, 8, 32:
        record(f"The disk with {threads} threads, GB/s", "hipfire", disk_rate(model, threads, 64 * threads))
    settings = Settings(model=str(model), device=device, expert_cache=on_card, expert_ram=in_ram)
    with all_ram_held(in_ram * MIB + HOST_HEADROOM_BYTES + PROCESS_BYTES):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            ours = process.submit(hipfire_on_disk, settings, list(map(float, rates.split(",")))).result()
        for case, values in ours.items():
            figures[case]["hipfire"] += values
        cached = "--n-cpu-moe", layers, "--moe-cache-mib", on_card, "--moe-cache-cpu-share"
        whole_layers = "--n-cpu-moe", layers - layers_in(file, on_card + 1)
        tries = {
            PROMPT_CASE: [whole_layers, (*cached, 0)],  # The CPU's share is only of short passes.
            # Unless lazy, a start reads the whole file, and so loses what replies left in the page cache.
            AR_CASE: [(*flags, "--lazy-mode", "on") for flags in (whole_layers, (*cached, 1), (*cached, 0))],
        }
        for case, each in tries.items():
            speeds = [llama_on_disk(folder, model, case, *flags) for flags in each]
            record(case, "llama.cpp", *max(speeds, key=statistics.median))

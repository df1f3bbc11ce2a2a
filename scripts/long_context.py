"""The suites of side_by_side.py for an agent's prompts: reading a long one, and running passes after it."""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from figures import RUNS, record
from peer import llama_bench, llama_best

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.engine import Engine, Options
from hipfire_cli.engine.job import Job
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.loading.inspection import inspect_model
from hipfire_cli.measure.workloads import SyntheticVerifier, distinct_tokens
from hipfire_cli.reporter import Reporter
from hipfire_cli.runtime import memory_plan
from hipfire_cli.runtime.feed import Span
from hipfire_cli.settings import Settings
from hipfire_cli.system.machine import usable_cores
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf

DEPTH, CHUNK, REPLY = 32768, 2048, 128
CONTEXT = DEPTH + 2 * CHUNK
PASS_ROWS, PASSES = (1, 4, 16), 15
SLACK_BYTES = 128 << 20  # for the engine's start; too little for a longer chunk
PROMPT_CASE, REPLY_CASE = f"Prefill {DEPTH}", f"The next {REPLY} tokens"
DEEP_CASE = f"Prefill {CHUNK} at depth {DEPTH}"


def layers_in(file: GgufModel, mib: int) -> int:
    """How many layers' experts so much memory holds."""
    first = (t.nbytes for name, t in file.tensors.items() if name.startswith("blk.0.") and "_exps" in name)
    return (mib << 20) // sum(first)


@contextmanager
def all_else_held(settings: Settings, context: int = CONTEXT) -> Iterator[None]:
    """Takes what the card has beyond the model, its expert cache and a usual chunk's scratch."""
    with patch.object(memory_plan, "CHUNK_SHARE", 0):
        (share,) = inspect_model(settings.with_flags(context=context), print).devices
    with closing(open_backend(settings.device)) as card:
        spare = card.free_bytes() * share.memory.spare // share.memory.available  # A plan leaves some unused.
        _ballast = card.allocate((max(spare - SLACK_BYTES, 0),), np.uint8)
        yield


def hipfire_long_prompt(settings: Settings, label: str = "", runs: int = RUNS) -> None:
    """Whole requests, each with its own tokens, after one to warm up."""
    ticks: list[float] = []
    with Engine(context=CONTEXT, settings=settings) as engine:
        loaded, reporter = engine.loaded, Reporter(progress=lambda *_: ticks.append(time.monotonic()))
        tokens = distinct_tokens(loaded.runner.vocabulary, seed=0)
        plain = engine.request("def", Options(raw=True, temperature=0, max_tokens=REPLY, ignore_eos=True))
        print(f"hipfire{label} has chunks of {loaded.runner.chunk_rows} tokens", file=sys.stderr)
        for run in range(1 + runs):
            request = plain.with_ids(list(itertools.islice(tokens, DEPTH + 1)))
            ticks[:] = [time.monotonic()]
            verifier = SyntheticVerifier(request.sampler, [], tokens)
            timings = engine.scheduler.run(Job(loaded, request, reporter, verifier=verifier))[0].timings
            if run:
                record(f"{PROMPT_CASE}{label}", "hipfire", timings.prefill_tok_s)
                record(f"{REPLY_CASE}{label}", "hipfire", timings.decode_tok_s)
                record(f"Longest wait for progress{label}, s", "hipfire", max(np.diff(ticks)))


def both_with_long_prompt(folder: Path, model: Path, device: str, cache_mib: int) -> None:
    """The peer has that much of the card for experts, and as much scratch as it likes besides."""
    resident = Settings(model=str(model), device=device, spec="off")
    hipfire_long_prompt(resident, ", resident")
    with all_else_held(cached := replace(resident, expert_cache=cache_mib)):
        hipfire_long_prompt(cached)
    file = open_gguf(model)
    on_host = max(trunk_layers(Keys(file)) - layers_in(file, cache_mib), 0)
    placed = "-ngl", 99, "-fa", 1, "-t", usable_cores(), "-ncmoe", on_host, "--load-mode", "none"
    test = "-r", 2, "-p", DEPTH, "-n", 0, "-b", DEPTH, "-ub", f"{DEPTH // 4},{DEPTH // 2},{DEPTH}"
    record(PROMPT_CASE, "llama.cpp", *llama_best(folder, model, *placed, *test))


def hipfire_deep(model: Path, device: str) -> None:
    with Engine(model, device=device, context=CONTEXT, spec="off") as engine:
        runner, sequence = engine.loaded.runner, engine.scheduler.claim()
        tokens = distinct_tokens(runner.vocabulary, seed=0)

        def seconds(rows: int, *, prefill: bool) -> float:
            span, began = Span(sequence, list(itertools.islice(tokens, rows))), time.perf_counter()
            (runner.prefill if prefill else runner.candidates)(span)
            return time.perf_counter() - began

        while sequence.position < DEPTH:
            seconds(CHUNK, prefill=True)
        for _ in range(RUNS):
            record(DEEP_CASE, "hipfire", CHUNK / seconds(CHUNK, prefill=True))
            sequence.rewind(DEPTH)
        for rows in PASS_ROWS:
            times = []
            for _ in range(PASSES):
                times.append(seconds(rows, prefill=False))
                sequence.commit(1)
            record(f"Passes of {rows} at depth {DEPTH}", "hipfire", rows / statistics.median(times))


def both_deep(folder: Path, model: Path, device: str) -> None:
    """The peer computes only the last row's logits."""
    hipfire_deep(model, device)
    deep = "-ngl", 99, "-fa", 1, "-d", DEPTH, "-n", 0, "-b", 2 * CHUNK
    record(
        DEEP_CASE,
        "llama.cpp",
        *llama_best(folder, model, *deep, "-r", RUNS, "-p", CHUNK, "-ub", f"{CHUNK // 2},{CHUNK}"),
    )
    theirs = llama_bench(folder, model, *deep, "-r", 5, "-ub", CHUNK, "-p", ",".join(map(str, PASS_ROWS)))
    for rows in PASS_ROWS:
        record(f"Passes of {rows} at depth {DEPTH}", "llama.cpp", *theirs[rows, 0, DEPTH])

"""Load mutated models and generate from them, in a process with caps on memory and time.

    python -m tests.fuzz.campaign FIRST_SEED END_SEED

prints each case that was neither refused clearly nor ran, and a count of the outcomes.
"""

import faulthandler
import gc
import json
import random
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import HipfireError
from hipfire_cli.settings import Settings
from hipfire_cli.weights.tensor import F16
from tests.fuzz.guards import guarded
from tests.fuzz.mutations import mutate, requantise
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.random_models import sidecar_path, write_flash_next, write_llama, write_qwen35

MAX_BYTES = 2 << 30
MAX_SECONDS = 30  # of processor time for a case; twenty times that on the clock
PROMPT = "0123456789" * 2  # a token each, so more than a chunk
CONTEXT = 48  # the reply fills it, and so reaches the end of every cache

# Sizes that agree with their tensors get past the checks, and so as far as the kernels.
SIZES = {
    "vocabulary": [262, 300, 513],
    "hidden": [32, 96, 160, 256],
    "heads": [2, 6, 10],
    "kv_heads": [1, 2],
    "head_size": [64, 128, 256],
    "rope_dimensions": [2, 6, 32],
    "tied": [False, True],
}
DENSE_SIZES = {"feed_forward": [1, 17, 32, 100, 256]}
HYBRID_SIZES = {
    "layers": [2, 3],
    "attention_interval": [1, 2, 5],
    "delta_key_heads": [1, 3],
    "delta_value_heads": [3, 6],
    "delta_head_size": [64, 128, 256],
    "conv_kernel": [1, 2, 8],
    "experts": [3, 17],
    "experts_used": [1, 3],
    "expert_width": [1, 16, 33, 64],
    "shared_width": [1, 17, 64],
    "merged": [False, True],
    "merged_experts": [False, True],
    "head": ["sidecar", "shared", "inside"],
}
FLASH_NEXT_SIZES = {
    "streams": [1, 3, 8],
    "rank": [1, 17, 64],
    "indexer_heads": [1, 3],
    "indexer_head_size": [32, 96],
    "indexer_budget": [7, 16, 33],
    "compress_ratio": [1, 3, 7],
    "ple_ngram": [2, 3, 8],
    "ple_heads_per_ngram": [1, 3],
    "ple_conv_kernel": [1, 8],
    "ple_row_width": [1, 7, 32],
}
FAMILIES = [
    (write_llama, SIZES | DENSE_SIZES | {"architecture": ["llama", "qwen3"]}),
    (write_qwen35, SIZES | DENSE_SIZES | HYBRID_SIZES | {"experts": [0, 3, 17]}),
    *[(write_flash_next, SIZES | HYBRID_SIZES | FLASH_NEXT_SIZES)] * 2,
]


def run(first, end):
    """A (seed, changes, outcome, detail) for each case. A process that dies is replaced."""
    results = []
    while (seed := first + len(results)) < end:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            command = [sys.executable, "-m", "tests.fuzz.campaign", str(seed), str(end), folder]
            child = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
        lines = list(map(json.loads, child.stdout.splitlines()))
        if child.returncode:
            assert len(lines) % 2, child.stderr
            lines.append(["crash", f"status {child.returncode}: {child.stderr[-1500:]}"])
        results += [(*case, *outcome) for case, outcome in zip(lines[::2], lines[1::2], strict=True)]
    return results


def _write_case(rng, folder):
    model, changes = folder / "model.gguf", []
    if rng.random() < 0.75:
        model.symlink_to(TINY)
        sidecar_path(model).symlink_to(TINY_SIDECAR)
    else:
        write, choices = rng.choice(FAMILIES)
        sizes = {name: rng.choice(values) for name, values in choices.items()}
        write(model, weight_type=F16, **sizes)
        requantise(rng, model)
        changes.append(f"{write.__name__} {sizes}")
    if not changes or rng.random() < 0.5:
        victim = rng.choice([path for path in (model, model, sidecar_path(model)) if path.exists()])
        changes += [victim.name, *mutate(rng, victim)]
    return model, changes


def _try(rng, model):
    context = rng.choice([CONTEXT, CONTEXT, CONTEXT, None])
    options = Options(
        raw=rng.random() < 0.9,
        max_tokens=None if context else 4,
        ignore_eos=True,
        seed=0,
        mtp_k=15,
        fixed_depth=True,
    )
    try:
        with (
            guarded(at_end=rng.random() < 0.75),
            Engine(
                model, device="cpu", threads=1, context=context, settings=Settings(home=model.parent)
            ) as engine,
        ):
            return "ran", len(engine.generate(PROMPT, options).result().token_ids)
    except HipfireError as error:
        # A usage error would blame the request, which is sound, for the file's fault.
        is_clear = str(error).isprintable() and len(str(error)) < 1000
        return "refused" if is_clear and error.code != "usage_error" else "unclear", f"{error!r:.300}"
    except Exception:
        return "exception", traceback.format_exc()[-900:]


def _work(first, end, folder):
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    gc.freeze()
    for seed in range(first, end):
        gc.collect()  # so that earlier models do not count against this one's cap
        rng = random.Random(seed)
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        signal.alarm(20 * MAX_SECONDS)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
            model, changes = _write_case(rng, Path(own))
            print(json.dumps([seed, changes]), flush=True)
            print(json.dumps(_try(rng, model)), flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 3:
        _work(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    else:
        found = run(int(sys.argv[1]), int(sys.argv[2]))
        for result in found:
            if result[2] not in ("ran", "refused"):
                print(*result, sep="\n", end="\n\n")
        print(dict(Counter(result[2] for result in found)))

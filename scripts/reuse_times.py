"""Time a conversation's second turn to its first token: cold, from host memory and from a file.

Each turn displaces another conversation from the device, as on a busy server. The files are still in the
page cache.
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from figures import RUNS

from hipfire_cli.engine import Engine, Options

REUSING = Options(temperature=0, max_tokens=1, ignore_eos=True, reuse_prefix=True)
SECOND_TURN = {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Add them up."}
SPARE_CONTEXT = 1024


def first_turn(engine: Engine, tokens: int, seed: int) -> dict[str, str]:
    """A message of about that many tokens."""
    digits = "".join(random.Random(seed).choices("0123456789 ", k=4 * tokens))
    sample, _ = engine.check(digits[:tokens], replace(REUSING, raw=True))
    return {"role": "user", "content": digits[: tokens * tokens // sample]}


def ask_first_turns(engine: Engine, tokens: int) -> None:
    for seed in range(1 + RUNS):
        engine.generate([first_turn(engine, tokens, seed)], REUSING).result()


def time_second_turns(engine: Engine, tokens: int, source: str, options: Options = REUSING) -> None:
    times = []
    for seed in range(1 + RUNS):
        messages, began = [first_turn(engine, tokens, seed), *SECOND_TURN], time.perf_counter()
        result = engine.generate(messages, options).result()
        times.append(time.perf_counter() - began)
    print(
        f"| {source} | {result.prompt_tokens} | {result.cached_tokens} | {statistics.median(times[1:]):.3f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=16384, help="the first turn's length")
    args = parser.parse_args()
    load = partial(Engine, args.model, device=args.device, context=args.tokens + SPARE_CONTEXT)
    print("| Second turn | Tokens | Reused | Median, s |\n|---|--:|--:|--:|")
    with load() as engine:
        ask_first_turns(engine, args.tokens)
        time_second_turns(engine, args.tokens, "From host memory")
        time_second_turns(engine, args.tokens, "Cold", replace(REUSING, reuse_prefix=False))
    with tempfile.TemporaryDirectory() as folder:
        with load(cache_dir=folder) as engine:
            ask_first_turns(engine, args.tokens)
        mib = max(path.stat().st_size for path in Path(folder).iterdir()) >> 20
        with load(cache_dir=folder) as engine:
            time_second_turns(engine, args.tokens, f"From a file of {mib} MiB")


if __name__ == "__main__":
    main()

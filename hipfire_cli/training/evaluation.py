"""What a drafter gives on prompts that it never saw: greedy, and without n-grams."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from hipfire_cli.engine import Engine, Result
from hipfire_cli.errors import ContextError, UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.training.replies import Prompt

_MOST_TOKENS = 256
_LEAST_PAIRS = 6  # of timed replies, which show how much the speed-up varies


@dataclass(frozen=True)
class Evaluation:
    """A drafter's gain: `tokens_per_window` at a fixed `depth`, and `speedup` at the usual depths.

    `speedups` has that of each pair of replies. Few prompts are timed several times.
    """

    prompts: int
    depth: int
    tokens_per_window: float
    first_draft_acceptance: float
    ar_tok_s: float
    speedup: float
    speedups: list[float]


def evaluate(engine: Engine, prompts: list[Prompt], deadline: float, reporter: Reporter) -> Evaluation:
    """Measures the drafter on the first prompt, and on as many more as there is time for."""
    runs: list[tuple[Result, Result, Result]] = []
    began, turns = time.monotonic(), list(enumerate(prompts)) * math.ceil(_LEAST_PAIRS / len(prompts))
    measured = set()
    for done, (number, prompt) in enumerate(turns):
        now = time.monotonic()
        if runs and now + (now - began) / len(runs) > deadline:
            break
        reporter.progress("Measuring on held-out prompts", done, len(turns))
        most = min(prompt.options.max_tokens or _MOST_TOKENS, _MOST_TOKENS)
        greedy = replace(
            prompt.options, temperature=0, max_tokens=most, spec="auto", mtp_k=None, fixed_depth=False
        )
        with suppress(ContextError):
            fixed, plain, usual = (
                engine.generate(prompt.content, options).result()
                for options in (replace(greedy, fixed_depth=True), replace(greedy, spec="off"), greedy)
            )
            runs.append((fixed, plain, usual))
            measured.add(number)
    reporter.progress("Measuring on held-out prompts", 1, 1)
    if not runs:
        raise UsageError("The drafter is trained, but no held-out prompt fits the context to measure it on.")
    windows = sum(fixed.speculation.windows for fixed, *_ in runs)
    tokens = sum(plain.speculation.windows for _, plain, _ in runs)
    first_kept = sum(
        sum(fixed.speculation.acceptance_by_depth[:1]) * fixed.speculation.windows for fixed, *_ in runs
    )
    plain_s, usual_s = (sum(run[side].timings.decode_s for run in runs) for side in (1, 2))
    depth = runs[0][0].settings["mtp_k"]
    speedups = [plain.timings.decode_s / usual.timings.decode_s for _, plain, usual in runs]
    return Evaluation(
        len(measured),
        depth,
        tokens / windows,
        first_kept / windows,
        tokens / plain_s,
        plain_s / usual_s,
        speedups,
    )

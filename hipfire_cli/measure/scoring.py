"""Perplexity and logits of a given text, through the prefill kernels or the decode ones."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.drafters.mtp import MtpDrafter
from hipfire_cli.engine import Engine
from hipfire_cli.engine.loaded_model import LoadedModel
from hipfire_cli.errors import ContextError, UsageError
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.sampling import NotANumberError

_LARGEST_EXPONENT = 709.0  # JSON has no infinity.


@dataclass(frozen=True)
class Score:
    """Of the `tokens`, all but the first are `scored` (all but two for the head)."""

    perplexity: float
    tokens: int
    scored: int


def score(
    engine: Engine,
    text: str | Sequence[int],
    *,
    rows: int | None = None,
    head: bool = False,
    logits: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Score:
    """Scores a text or token ids, `rows` tokens a pass; `logits` names a .npy file to write them to."""
    loaded = engine.loaded
    runner, drafter = loaded.runner, loaded.speculator.drafter
    mtp = drafter if head and isinstance(drafter, MtpDrafter) else None
    if head and not mtp:
        raise UsageError("--head needs an MTP head, and none is loaded. Name its sidecar with --draft.")
    ids = loaded.tokenizer.encode(text) if isinstance(text, str) else [int(token) for token in text]
    _check(runner, ids, rows, head)
    loaded.claim()
    # A trunk row predicts the next token; a head row is given that one, and predicts the one after.
    ahead = 2 if head else 1
    total_rows, targets = len(ids) - ahead + 1, ids[ahead:]
    surprise, done = 0.0, 0
    with ExitStack() as stack:
        file = stack.enter_context(logits.open("wb")) if logits else None
        if file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (total_rows, runner.vocabulary)}
            np.lib.format.write_array_header_1_0(file, header)
        for block in loaded.watch.during(_passes(loaded, ids, rows, mtp)):
            if file:
                file.write(np.ascontiguousarray(block).data)
            surprise += math.fsum(map(_surprise, block, targets[done : done + len(block)]))
            done += len(block)
            if progress:
                progress(done, total_rows)
    if not math.isfinite(surprise):
        raise NotANumberError
    return Score(math.exp(min(surprise / len(targets), _LARGEST_EXPONENT)), len(ids), len(targets))


def _check(runner: Runner, ids: list[int], rows: int | None, head: bool) -> None:
    if rows is not None and rows < 1:
        raise UsageError(f"--rows must be at least 1, not {rows}.")
    if rows and rows > runner.chunk_rows:
        raise UsageError(f"--rows {rows} is more than this model's largest pass, {runner.chunk_rows} tokens.")
    if len(ids) < (least := 3 if head else 2):
        raise UsageError(f"Scoring needs at least {least} tokens, and the input has {len(ids)}.")
    if len(ids) > runner.context:
        raise ContextError(
            f"The input has {len(ids)} tokens, but the context holds {runner.context}. "
            "Shorten it, or raise -c."
        )
    if strays := [token for token in ids if not 0 <= token < runner.vocabulary]:
        raise UsageError(f"Token id {strays[0]} is outside this model's vocabulary of {runner.vocabulary}.")


def _passes(
    loaded: LoadedModel, ids: list[int], rows: int | None, mtp: MtpDrafter | None
) -> Generator[NDArray[np.float32], None, None]:
    runner, sequence = loaded.runner, loaded.sequence
    step, prefill = rows or runner.chunk_rows, rows is None or rows > DECODE_ROWS

    def logits(runner: Runner, span: Span) -> NDArray[np.float32]:
        if prefill:
            return runner.prefill_logits(span)
        block = runner.logits(span)
        span.sequence.commit(len(span.ids))
        return block

    sequence.resume(ids)
    fed = ids[:-1] if mtp else ids
    for start in range(0, len(fed), step):
        span = Span(sequence, fed[start : start + step])
        if mtp and prefill:
            runner.prefill(span)
        else:
            block = logits(runner, span)
        yield logits(mtp.head, mtp.backlog(sequence)) if mtp else block


def _surprise(row: NDArray[np.float32], token: int) -> float:
    shifted = row - row.max()
    return math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[token])

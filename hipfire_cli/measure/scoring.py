"""Perplexity and logits of a given text, through the prefill kernels or the decode ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.model import MAX_ROWS, Model
from hipfire_cli.engine import Engine
from hipfire_cli.errors import ContextError, UsageError
from hipfire_cli.sampling.candidates import NotANumberError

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
    runtime = engine._runtime
    model = runtime.model
    ids = runtime.tokenizer.encode(text) if isinstance(text, str) else [int(token) for token in text]
    _check(model, ids, rows, head)
    runtime.claim()
    # A trunk row predicts the next token; a head row is given that one, and predicts the one after.
    ahead = 2 if head else 1
    total_rows, targets = len(ids) - ahead + 1, ids[ahead:]
    surprise, done = 0.0, 0
    with ExitStack() as stack:
        file = stack.enter_context(logits.open("wb")) if logits else None
        if file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (total_rows, model.vocabulary)}
            np.lib.format.write_array_header_1_0(file, header)
        for block in _passes(model, ids, rows, head):
            if file:
                file.write(np.ascontiguousarray(block).data)
            surprise += math.fsum(map(_surprise, block, targets[done : done + len(block)]))
            done += len(block)
            if progress:
                progress(done, total_rows)
    if not math.isfinite(surprise):
        raise NotANumberError
    return Score(math.exp(min(surprise / len(targets), _LARGEST_EXPONENT)), len(ids), len(targets))


def _check(model: Model, ids: list[int], rows: int | None, head: bool) -> None:
    if rows is not None and rows < 1:
        raise UsageError(f"--rows must be at least 1, not {rows}.")
    if rows and rows > max(model.chunk_rows, MAX_ROWS):
        raise UsageError(f"--rows {rows} is more than this model's largest pass, {model.chunk_rows} tokens.")
    if head and not model.head:
        raise UsageError("--head needs an MTP head, and none is loaded. Name its sidecar with --draft.")
    if len(ids) < (least := 3 if head else 2):
        raise UsageError(f"Scoring needs at least {least} tokens, and the input has {len(ids)}.")
    if len(ids) > model.context:
        raise ContextError(
            f"The input has {len(ids)} tokens, but the context holds {model.context}. "
            "Shorten it, or raise -c."
        )
    if strays := [token for token in ids if not 0 <= token < model.vocabulary]:
        raise UsageError(f"Token id {strays[0]} is outside this model's vocabulary of {model.vocabulary}.")


def _passes(model: Model, ids: list[int], rows: int | None, head: bool) -> Iterator[NDArray[np.float32]]:
    step = rows or model.chunk_rows
    prefill = rows is None or rows > MAX_ROWS
    fed = ids[:-1] if head else ids
    model.reset()
    for start in range(0, len(fed), step):
        chunk = fed[start : start + step]
        if not prefill:
            block = model.logits(chunk)
            model.commit(len(chunk))
        elif head:
            model.prefill(chunk)
        else:
            block = model.prefill_logits(chunk)
        if head and model.head:
            block = model.head.logits(ids[start + 1 : start + 1 + len(chunk)], prefill=prefill)
        yield block


def _surprise(row: NDArray[np.float32], token: int) -> float:
    shifted = row - row.max()
    return math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[token])

"""Perplexity and logits of a given text, through the prefill kernels or the decode ones."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.engine import Engine
from hipfire_cli.errors import ContextError, DeviceError, UsageError
from hipfire_cli.reporter import format_size
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.sampling import NotANumberError
from hipfire_cli.system.files import PRIVATE, replacing

_LARGEST_EXPONENT = 709.0  # JSON has no infinity.
_LOGIT = np.dtype("<f4")


@dataclass(frozen=True)
class Score:
    """A text's score. Of the `tokens`, all but the first are `scored` (all but two for the head).

    With saved logits, `kl` is the mean of KL(saved || these) in nats, over every row.
    """

    perplexity: float
    tokens: int
    scored: int
    kl: float | None = None
    top1_agreement: float | None = None


def score(
    engine: Engine,
    text: str | Sequence[int],
    *,
    rows: int | None = None,
    head: bool = False,
    logits: Path | None = None,
    against: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Score:
    """Scores a text or token ids, `rows` tokens a pass.

    `logits` names a .npy file to write them to, and `against` one that was written so, to compare with.
    """
    loaded = engine.loaded
    runner, drafter = loaded.runner, loaded.speculator.drafter
    mtp = drafter if head and isinstance(drafter, HeadDrafter) and drafter.name == "mtp" else None
    if head and not mtp:
        raise UsageError("--head needs an MTP head, and none is loaded. Name its sidecar with --draft.")
    if isinstance(text, str):
        text = engine.prompts.raw_ids(text)
    if len(text) > runner.context:
        raise ContextError(
            f"The input has {engine.prompts.spelt_count(len(text))} tokens, but the context holds "
            f"{runner.context}. Shorten it, or raise -c."
        )
    ids = [int(token) for token in text]
    _check(runner, ids, rows, head)
    # A trunk row predicts the next token; a head row is given that one, and predicts the one after.
    ahead = 2 if head else 1
    total_rows, targets = len(ids) - ahead + 1, ids[ahead:]
    shape = total_rows, runner.vocabulary
    surprise, done = 0.0, 0
    with ExitStack() as stack:
        partial = stack.enter_context(replacing(logits, PRIVATE)) if logits else None
        # Opened second and so closed first, since it may be the file that is replaced.
        comparison = _Comparison(against, stack.enter_context(against.open("rb")), shape) if against else None
        file = stack.enter_context(partial.open("wb")) if partial else None
        if file:
            header = {"descr": _LOGIT.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        for block in loaded.watch.during(_passes(engine, ids, rows, mtp)):
            if file:
                file.write(np.ascontiguousarray(block).data)
            surprise += math.fsum(map(_surprise, block, targets[done : done + len(block)]))
            if not math.isfinite(surprise):
                raise NotANumberError
            if comparison:
                comparison.add(block)
            done += len(block)
            if progress:
                progress(done, total_rows)
    compared = (comparison.kl / total_rows, comparison.agreed / total_rows) if comparison else (None, None)
    return Score(math.exp(min(surprise / len(targets), _LARGEST_EXPONENT)), len(ids), len(targets), *compared)


def mapped_array(path: Path) -> "np.memmap[Any, Any]":
    """Maps a .npy file, so that a header which claims a huge shape allocates nothing."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise UsageError(f"{path} is not a sound .npy file ({error}).") from None


def saved_logits(path: Path) -> "np.memmap[Any, Any]":
    array = mapped_array(path)
    if array.dtype != _LOGIT or array.ndim != 2 or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else ", in column order"
        raise UsageError(
            f"{path} holds {array.dtype} of shape {array.shape}{order}, not the float32 rows of --logits."
        )
    return array


class _Comparison:
    """Compares rows with saved ones. Those are read in turn, as pages of a map would stay in memory."""

    def __init__(self, path: Path, file: BinaryIO, shape: tuple[int, int]) -> None:
        saved = saved_logits(path)
        if saved.shape != shape:
            raise UsageError(
                f"{path} holds logits of shape {saved.shape}, but these will have {shape}. "
                "Both need the same text, vocabulary and --head."
            )
        file.seek(saved.offset)
        self._path, self._file = path, file
        self.kl, self.agreed = 0.0, 0

    def add(self, block: NDArray[np.float32]) -> None:
        for row in block:
            data = self._file.read(row.nbytes)
            if len(data) < row.nbytes or not np.isfinite(saved := np.frombuffer(data, _LOGIT)).all():
                raise UsageError(f"{self._path} was cut short, or holds a logit that is not finite.")
            if not np.isfinite(row).all():
                raise NotANumberError
            before, now = _log_softmax(saved), _log_softmax(row)
            self.kl += max(float((np.exp(before) * (before - now)).sum()), 0.0)
            self.agreed += int(saved.argmax() == row.argmax())


def _log_softmax(row: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = row.astype(np.float64) - row.max()
    return shifted - math.log(np.exp(shifted).sum())


def _check(runner: Runner, ids: list[int], rows: int | None, head: bool) -> None:
    if rows is not None and rows < 1:
        raise UsageError(f"--rows must be at least 1, not {rows}.")
    if rows and rows > runner.result_rows:
        raise UsageError(
            f"--rows {rows} is more than this model's largest pass, {runner.result_rows} tokens."
        )
    # A whole chunk's, on the device and again once downloaded.
    nbytes = 2 * runner.result_rows * runner.vocabulary * _LOGIT.itemsize
    if rows and rows > runner.logit_rows and nbytes > runner.backend.free_bytes():
        raise DeviceError(
            f"--rows {rows} needs {format_size(nbytes)} for logits, which is more than is free. Leave it out."
        )
    if len(ids) < (least := 3 if head else 2):
        raise UsageError(f"Scoring needs at least {least} tokens, and the input has {len(ids)}.")
    if strays := [token for token in ids if not 0 <= token < runner.vocabulary]:
        raise UsageError(f"Token id {strays[0]} is outside this model's vocabulary of {runner.vocabulary}.")


def _passes(
    engine: Engine, ids: list[int], rows: int | None, mtp: HeadDrafter | None
) -> Generator[NDArray[np.float32], None, None]:
    runner, sequence = engine.loaded.runner, engine.scheduler.claim()
    step, prefill = rows or runner.logit_rows, rows is None or rows > DECODE_ROWS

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

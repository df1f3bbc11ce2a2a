"""Writes the masks of a window's rows, on several threads if in turn they could outlast the pass."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.host import usable_cores
from hipfire_cli.decoding.constraint import Constraint
from hipfire_cli.errors import UsageError

_MOST_THREADS = 4
_SLOW_SECONDS = 0.002  # for a window's masks
_SLOW_WINDOWS = 3  # in a row, since any grammar has a few while its lexer is built


class _Worker:
    """A thread with a constraint of its own, which follows the reply's. The thread ends with this object."""

    def __init__(self, followed: Constraint) -> None:
        self._emitted, self._thread = followed.emitted, ThreadPoolExecutor(1, "masks")
        self.constraint = self._thread.submit(followed.independent, followed.emitted.copy())

    def start(self, drafts: Sequence[int], masks: NDArray[np.uint32], rows: range) -> Future[bool]:
        return self._thread.submit(self._write, drafts, masks, rows)

    def _write(self, drafts: Sequence[int], masks: NDArray[np.uint32], rows: range) -> bool:
        """False if its matcher gave up, as one that has built less of its lexer may be alone in doing."""
        try:
            constraint = self.constraint.result()
            constraint.advance(self._emitted[len(constraint.emitted) :])
            constraint.write_masks(drafts, masks, rows)
            constraint.check()
        except UsageError:
            return False
        return True


class MaskWriter:
    """One reply's. Each worker compiles the grammar again, so they start only once masks prove slow."""

    def __init__(self, constraint: Constraint, clock: Callable[[], float] = time.perf_counter) -> None:
        self._constraint, self._clock = constraint, clock
        self._workers: list[_Worker] = []
        self._slow_windows = 0

    def write(self, drafts: Sequence[int], masks: NDArray[np.uint32]) -> None:
        """For a row after none of the drafts, after one, and so on."""
        began = self._clock()
        ready = [worker for worker in self._workers if worker.constraint.done()]
        self._share(ready[: len(drafts)], drafts, masks)
        if drafts and self._slow_windows < _SLOW_WINDOWS:
            self._slow_windows = self._slow_windows + 1 if self._clock() - began > _SLOW_SECONDS else 0
            if self._slow_windows == _SLOW_WINDOWS:
                threads = min(usable_cores(), _MOST_THREADS)
                self._workers = [_Worker(self._constraint) for _ in range(threads - 1)]

    def _share(self, workers: list[_Worker], drafts: Sequence[int], masks: NDArray[np.uint32]) -> None:
        threads = 1 + len(workers)
        own, *shares = (range(first, len(masks), threads) for first in range(threads))
        jobs = [worker.start(drafts, masks, rows) for worker, rows in zip(workers, shares, strict=True)]
        try:
            self._constraint.write_masks(drafts, masks, own)
        finally:
            wait(jobs)  # The masks' memory must outlast them.
        for worker, rows, job in zip(workers, shares, jobs, strict=True):
            if not job.result():
                self._workers.remove(worker)
                self._constraint.write_masks(drafts, masks, rows)

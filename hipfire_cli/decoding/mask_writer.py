"""Writes the masks of a window's rows, on other threads if they are slow.

A slow mask walks the whole token trie. A few in turn can outlast the pass, and even one empties the cache of
the core that has to start the next pass.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.decoding.constraint import Constraint
from hipfire_cli.errors import UsageError
from hipfire_cli.system.machine import usable_cores

_MOST_WORKERS = 4
_SLOW_SECONDS = 0.0003  # for one mask
_SLOW_WINDOWS = 3  # in a row, since any grammar has a few while its lexer is built


class _Worker:
    """A thread with a constraint of its own, which follows the reply's. The thread ends with this object."""

    def __init__(self, followed: Constraint) -> None:
        self._emitted, self._thread = followed.emitted, ThreadPoolExecutor(1, "masks")
        self.constraint = self._thread.submit(followed.independent, followed.emitted.copy())

    def start(self, drafts: Sequence[int], masks: NDArray[np.uint32], rows: range) -> Future[bool]:
        return self._thread.submit(self._write, drafts, masks, rows)

    def _write(self, drafts: Sequence[int], masks: NDArray[np.uint32], rows: range) -> bool:
        """Writes its rows. Returns False if its matcher gave up, as one with a younger lexer may alone do."""
        try:
            constraint = self.constraint.result()
            constraint.advance(self._emitted[len(constraint.emitted) :])
            constraint.write_masks(drafts, masks, rows)
            constraint.check()
        except UsageError:
            return False
        return True


class MaskWriter:
    """Writes one reply's masks. Each worker compiles the grammar, so they start only if masks are slow."""

    def __init__(self, constraint: Constraint, clock: Callable[[], float] = time.perf_counter) -> None:
        self._constraint, self._clock = constraint, clock
        self._workers: list[_Worker] = []
        self._slow_windows = 0

    @contextmanager
    def writing(self, drafts: Sequence[int], masks: NDArray[np.uint32]) -> Iterator[bool]:
        """Writes row n's mask, after n drafts, by its exit. Yields whether workers are writing them."""
        workers = [worker for worker in self._workers if worker.constraint.done()][: len(masks)]
        if not workers:
            self._write_in_turn(drafts, masks)
        shares = {worker: range(first, len(masks), len(workers)) for first, worker in enumerate(workers)}
        jobs = {worker: worker.start(drafts, masks, rows) for worker, rows in shares.items()}
        try:
            yield bool(jobs)
        finally:
            wait(jobs.values())  # The masks' memory must outlast them.
        for worker, job in jobs.items():
            if not job.result():
                self._workers.remove(worker)
                self._constraint.write_masks(drafts, masks, shares[worker])

    def _write_in_turn(self, drafts: Sequence[int], masks: NDArray[np.uint32]) -> None:
        began = self._clock()
        self._constraint.write_masks(drafts, masks, range(len(masks)))
        if self._slow_windows < _SLOW_WINDOWS:
            is_slow = self._clock() - began > _SLOW_SECONDS * len(masks)
            self._slow_windows = self._slow_windows + 1 if is_slow else 0
            if self._slow_windows == _SLOW_WINDOWS and (cores := usable_cores()) > 1:
                self._workers = [_Worker(self._constraint) for _ in range(min(cores, _MOST_WORKERS))]

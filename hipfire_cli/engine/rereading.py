"""Reads finished replies again by prefill while the engine is idle, so that a next turn can reuse them."""

import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from hipfire_cli.decoding.loop import Loop
from hipfire_cli.errors import DeviceError, ModelError
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.sequence_pool import SequencePool

_STEP_S = 0.05  # A request that arrives waits for the step that is running.
_FEWEST_ROWS = 8  # Fewer are hardly quicker: a pass reads the weights anyway.


def rows_for_a_step(rows: int, seconds: float) -> int:
    """How many tokens the next step reads, if the last read `rows` in `seconds`."""
    return max(int(rows * _STEP_S / seconds), _FEWEST_ROWS)


class Rereading:
    """The replies that idle sequences hold with decode's bits. What is left unread waits for its next turn.

    `check` raises if the model's files have changed.
    """

    def __init__(self, pool: SequencePool, check: Callable[[], None]) -> None:
        self._pool, self._check, self._rows = pool, check, _FEWEST_ROWS
        # Oldest first. A sequence that the pool discards must free its memory at once.
        self._loops: WeakKeyDictionary[Sequence, Callable[[Sequence], Loop]] = WeakKeyDictionary()

    def add(self, finished: Loop) -> None:
        self._loops[finished.sequence] = finished.rereader()

    def drop(self, sequence: Sequence) -> None:
        self._loops.pop(sequence, None)

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for sequence in self._loops if self._pool.prefixes.holds(sequence)]

    def step(self) -> None:
        """Reads a little of the oldest reply. After a failure or an interrupt, that one is left as it is."""
        sequence, prefixes = self.waiting[0], self._pool.prefixes
        loop, began = self._loops[sequence](sequence), time.perf_counter()
        try:
            loop.reread(rows := min(self._rows, loop.runner.chunk_rows))
            self._check()
        except BaseException as error:
            self.drop(sequence)
            if isinstance(error, DeviceError | ModelError):
                prefixes.forget(sequence)
            if not isinstance(error, DeviceError):
                loop.runner.wait()
            if not isinstance(error, ModelError):  # The next request reports that.
                raise
        else:
            if loop.unread:
                self._rows = rows_for_a_step(rows, time.perf_counter() - began)
            else:
                self.drop(sequence)
        finally:
            prefixes.update(sequence)

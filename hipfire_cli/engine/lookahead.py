"""An iterator that can say whether its next item has arrived."""

import queue
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Lookahead(Generic[T]):
    """A thread reads up to `depth` items ahead. With 0 there is no thread, and nothing is ever `ready`."""

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth = items, depth
        self._arrived: queue.Queue[T] = queue.Queue(depth)
        self._ready = threading.Semaphore(0)
        self._end: BaseException | None = None
        if depth:
            threading.Thread(target=self._read, daemon=True).start()

    def ready(self) -> bool:
        """The end, or an error, is no item: it is met only by waiting."""
        return not self._arrived.empty()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if not self._depth:
            return next(self._items)
        self._ready.acquire()
        if self._end and not self.ready():
            self._ready.release()
            raise self._end
        return self._arrived.get()

    def _read(self) -> None:
        try:
            while True:
                self._arrived.put(next(self._items))
                self._ready.release()
        except Exception as end:
            self._end = end
            self._ready.release()

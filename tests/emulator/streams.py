"""Streams, events and graphs. Work runs as late as HIP allows, so that a missing wait reads stale data."""

import time
from collections import deque


class HipError(Exception):
    """Holds the name of the error code to return."""


class Stream:
    def __init__(self, memory=None, card=None):
        self.memory, self.card = memory, card
        self.pending = deque()
        self.captured = None

    def submit(self, work):
        (self.pending if self.captured is None else self.captured).append(work)

    def drain(self, until=lambda: False):
        if self.captured is not None:
            raise HipError("hipErrorStreamCaptureUnsupported")
        while self.pending and not until():
            if self.memory:
                self.memory.user = self.card
            self.pending.popleft()()


class Event:
    def __init__(self):
        self.stream = self.time = None
        self.recorded = self.reached = 0

    @property
    def outstanding(self):
        return self.recorded - self.reached

    def record(self, stream):
        self.stream = stream
        self.recorded += 1
        stream.submit(self._reach)

    def _reach(self):
        self.reached += 1
        self.time = time.perf_counter()

    def waiter(self):
        """A call that waits for the latest record so far, whatever is recorded later."""
        stream, wanted = self.stream, self.recorded
        return lambda: stream and stream.drain(until=lambda: self.reached >= wanted)


class Graph(list):
    pass


class ExecutableGraph(list):
    pass

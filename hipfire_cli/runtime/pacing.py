"""Runs a prefill layer by layer, so that it can pause for other work however large its chunk is."""

import time
from collections.abc import Callable, Iterator, Sequence

from hipfire_cli.backends.base import Marker
from hipfire_cli.runtime.stage import StagePass

# A layer or two may start before this is noticed, and three prefills may each take their turn.
SLICE_S = 0.3


def run_paced(busy: Sequence[tuple[StagePass, int]], meanwhile: Callable[[], None]) -> Iterator[float]:
    """Runs each device's pass, on so many tokens. Whenever a slice of time is over, it waits for the devices
    and yields the share that is done. It does not wait at the end.

    The host queues one round of layers ahead of the devices, so they never idle for it.
    """
    # Cards start first, as the CPU returns only when it is done.
    busy = sorted(busy, key=lambda each: each[0].stage.backend.kind == "cpu")
    rounds, began = min(len(each.parts) for each, _ in busy), None
    running: list[Marker] = []
    for done in range(rounds):
        if began is None:
            began = time.perf_counter()
            for each, tokens in busy:
                if cache := each.stage.expert_cache:
                    cache.expect(tokens)
        for each, tokens in busy:
            for part in each.parts[done * len(each.parts) // rounds : (done + 1) * len(each.parts) // rounds]:
                part(tokens)
        if not done:
            meanwhile()
        earlier, running = running, [each.stage.markers[done % 2] for each, _ in busy]
        for marker in running:
            marker.set()
        for marker in earlier:
            marker.wait()
        if done + 1 < rounds and time.perf_counter() - began > SLICE_S:
            for each, _ in busy:
                each.stage.backend.wait()
            began = None
            yield (done + 1) / rounds

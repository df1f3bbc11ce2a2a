"""Print the expert cache's miss rate in decode on a model's own routing, beside other policies'.

The model reads each text through its decode kernels. Every layer's choices are then replayed, a token at a
time, into a simulated cache that starts empty. A card with memory of its own also runs the real cache, and
its count is the last column.
"""

import argparse
import inspect
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, Arguments
from hipfire_cli.backends.base import Backend, Launch, Program, Step
from hipfire_cli.engine import Engine
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.settings import Settings

Routing = list[list[int]]  # of one layer: the experts that each token chose

HALF_LIFE = 16  # tokens, after which a use counts half in `by_frequency`


def as_hipfire(routing: Routing, slots: int) -> int:
    """The misses of `cache_assign` in expert_cache.hip.

    A missing expert takes the least recently used slot that this token does not need. Ties go to the lower
    expert, and one that gets no slot is read in place.
    """
    last_use: dict[int, int] = {}
    misses = 0
    for now, chosen in enumerate(routing):
        missing = sorted(set(chosen) - last_use.keys())
        misses += len(missing)
        hits = [expert for expert in chosen if expert in last_use]
        last_use |= dict.fromkeys([*hits, *missing[: slots - len(hits)]], now)
        while len(last_use) > slots:
            del last_use[min(last_use, key=lambda expert: (last_use[expert], expert))]
    return misses


def plain_lru(routing: Routing, slots: int) -> int:
    """The misses if experts are looked up in turn, so that one may evict another that its token needs."""
    cached: OrderedDict[int, None] = OrderedDict()
    misses = 0
    for chosen in routing:
        for expert in sorted(chosen):
            misses += expert not in cached
            cached[expert] = None
            cached.move_to_end(expert)
            if len(cached) > slots:
                cached.popitem(last=False)
    return misses


def by_frequency(routing: Routing, slots: int, half_life: float = HALF_LIFE) -> int:
    """The misses if a missing expert replaces only one that was used less often lately, and is not needed."""
    uses = np.zeros(max(map(max, routing)) + 1)
    cached: set[int] = set()
    misses = 0
    for chosen in routing:
        uses *= 0.5 ** (1 / half_life)
        uses[chosen] += 1
        hits = cached.intersection(chosen)
        misses += len(chosen) - len(hits)
        rivals = sorted(cached.symmetric_difference(chosen), key=lambda expert: (-uses[expert], expert))
        cached = hits.union(rivals[: slots - len(hits)])
    return misses


def optimum(routing: Routing, slots: int) -> int:
    """The fewest misses possible (Belady): after each token, keep the experts that are needed soonest."""
    uses: dict[int, list[int]] = {}  # the latest first, after one that never comes
    for now in reversed(range(len(routing))):
        for expert in routing[now]:
            uses.setdefault(expert, [len(routing)]).append(now)
    cached: set[int] = set()
    misses = 0
    for chosen in routing:
        misses += len(set(chosen) - cached)
        for expert in chosen:
            uses[expert].pop()
        cached = set(sorted(cached.union(chosen), key=lambda expert: uses[expert][-1])[:slots])
    return misses


POLICIES: dict[str, Callable[[Routing, int], int]] = {
    "hipfire": as_hipfire,
    "Plain LRU": plain_lru,
    "By frequency": by_frequency,
    "Optimum": optimum,
}


@dataclass
class Layer:
    """A layer's `experts` step in one recorded pass, and what it has chosen."""

    backend: Backend
    step: Step
    routing: Routing

    @property
    def experts(self) -> int:
        return int(self.step.arguments.experts)

    @property
    def cache(self) -> Arguments | None:
        launches = (each for each in self.step.launches if isinstance(each, Launch))
        return next((each.arguments for each in launches if each.kernel == "cache_assign"), None)

    def note_choices(self) -> None:
        self.backend.wait()
        choices = self.backend.download(self.step.arguments.operands["choices"])
        self.routing += choices[:, : self.step.arguments.used].tolist()

    def clear(self) -> None:
        self.routing = []
        if self.cache:
            table = self.cache.operands["table"]
            self.backend.write(np.zeros(table.nbytes, np.uint8), table)


class Recorder:
    """Reads texts `rows` tokens a pass, and keeps each layer's routing.

    All layers write their choices to the same scratch, so its pass stops after each layer's experts.
    """

    def __init__(self, runner: Runner, rows: int) -> None:
        self.runner, self.rows = runner, rows
        self.layers: list[Layer] = []
        with ExitStack() as patches:
            for backend in runner.backends:
                stopping = partial(self._compile_with_stops, backend, backend.compile)
                patches.enter_context(patch.object(backend, "compile", stopping))
            runner.store(Span(runner.new_sequence(rows), [0] * rows))
        if not self.layers:
            raise UsageError("This model has no experts.")

    def read(self, ids: list[int]) -> None:
        """From empty caches. Tokens that do not fill a last pass are left out."""
        for layer in self.layers:
            layer.clear()
        sequence = self.runner.new_sequence(len(ids))
        for end in range(self.rows, len(ids) + 1, self.rows):
            self.runner.store(Span(sequence, ids[end - self.rows : end]))
            sequence.commit(self.rows)

    def _compile_with_stops(
        self, backend: Backend, compile_: Callable[..., Program], steps: Sequence[Step], *, graph: bool
    ) -> Program:
        calls: list[Callable[[], None]] = []
        start = 0
        for end, step in enumerate(steps, 1):
            if step.op == "experts" or end == len(steps):
                calls.append(partial(compile_(steps[start:end], graph=graph), self.rows))
                start = end
            if step.op == "experts":
                self.layers.append(Layer(backend, step, []))
                calls.append(self.layers[-1].note_choices)

        def run(tokens: int = 1) -> None:
            for call in calls:
                call()

        return run


def usual_texts() -> dict[str, str]:
    """From Python's library and its language reference."""
    prose = "\n\n".join(topics[name] for name in ("objects", "execmodel", "types"))
    return {"Code": inspect.getsource(shutil), "Prose": prose}


def simulated(layers: list[Layer], slots: int) -> dict[str, str]:
    """A row of the table."""
    lookups = sum(len(chosen) for layer in layers for chosen in layer.routing)
    row = {"Tokens": str(len(layers[0].routing)), "Cached": f"{slots} of {layers[0].experts}"}
    for name, policy in POLICIES.items():
        row[name] = f"{sum(policy(layer.routing, slots) for layer in layers) / lookups:.2%}"
    return row


def counted(recorder: Recorder, ids: list[int]) -> dict[str, str]:
    """A row with the device's own count, for the layers that it caches."""
    layers = [layer for layer in recorder.layers if layer.cache]
    if not layers or not layers[0].cache:
        raise UsageError("That share of the experts gives the device's cache no slot.")
    before = recorder.runner.expert_lookups()
    recorder.read(ids)
    lookups, misses, _ = recorder.runner.expert_lookups().plus(before, -1)
    return simulated(layers, layers[0].cache.slots) | {"The device": f"{misses / lookups:.2%}"}


def expert_bytes(layers: list[Layer]) -> int:
    """Of one expert in each layer. The halves of a merged gate and up each give the bytes of both."""
    total = 0
    for layer in layers:
        parts = (layer.step.arguments.operands[name][0] for name in ("gate", "up", "down"))
        total += sum({id(part.data.owner): part.expert_bytes for part in parts}.values())
    return total


def table(
    open_engine: Callable[[int | None], Engine], texts: dict[str, str], tokens: int, shares: list[float]
) -> Iterator[dict[str, str]]:
    """`open_engine` takes the size of the cache in MiB."""
    with open_engine(None) as engine:
        ids = {
            name: engine.loaded.tokenizer.encode(text, most=tokens)[:tokens] for name, text in texts.items()
        }
        if min(map(len, ids.values())) < DECODE_ROWS:
            raise UsageError(f"A text needs at least {DECODE_ROWS} tokens.")
        recorder = Recorder(engine.loaded.runner, DECODE_ROWS)
        slot_counts = [int(share * recorder.layers[0].experts) for share in shares]
        if not engine.loaded.runner.backend.discrete:
            for name in texts:
                recorder.read(ids[name])
                yield from ({"Text": name} | simulated(recorder.layers, slots) for slots in slot_counts)
            return
        slot_bytes = expert_bytes(recorder.layers)
    for slots in slot_counts:
        with open_engine(max(round((slots + 0.5) * slot_bytes / 2**20), 1)) as engine:
            recorder = Recorder(engine.loaded.runner, 1)
            yield from ({"Text": name} | counted(recorder, ids[name]) for name in texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for hipfire's -m")
    parser.add_argument(
        "texts", nargs="*", type=Path, help="UTF-8 files; by default, code and prose of Python's"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=4096, help="the most to read of each text")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[1 / 3, 1 / 10], help="of the experts to cache"
    )
    args = parser.parse_args()
    if not all(0 < share <= 1 for share in args.shares):
        parser.error("a share must be above 0, and at most 1")

    def open_engine(cache_mib: int | None) -> Engine:
        settings = Settings(home=Settings.from_environment().home, expert_cache=cache_mib)
        return Engine(args.model, device=args.device, context=args.tokens, spec="off", settings=settings)

    try:
        texts = {path.name: path.read_text("utf-8") for path in args.texts} or usual_texts()
        for index, row in enumerate(table(open_engine, texts, args.tokens, args.shares)):
            if not index:
                print(f"| {' | '.join(row)} |\n|---|{'--:|' * (len(row) - 1)}")
            print(f"| {' | '.join(row.values())} |", flush=True)
    except (HipfireError, OSError, UnicodeError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

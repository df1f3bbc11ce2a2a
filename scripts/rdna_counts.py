"""Count the vector instructions of the hot kernels on RDNA, by running sample blocks in the emulator.

The sizes are Flash-Next's. An instruction takes one cycle, or four if it is quarter-rate, and a WMMA takes
32 on RDNA3 or 16 on RDNA4.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from kernel_report import KERNELS, usages
from numpy.typing import NDArray

from hipfire_cli.backends.abi import FORMATS, TILE, divide_up, round_up
from hipfire_cli.backends.base import Launch, PerToken, Step
from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.attention import Angles, Attention, AttentionCache, Indexer, attend, attention_store
from hipfire_cli.ops.deltanet import DeltaNet, DeltaNetState, deltanet
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.linear import linear, linear_into
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.plan import SPAN, Plan, Workspace
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.weights.tensor import TYPES

WIDTH, STREAMS, EXPERTS, USED = 2560, 4, 512, 10
PROJECTED = 96 + 16384  # DeltaNet's inputs
POSITION = 2047  # of a decode row
CHUNK = 8192  # tokens of a long prompt
QUARTER_RATE = re.compile(r"v_(mul_lo|mul_hi|mad_(co_)?[iu]64)")
# The blocks of the last two wait for one another, and those of the others differ in their work.
UNSAMPLED = ("attend", "deltanet_128", "mixer_decode", "experts_router_decode")

Figures = dict[str, float]
Record = Callable[[Plan], object]


class Chip(NamedTuple):
    name: str
    simds: int
    ghz: float
    gb_s: float
    wmma_cycles: int
    discrete: bool


CHIPS = {
    "gfx1151": Chip("Strix Halo", 80, 2.9, 256, 32, discrete=False),
    "gfx1201": Chip("R9700", 128, 2.9, 640, 16, discrete=True),
}


class Counts(NamedTuple):
    """For each block of a sample, summed over its waves. `vector` leaves out the WMMAs."""

    cycles: NDArray[np.int64]
    vector: NDArray[np.int64]
    wmmas: NDArray[np.int64]


def emulator(module: str) -> Any:
    sys.path.append(str(Path(__file__).parents[1]))
    return import_module(f"tests.emulator.{module}")


class Operands(CpuBackend):
    """Zeros that the emulator can reach. They take memory only where a sample touches them."""

    is_gpu = True

    def __init__(self) -> None:
        self.memory = emulator("memory").GlobalMemory()

    def allocate_shared(self, shape: tuple[int, ...], dtype: Any) -> tuple[Buffer, Any]:
        held, array = self.memory.allocate(0), np.zeros(shape, dtype)
        held.bytes, held.size = array.reshape(-1).view(np.uint8), array.nbytes
        return Buffer(held.address, shape, array.dtype, array), array

    def floats(self, *shape: int) -> Buffer:
        return self.allocate(shape, np.float32)

    def halves(self, *shape: int) -> Buffer:
        return self.allocate(shape, np.float16)

    def matrix(self, name: str, outputs: int, inputs: int, experts: int = 1) -> Matrix:
        (type_,) = (TYPES[number] for number, known in FORMATS.items() if known == name)
        nbytes = round_up(outputs, TILE) * type_.row_bytes(inputs)
        return Matrix(self.allocate((experts * nbytes,), np.uint8), type_, outputs, inputs, nbytes, experts)

    def feed_forward(self, up: str, down: str, experts: int) -> FeedForward:
        raising = self.matrix(up, 640, WIDTH, experts)
        return FeedForward(raising, raising, self.matrix(down, WIDTH, 640, experts))

    def experts(self, up: str, down: str, count: int) -> Experts:
        routed, shared = self.feed_forward(up, down, count), self.feed_forward("Q8_0", "Q8_0", 1)
        return Experts([self.matrix("F32", count + 1, WIDTH)], routed, shared, USED)

    def mixer(self) -> Mixer:
        wide = STREAMS * WIDTH
        down, up = self.matrix("Q8_0", 324, wide), self.matrix("Q8_0", wide, 320)
        return Mixer(self.floats(wide), [down], up, 320, 1e-6)

    def deltanet(self) -> tuple[DeltaNet, DeltaNetState]:
        layer = DeltaNet(self.floats(10240, 4), self.floats(48), self.floats(48), self.floats(128), 16, 1e-6)
        return layer, DeltaNetState(StateLayout(), layer, eight_bit=False)

    def residual(self, plan: Plan) -> Residual:
        return Residual.over(plan, self.floats(plan.rows, STREAMS, WIDTH))

    def plan(self, rows: int, position: int, *, prefill: bool) -> Plan:
        spans, span = self.allocate_shared((1,), SPAN)
        span["state"], span["cache"] = self.floats(2 << 20).address, self.floats(8 << 20).address
        span[["rows", "position", "replay", "capacity"]] = rows, position, not prefill, position + rows
        return Plan(Workspace(self), rows, spans, context=position + rows, prefill=prefill)


def decode_cases(make: Operands) -> Iterator[tuple[str, Record, dict[str, int]]]:
    """A name, what to record, and the bytes that each kernel of interest reads."""
    x, layout = make.halves(1, 6144), StateLayout()
    for name in FORMATS.values():
        w = make.matrix(name, 256, WIDTH)
        yield name, lambda plan: linear(plan, [w], x), {"linear_decode": w.nbytes}  # noqa: B023
    w = make.matrix("Q8_0", WIDTH, 6144)
    yield "Q8_0", lambda plan: linear_into(plan, w, x, make.residual(plan)), {"linear_add_decode": w.nbytes}
    for up, down in ("Q8_0", "Q8_0"), ("Q4_K", "Q5_1"), ("IQ4_XS", "IQ4_NL"):
        experts = make.experts(up, down, USED)
        routed, shared = experts.parts
        read = {
            "experts_up_decode": 2 * (USED * routed.up.nbytes + shared.up.nbytes),
            "experts_down_decode": USED * routed.down.nbytes + shared.down.nbytes,
        }
        yield f"{up}, {down}", lambda plan: experts_into(plan, experts, x, make.residual(plan), None), read  # noqa: B023
    mixer = make.mixer()
    read = {"mixer_decode": mixer.down[0].nbytes + mixer.up.nbytes}
    yield "Q8_0", lambda plan: mix(plan, mixer, make.residual(plan)), read
    read = {"deltanet_128": 2 * 48 * 128 * 128 * 4}
    yield "F32", lambda plan: deltanet(plan, *make.deltanet(), make.floats(1, PROJECTED)), read
    attention = Attention(24, 2, 256, 1e-6, gated=True)
    inputs = AttentionCache(layout, attention), Angles(make.floats(1, 1, 32, 2), (0,)), make.floats(1, 13312)
    read = {"attend_256": (POSITION + 1) * layout.position_bytes}
    yield "F16", lambda plan: attend(plan, attention_store(plan, attention, *inputs)), read


def prefill_cases(make: Operands) -> Iterator[tuple[str, Record, int, Sequence[str]]]:
    """A name, what to record, its tokens, and the kernels of interest.

    Each product has a length that takes its tall build, and one that does not.
    """
    x = make.halves(CHUNK, WIDTH)
    for name in "Q8_0", "Q4_K", "Q5_1":
        w, experts = make.matrix(name, PROJECTED, WIDTH), make.experts(name, name, EXPERTS)

        def dense(plan: Plan, w: Matrix = w) -> None:
            linear(plan, [w], x[: plan.rows], narrow=True)

        def routed(plan: Plan, experts: Experts = experts) -> None:
            experts_into(plan, experts, x[: plan.rows], make.residual(plan), None)

        # The rows of an expert's down are too short for a K-quant.
        kernels = ["experts_up_prefill"] + ["experts_down_prefill"] * (name != "Q4_K")
        yield from ((name, dense, tokens, ["linear_prefill"]) for tokens in (CHUNK, 128))
        yield from ((name, routed, tokens, kernels) for tokens in (CHUNK, CHUNK // 4))
    kernels = ["mixer_down_prefill", "mixer_up_prefill"]
    yield "Q8_0", lambda plan: mix(plan, make.mixer(), make.residual(plan)), CHUNK, kernels
    projected = make.halves(64, PROJECTED)
    yield "F32", lambda plan: deltanet(plan, *make.deltanet(), projected), 64, ["deltanet_scan_128"]
    indexer = Indexer(4, 4, 512, make.floats(128), make.floats(128))
    layer = Attention(24, 2, 256, 1e-6, gated=True, indexer=indexer)
    inputs = (
        AttentionCache(StateLayout(), layer),
        Angles(make.floats(1, 2, 32, 2), (0, 3)),
        make.floats(1, 13952),
    )
    yield "F16", lambda plan: attend(plan, attention_store(plan, layer, *inputs)), 1, ["attend_sparse_256"]


def launches_of(plan: Plan) -> list[tuple[Step, Launch]]:
    """Those of a pass that has all the plan's rows."""
    return [
        (step, launch)
        for step in plan.steps
        for launch in step.launches
        if isinstance(launch, Launch) and plan.rows in launch.tokens
    ]


def grid_of(launch: Launch, tokens: int) -> list[int]:
    return [
        axis if isinstance(axis, int) else divide_up(tokens * axis.items + axis.more, axis.per_block)
        for axis in (*launch.grid, 1, 1)[:3]
    ]


class Sampler:
    def __init__(self, target: str) -> None:
        self.target, self.chip, self.make = target, CHIPS[target], Operands()
        self._usage = {(row.module, row.kernel): row for row in usages(target)}
        self._programs: dict[tuple[str, str], Any] = {}

    def decode(self) -> Iterator[tuple[str, Figures]]:
        """`share` is the time for arithmetic over the time to read its bytes at the rated bandwidth."""
        for name, record, read in decode_cases(self.make):
            plan = self.make.plan(1, POSITION, prefill=False)
            record(plan)
            for step, launch in launches_of(plan):
                grid = grid_of(launch, 1)
                sample = grid if launch.kernel.startswith(UNSAMPLED) else [1, *grid[1:]]
                cycles = int(self._run(step, launch, sample).cycles.sum()) * grid[0] / sample[0]
                if launch.kernel in read:
                    share = cycles / self.chip.simds / self.chip.ghz / (read[launch.kernel] / self.chip.gb_s)
                    figures = {"cycles": round(cycles), "share": round(share, 3)}
                    yield f"{launch.kernel} {name}", figures | self._resources(launch)

    def prefill(self) -> Iterator[tuple[str, Figures]]:
        """`cycles` are for one token. `per_wmma` is a full block's other vector instructions for each WMMA.

        `mean_per_wmma` is that for an expert with the mean number of rows, whose last block is partly empty.
        """
        for name, record, tokens, kernels in prefill_cases(self.make):
            plan = self.make.plan(tokens, CHUNK - tokens, prefill=True)
            record(plan)
            for step, launch in launches_of(plan):
                if launch.kernel not in kernels:
                    continue
                grid = grid_of(launch, tokens)
                height = next((axis.per_block for axis in launch.grid if isinstance(axis, PerToken)), 1)
                if step.op == "experts":
                    rows = tokens * USED // EXPERTS
                    counts = self._run(step, launch, [1, list_one_expert(step, rows, height), 1])
                    samples = grid[0] * EXPERTS
                else:
                    counts, samples = self._run(step, launch, [1, 1, 1]), math.prod(grid)
                figures: Figures = {"cycles": round(int(counts.cycles.sum()) * samples / tokens)}
                if height > 1:
                    figures |= {"rows": height, "per_wmma": round(counts.vector[0] / counts.wmmas[0], 2)}
                if step.op == "experts":
                    figures["mean_per_wmma"] = round(counts.vector.sum() / counts.wmmas.sum(), 2)
                yield (
                    prefill_name(launch.kernel, name, tokens * (height > 1)),
                    figures | self._resources(launch),
                )

    def _resources(self, launch: Launch) -> Figures:
        used = self._usage[launch.module, launch.kernel]
        return {"vgprs": used.vgprs, "occupancy": used.occupancy}

    def _program(self, launch: Launch) -> Any:
        if (key := (launch.module, launch.kernel)) not in self._programs:
            module, listing = KERNELS / self.target / launch.module, emulator("listing")
            code = emulator("code_object").CodeObject(module.with_suffix(".hsaco").read_bytes())
            text = module.with_suffix(".s").read_text()
            tables = {
                name: self.make.memory.place(code.image[code.symbols[name]]).address
                for name in listing.table_names(text)
            }
            kernel, linked = code.kernels[launch.kernel], listing.linked(text, tables)
            self._programs[key] = emulator("program").Program(kernel, self.target, linked)
        return self._programs[key]

    def _run(self, step: Step, launch: Launch, sample: Sequence[int]) -> Counts:
        scheduler, blocks = emulator("scheduler"), math.prod(sample)
        execute, waves = scheduler.Run._execute, divide_up(launch.threads, scheduler.WAVE)  # noqa: SLF001
        # A large grid runs in batches, whose counts fall on the first blocks.
        totals = np.zeros((blocks * waves, len(Counts._fields)), np.int64)

        def counting(run: Any, block: Any) -> None:
            names = [text for text in block.texts if text.startswith("v_")]
            wmmas = sum(name.startswith("v_wmma") for name in names)
            vector, slow = len(names) - wmmas, sum(bool(QUARTER_RATE.match(name)) for name in names)
            totals[run.waves.ids] += vector + 3 * slow + wmmas * self.chip.wmma_cycles, vector, wmmas
            execute(run, block)

        arguments, threads = bytes(launch.arguments or step.arguments), (launch.threads, 1, 1)
        with patch.object(scheduler.Run, "_execute", counting):
            scheduler.launch(
                self._program(launch), sample, threads, arguments, self.make.memory, finds_races=False
            )
        return Counts(*totals.reshape(blocks, waves, -1).sum(1).T)


def list_one_expert(step: Step, rows: int, height: int) -> int:
    """Stands in for routing: the first expert gets so many rows. Returns its number of blocks."""
    firsts, operands = range(0, rows, height), step.arguments.operands
    table = operands["blocks"].owner
    operands["counts"].owner[0], table[0] = rows, len(firsts)
    table[2::2][: len(firsts)] = firsts
    return len(firsts)


def prefill_name(kernel: str, format_: str, tokens: int = 0) -> str:
    return f"{kernel} {format_}" + f", {tokens} tokens" * bool(tokens)

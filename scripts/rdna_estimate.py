"""Estimate how busy the hot decode kernels keep an RDNA card's arithmetic, by counting instructions.

One block of each runs in the emulator, at Flash-Next's sizes. A vector instruction counts one cycle (four
if it is quarter-rate), and a WMMA 32 on RDNA3 or 16 on RDNA4. The share is that time over the time to read
the weights at the card's rated bandwidth, so over 100% arithmetic is the limit. It is no measurement.

--check fails if a kernel's cycles rose by 5% or it lost occupancy since --record.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from kernel_report import KERNELS, usages

from hipfire_cli.backends.abi import FORMATS, TILE, round_up
from hipfire_cli.backends.base import Launch, Step
from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.attention import Angles, Attention, AttentionCache, attend, attention_store
from hipfire_cli.ops.deltanet import DeltaNet, DeltaNetState, deltanet
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.linear import linear, linear_into
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.plan import SPAN, Plan, Workspace
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.weights.tensor import TYPES

RECORD = Path(__file__).with_suffix(".json")
ALLOWED_RISE = 1.05
WIDTH, STREAMS, POSITION = 2560, 4, 2047
QUARTER_RATE = re.compile(r"v_(mul_lo|mul_hi|mad_(co_)?[iu]64)")


class Chip(NamedTuple):
    simds: int
    ghz: float
    gb_s: float
    wmma_cycles: int


CHIPS = {"gfx1151": Chip(80, 2.9, 256, 32), "gfx1201": Chip(128, 2.9, 640, 16)}


def emulator(module: str) -> Any:
    sys.path.append(str(Path(__file__).parents[1]))
    return import_module(f"tests.emulator.{module}")


class Operands(CpuBackend):
    """Zeros in host memory that the emulator can reach."""

    def __init__(self) -> None:
        self.memory = emulator("memory").GlobalMemory()

    def allocate_shared(self, shape: tuple[int, ...], dtype: Any) -> tuple[Buffer, Any]:
        held = self.memory.allocate(math.prod(shape) * np.dtype(dtype).itemsize, pinned=True)
        held.bytes.fill(0)
        return Buffer(held.address, shape, np.dtype(dtype), held), held.bytes.view(dtype).reshape(shape)

    def floats(self, *shape: int) -> Buffer:
        return self.allocate(shape, np.float32)

    def matrix(self, name: str, outputs: int, inputs: int, experts: int = 1) -> Matrix:
        (type_,) = (TYPES[number] for number, known in FORMATS.items() if known == name)
        nbytes = round_up(outputs, TILE) * type_.row_bytes(inputs)
        return Matrix(self.allocate((experts * nbytes,), np.uint8), type_, outputs, inputs, nbytes, experts)

    def feed_forward(self, up: str, down: str, experts: int) -> FeedForward:
        raising = self.matrix(up, 640, WIDTH, experts)
        return FeedForward(raising, raising, self.matrix(down, WIDTH, 640, experts))


def cases(make: Operands) -> Iterator[tuple[str, Callable[[Plan], object], dict[str, int]]]:
    """A name, what to record, and the bytes that each kernel of interest reads."""
    x, layout = make.allocate((1, 6144), np.float16), StateLayout()

    def residual(plan: Plan) -> Residual:
        return Residual.over(plan, make.floats(1, STREAMS, WIDTH))

    for name in FORMATS.values():
        w = make.matrix(name, 256, WIDTH)
        yield name, lambda plan: linear(plan, [w], x), {"linear_decode": w.nbytes}  # noqa: B023
    w = make.matrix("Q8_0", WIDTH, 6144)
    yield "Q8_0", lambda plan: linear_into(plan, w, x, residual(plan)), {"linear_add_decode": w.nbytes}
    for up, down in ("Q8_0", "Q8_0"), ("Q4_K", "Q5_1"), ("IQ4_XS", "IQ4_NL"):
        routed, shared = make.feed_forward(up, down, 10), make.feed_forward("Q8_0", "Q8_0", 1)
        experts = Experts([make.matrix("F32", 11, WIDTH)], routed, shared, 10)
        read = {
            "experts_up_decode": 2 * (10 * routed.up.nbytes + shared.up.nbytes),
            "experts_down_decode": 10 * routed.down.nbytes + shared.down.nbytes,
        }
        yield f"{up}, {down}", lambda plan: experts_into(plan, experts, x, residual(plan), None), read  # noqa: B023
    wide = STREAMS * WIDTH
    mixer = Mixer(
        make.floats(wide), [make.matrix("Q8_0", 324, wide)], make.matrix("Q8_0", wide, 320), 320, 1e-6
    )
    read = {"mixer_down_decode": mixer.down[0].nbytes, "mixer_up_decode": mixer.up.nbytes}
    yield "Q8_0", lambda plan: mix(plan, mixer, residual(plan)), read
    layer = DeltaNet(make.floats(10240, 4), make.floats(48), make.floats(48), make.floats(128), 16, 1e-6)
    state, read = DeltaNetState(layout, layer, eight_bit=False), {"deltanet_128": 2 * 48 * 128 * 128 * 4}
    yield "F32", lambda plan: deltanet(plan, layer, state, make.floats(1, 96 + 16384)), read
    attention = Attention(24, 2, 256, 1e-6, gated=True)
    inputs = AttentionCache(layout, attention), Angles(make.floats(1, 1, 32, 2), (0,)), make.floats(1, 13312)
    read = {"attend_256": (POSITION + 1) * layout.position_bytes}
    yield "F16", lambda plan: attend(plan, attention_store(plan, attention, *inputs)), read


def cycles_of(target: str, launch: Launch, step: Step, memory: Any) -> float:
    """For the whole grid, from a sample of its blocks that does the same work on average."""
    module = KERNELS / target / launch.module
    code, listing = (
        emulator("code_object").CodeObject(module.with_suffix(".hsaco").read_bytes()),
        emulator("listing"),
    )
    text, scheduler, total = module.with_suffix(".s").read_text(), emulator("scheduler"), 0
    tables = {
        name: memory.place(code.image[code.symbols[name]]).address for name in listing.table_names(text)
    }
    program = emulator("program").Program(code.kernels[launch.kernel], target, listing.linked(text, tables))
    execute = scheduler.Run._execute  # noqa: SLF001

    def counting(run: Any, block: Any) -> None:
        nonlocal total
        for name in filter(lambda text: text.startswith("v_"), block.texts):
            each = (
                CHIPS[target].wmma_cycles
                if name.startswith("v_wmma")
                else 4
                if QUARTER_RATE.match(name)
                else 1
            )
            total += each * len(run.waves.ids)
        execute(run, block)

    grid = [axis for axis in (*launch.grid, 1, 1) if isinstance(axis, int)][:3]
    sample = grid if launch.kernel.startswith(("attend", "deltanet")) else [1, *grid[1:]]
    with patch.object(scheduler.Run, "_execute", counting):
        scheduler.launch(
            program, sample, (launch.threads, 1, 1), bytes(step.arguments), memory, finds_races=False
        )
    return total * grid[0] / sample[0]


def estimate(target: str) -> dict[str, dict[str, float]]:
    make, chip, found = Operands(), CHIPS[target], {}
    usage = {(row.module, row.kernel): row for row in usages(target)}
    span, state, cache = np.zeros(1, SPAN), make.floats(2 << 20), make.floats(2 << 20)
    span[["state", "cache", "rows", "position", "replay", "capacity"]] = (
        state.address,
        cache.address,
        1,
        POSITION,
        1,
        POSITION + 1,
    )
    for name, record, read in cases(make):
        plan = Plan(Workspace(make), 1, make.upload(span), context=POSITION + 1)
        record(plan)
        for step, launch in [(each, launch) for each in plan.steps for launch in each.launches]:
            cycles, used = cycles_of(target, launch, step, make.memory), usage[launch.module, launch.kernel]
            if launch.kernel in read:
                share = cycles / chip.simds / chip.ghz / (read[launch.kernel] / chip.gb_s)
                figures = {"cycles": round(cycles), "share": round(share, 3), "vgprs": used.vgprs}
                found[f"{launch.kernel} {name}"] = figures | {"occupancy": used.occupancy}
    return found


def regressions(before: dict[str, dict[str, float]], now: dict[str, dict[str, float]]) -> Iterator[str]:
    for case, figures in now.items():
        if case not in before:
            yield f"{case} has no record"
        elif figures["cycles"] >= ALLOWED_RISE * before[case]["cycles"]:
            yield f"{case} takes {figures['cycles']} cycles, up from {before[case]['cycles']}"
        elif figures["occupancy"] < before[case]["occupancy"]:
            yield f"{case} has {figures['occupancy']} waves a SIMD, down from {before[case]['occupancy']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(CHIPS), help=" or ".join(CHIPS))
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--record", action="store_true", help=f"write {RECORD.name}")
    options, problems = parser.parse_args(), []
    recorded = json.loads(RECORD.read_text())
    for target in options.targets:
        if target not in CHIPS or not (KERNELS / target).exists():
            parser.error(f"use {' or '.join(CHIPS)}, after `make kernels TARGETS=usual`")
        found = estimate(target)
        print(f"| {target} | Share | VGPRs | Waves a SIMD |\n|---|--:|--:|--:|")
        for case, figures in found.items():
            print(f"| {case} | {figures['share']:.0%} | {figures['vgprs']} | {figures['occupancy']} |")
        problems += [f"{target}: {problem}" for problem in regressions(recorded.get(target, {}), found)]
        recorded[target] = found
    if options.record:
        RECORD.write_text(re.sub(r"\n {3}|\n {2}(?=})", "", json.dumps(recorded, indent=1)) + "\n")
    elif options.check and problems:
        sys.exit("\n".join([*problems, "If that is the price of a change, run this with --record."]))


if __name__ == "__main__":
    main()

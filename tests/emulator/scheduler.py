"""Starts the waves of a launch and decides which of them run next."""

import math

import numpy as np

from .errors import Fault, Unsupported
from .memory import POISON_BYTE, WindowedMemory
from .races import WatchedMemory
from .waves import EXEC, LANES, TTMP, WAVE, Waves, to_words

BATCH_WAVES = 1024  # blocks run in batches of about this many waves, to bound memory
ARGUMENT_PADDING = 16  # the compiler may widen a scalar load up to the segment's alignment
MAX_STEPS = 20_000_000
# The turn of each wave of a block. One turn runs up to the next barrier before the next turn starts.
SCHEDULES = {
    "together": np.zeros_like,
    "forward": lambda wave: wave,
    "backward": lambda wave: -wave,
}


def launch(program, grid, block, arguments, memory, schedule="together", finds_races=True, extra_lds=0):
    """Runs a kernel to its end, and returns the number of instructions summed over waves."""
    kernel = program.kernel
    if not (
        kernel.wave32
        and kernel.takes_only_the_argument_pointer
        and kernel.rounds_to_even_and_keeps_denormals
        and kernel.overflows_halves_to_infinity
        and (program.rdna4 or kernel.has_ieee_nans_and_clamps_them_to_zero)
    ):
        raise Unsupported(
            f"{kernel.name} needs a wave size, float mode or initial state that is not modelled"
        )
    segment = memory.place(arguments + bytes([POISON_BYTE]) * (-len(arguments) % ARGUMENT_PADDING))
    waves_per_block = -(-math.prod(block) // WAVE)
    blocks, per_batch = np.arange(math.prod(grid)), BATCH_WAVES // waves_per_block
    executed = 0
    try:
        for first in range(0, len(blocks), per_batch):
            batch = blocks[first : first + per_batch]
            owner, wave = np.divmod(np.arange(len(batch) * waves_per_block)[:, None], waves_per_block)
            lds = (WatchedMemory if finds_races else WindowedMemory)(
                "LDS", kernel.lds_bytes + extra_lds, owner
            )
            scratch = WindowedMemory(
                "scratch", kernel.scratch_bytes, np.arange(len(wave))[:, None] * WAVE + LANES
            )
            waves = Waves(len(wave), kernel.vgprs, memory, lds, scratch)
            set_threads(waves, block, wave * WAVE + LANES)
            set_scalars(waves, program, segment.address, np.unravel_index(batch[owner], grid, order="F"))
            with np.errstate(all="ignore"):
                executed += Run(program, waves).to_end(SCHEDULES[schedule](wave.ravel()), owner.ravel())
    finally:
        memory.free(segment.address)
    return executed


def set_threads(waves, block, threads):
    x, y, z = threads % block[0], threads // block[0] % block[1], threads // (block[0] * block[1])
    exists = z < block[2]
    waves.vgprs[0][exists] = (x | y << 10 | z << 20)[exists]
    waves.sgprs[EXEC] = to_words(exists)


def set_scalars(waves, program, arguments, block_index):
    waves.sgprs[1], waves.sgprs[0] = divmod(arguments, 1 << 32)
    if program.rdna4:
        x, y, z = block_index
        waves.sgprs[TTMP + 9] = x
        if 2 in program.kernel.block_axes:
            waves.sgprs[TTMP + 7] = y | z << 16
        elif 1 in program.kernel.block_axes:
            waves.sgprs[TTMP + 7] = y
    else:
        for register, axis in enumerate(program.kernel.block_axes, program.kernel.user_sgprs):
            waves.sgprs[register] = block_index[axis]


def join(groups, place, ids):
    if len(ids):
        groups[place] = np.sort(np.concatenate([groups[place], ids])) if place in groups else ids


class Run:
    """Waves at the same place run as one. The earliest place goes first, so waves that split meet again."""

    def __init__(self, program, waves):
        self.program, self.waves = program, waves
        self.steps = self.executed = 0
        self.selected, self.asleep = None, {}

    def to_end(self, turns, owners):
        """A wave that sleeps lets all others run, and keeps its own block at the barrier."""
        waiting = {0: np.arange(len(turns))}
        while waiting or self.asleep:
            held = np.isin(owners, [owners[wave] for ids in self.asleep.values() for wave in ids])
            released, self.asleep, at_barriers, waiting = self.asleep, {}, waiting, {}
            for place, ids in at_barriers.items():
                join(waiting, place, ids[held[ids]])
                join(released, place, ids[~held[ids]])
            self.waves.lds.pass_barrier()
            for turn in np.unique(turns):
                ready = {}
                for place, ids in released.items():
                    join(ready, place, ids[turns[ids] == turn])
                while ready:
                    self._advance(min(ready), ready, waiting)
        return self.executed

    def _advance(self, place, ready, waiting):
        block, ids = self.program.blocks[place], ready.pop(place)
        if ids is not self.selected:
            self.waves.select(ids)
            self.selected = ids
        self._execute(block)
        if block.ends:
            return
        if block.target is None:
            join(waiting if block.barrier else self.asleep if block.sleeps else ready, place + 1, ids)
        elif block.condition is None:
            join(ready, self.program.labels[block.target], ids)
        else:
            register, if_set = block.condition
            taken = (self.waves.scalar(register).ravel() != 0) == if_set
            for following, chosen in ((self.program.labels[block.target], taken), (place + 1, ~taken)):
                if count := np.count_nonzero(chosen):
                    join(ready, following, ids if count == len(ids) else ids[chosen])

    def _execute(self, block):
        steps, waves = self.program.steps(block), self.waves
        try:
            for step in steps:
                step(waves)
        except Fault as fault:
            text = block.texts[steps.index(step)]
            raise Fault(f"{self.program.kernel.name}: {fault}, in `{text}` after {block.label}") from None
        self.executed += len(steps) * len(waves.ids)
        self.steps += len(steps) + 1
        if self.steps > MAX_STEPS:
            raise Fault(f"{self.program.kernel.name} is still looping at {block.label}")

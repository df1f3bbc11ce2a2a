"""A kernel as basic blocks. Each instruction is decoded once, into a function of the waves."""

import re
from dataclasses import dataclass, field
from functools import cache

from . import alu, lanes, packed, scalar, transfers, vector, wmma  # noqa: F401 (scalar and vector fill alu's table)
from .errors import Unsupported
from .listing import kernel_lines, parse
from .waves import SPECIAL

# Waits, hints and cache control. Every access here completes at once, and there is no cache. RDNA4 splits
# a barrier into a signal and a wait; the wait stands for both.
NO_EFFECT = re.compile(
    r"(s_waitcnt(_vscnt|_depctr)?|s_wait_(alu|kmcnt|dscnt|(load|store)cnt(_dscnt)?)|s_delay_alu|s_clause|[sv]_nop"
    r"|s_set_inst_prefetch_distance|s_setprio|buffer_gl[01]_inv|global_(inv|wb))( .*)?"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)|s_barrier_signal -1"
)
BARRIERS = ("s_barrier", "s_barrier_wait -1")
END = "s_endpgm"
# The register that each branch tests, and whether it is taken when that is not zero.
CONDITIONS = {
    "s_cbranch_scc0": (SPECIAL["scc"], False),
    "s_cbranch_scc1": (SPECIAL["scc"], True),
    "s_cbranch_vccz": (SPECIAL["vcc_lo"], False),
    "s_cbranch_vccnz": (SPECIAL["vcc_lo"], True),
    "s_cbranch_execz": (SPECIAL["exec_lo"], False),
    "s_cbranch_execnz": (SPECIAL["exec_lo"], True),
}


@cache
def decoders(rdna4):
    arithmetic = dict.fromkeys(alu.OPERATIONS, alu.decode)
    return arithmetic | packed.DECODERS | lanes.DECODERS | transfers.DECODERS | wmma.decoders(rdna4)


@cache
def decode(text, rdna4):
    parts = [parse(part) for part in text.split(" :: ")]
    try:
        if any(part.name not in decoders(rdna4) for part in parts):
            raise Unsupported("unknown instruction")
        step = alu.decode_dual(*parts) if len(parts) == 2 else decoders(rdna4)[parts[0].name](parts[0])
        if unknown := [name for part in parts for name in part.modifiers]:
            raise Unsupported(f"unknown modifier {unknown[0]}")
    except (Unsupported, ValueError) as error:
        raise Unsupported(f"{error}: {text}") from None
    return step


@dataclass
class Block:
    """Straight-line code, then a branch, a barrier, a sleep, the end, or simply the next block."""

    label: str
    texts: list[str] = field(default_factory=list)
    steps: list | None = None
    ends: bool = False
    barrier: bool = False
    sleeps: bool = False
    target: str | None = None
    condition: tuple[int, bool] | None = None


class Program:
    def __init__(self, kernel, target, listing):
        self.kernel = kernel
        self.rdna4 = target.startswith("gfx12")
        self.blocks = [Block(kernel.name)]
        self.labels = {}
        for line in kernel_lines(listing, kernel.name):
            if not NO_EFFECT.fullmatch(line):
                self._add(line)

    def _add(self, line):
        block = self.blocks[-1]
        label = block.label
        name, _, operand = line.partition(" ")
        if line.endswith(":"):
            label = line[:-1]
            self.labels[label] = len(self.blocks)
        elif name in CONDITIONS or name == "s_branch":
            block.target, block.condition = operand, CONDITIONS.get(name)
        elif name == "s_sleep":
            block.sleeps = True
        elif line == END or line in BARRIERS:
            block.ends, block.barrier = line == END, line != END
        else:
            block.texts.append(line)
            return
        self.blocks.append(Block(label))

    def steps(self, block):
        """Decoded on first use: a launch takes one of a kernel's many weight formats."""
        if block.steps is None:
            block.steps = [decode(text, self.rdna4) for text in block.texts]
        return block.steps

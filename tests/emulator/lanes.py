"""Instructions that move values between the lanes of a wave."""

import re
from functools import partial

import numpy as np

from .errors import Unsupported
from .operands import reader, registers, writer
from .waves import LANES, WAVE

ROW = 16
COLUMN = LANES.astype(np.int64) % ROW
ROW_START = LANES - COLUMN
# The column of its own row that each lane reads. One outside the row is out of range.
DPP_PATTERNS = {
    "row_xmask": lambda n: COLUMN ^ n,
    "row_share": lambda n: np.full(WAVE, n),
    "row_shl": lambda n: COLUMN + n,
    "row_shr": lambda n: COLUMN - n,
    "row_ror": lambda n: (COLUMN - n) % ROW,
}
DPP_MIRRORS = {"row_mirror": COLUMN ^ 15, "row_half_mirror": COLUMN ^ 7}


def dpp_columns(instruction):
    for name, pattern in DPP_PATTERNS.items():
        if name in instruction.modifiers:
            return pattern(instruction.number(name))
    for name, columns in DPP_MIRRORS.items():
        if instruction.flag(name):
            return columns
    for name, group in (("quad_perm", 4), ("dpp8", 8)):
        if name in instruction.modifiers:
            return COLUMN // group * group + np.array(instruction.numbers(name, group))[COLUMN % group]
    return None


def with_dpp(instruction, read, store, outputs):
    """Wraps an instruction's first reader and its store, if it has a DPP modifier.

    A lane whose source is out of range or off reads zero with bound_ctrl, and is not written without.
    """
    zeroes = "dpp8" in instruction.modifiers
    if (columns := dpp_columns(instruction)) is None:
        return read, store
    if any(kind == "mask" for _, kind in outputs):
        raise Unsupported("DPP on an instruction that writes a lane mask")
    sources, in_range = ROW_START + columns % ROW, (columns >= 0) & (columns < ROW)
    zeroes |= bool(instruction.number("bound_ctrl"))
    fetches_inactive = instruction.number("fi")
    if fetches_inactive and not in_range.all():  # the guide's table and its text disagree here
        raise Unsupported("fi with a source outside the row")
    rows, banks = instruction.number("row_mask", 15), instruction.number("bank_mask", 15)
    unmasked = (rows >> LANES // ROW & banks >> COLUMN // 4 & 1) == 1

    def valid(waves):
        return in_range if waves.enabled is None or fetches_inactive else in_range & waves.enabled[:, sources]

    def read_moved(waves):
        return np.where(valid(waves), read(waves).take(sources, axis=1), 0)

    def store_unmasked(waves, values):
        enabled = waves.enabled
        written = unmasked if zeroes else unmasked & valid(waves)
        waves.enabled = written if enabled is None else written & enabled
        store(waves, values)
        waves.enabled = enabled

    return read_moved, store if zeroes and unmasked.all() else store_unmasked


def gather(waves, values, sources):
    return values[np.arange(len(values))[:, None], waves.spread(sources)]


def permute_rows(across, instruction):
    """A nibble per column picks the source, in the same row or the other. op_sel is [fi, bound_ctrl]."""
    target, source, low, high = instruction.expect(4)
    read, read_old, read_low, read_high = (reader(text, "u32") for text in (source, target, low, high))
    write = writer(target, "u32")
    fetches_inactive, zeroes = instruction.numbers("op_sel", 2)

    def step(waves):
        nibbles = np.where(COLUMN < 8, read_low(waves), read_high(waves)) >> COLUMN % 8 * 4 & 15
        sources = (ROW_START ^ ROW * across) + nibbles
        values = gather(waves, read(waves), sources)
        if waves.enabled is not None and not fetches_inactive:
            values = np.where(gather(waves, waves.enabled, sources), values, 0 if zeroes else read_old(waves))
        write(waves, values)

    return step


def backward_permute(instruction):
    """Each lane names its source, as a byte address. Lanes that are off supply zero."""
    target, address, source = instruction.expect(3)
    read_address, read, write = reader(address, "u32"), reader(source, "u32"), writer(target, "u32")
    offset = instruction.number("offset")

    def step(waves):
        values = read(waves) if waves.enabled is None else read(waves) * waves.enabled
        write(waves, gather(waves, values, (read_address(waves) + offset) // 4 % WAVE))

    return step


def swizzle(instruction):
    """Only by a pattern for the bits of the source's lane, highest first: 0, 1, or p for the reader's own."""
    target, source = instruction.expect(2)
    pattern = re.fullmatch(r'swizzle\(BITMASK_PERM,"([01p]{5})"\)', instruction.modifiers.pop("offset", ""))
    if not pattern:
        raise Unsupported("a swizzle other than by a bit mask")
    kept, fixed = (int("".join("01"[bit == kind] for bit in pattern[1]), 2) for kind in "p1")
    read, write = reader(source, "u32"), writer(target, "u32")

    def step(waves):
        values = read(waves) if waves.enabled is None else read(waves) * waves.enabled
        write(waves, gather(waves, values, (LANES & kept | fixed)[None]))

    return step


def read_first_lane(instruction):
    """Lane 0 if every lane is off."""
    target, source = instruction.expect(2)
    read, write = reader(source, "u32"), writer(target, "u32")

    def step(waves):
        values = read(waves)
        if waves.enabled is not None:
            values = gather(waves, values, waves.enabled.argmax(axis=1, keepdims=True))
        write(waves, values[:, :1])

    return step


def read_lane(instruction):
    target, source, lane = instruction.expect(3)
    read, read_index, write = reader(source, "u32"), reader(lane, "u32"), writer(target, "u32")
    return lambda waves: write(waves, gather(waves, read(waves), read_index(waves) % WAVE)[:, :1])


def write_lane(instruction):
    """Ignores EXEC."""
    target, source, lane = instruction.expect(3)
    first, read, read_index = registers(target, "v", 1), reader(source, "u32"), reader(lane, "u32")

    def step(waves):
        chosen = read_index(waves) % WAVE == LANES
        np.copyto(waves.vector(first), read(waves), where=chosen)

    return step


DECODERS = {
    "v_permlane16_b32": partial(permute_rows, False),
    "v_permlanex16_b32": partial(permute_rows, True),
    "ds_bpermute_b32": backward_permute,
    "ds_swizzle_b32": swizzle,
    "v_readfirstlane_b32": read_first_lane,
    "v_readlane_b32": read_lane,
    "v_writelane_b32": write_lane,
}

"""Turns an operand's text into a function that reads or writes it as a given type.

Types are named as in the ISA. `mask` is a bit per lane in a scalar register, and `bit` is SCC.
"""

import re
from functools import cache

import numpy as np

from .errors import Unsupported
from .waves import ALL_LANES, SGPRS, SPECIAL, TTMP, to_lanes, to_words

KINDS = {"b": "u", "u": "u", "i": "i", "f": "f"}
TYPES = {f"{kind}{bits}": np.dtype(f"{KINDS[kind]}{bits // 8}") for kind in KINDS for bits in (16, 32, 64)}
REGISTER = re.compile(r"(v|s|ttmp)(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])")
SIGN_MODIFIERS = [
    (re.compile(r"-([^\d].*)|neg\((.+)\)"), np.negative),
    (re.compile(r"\|(.+)\||abs\((.+)\)"), np.abs),
]


def register(text):
    """The file ("v" or "s"), first register, number of registers and half (0, 1 or None)."""
    if text == "vcc":
        return "s", SPECIAL["vcc_lo"], 2, None
    if text in SPECIAL:
        return "s", SPECIAL[text], 1, None
    if not (match := REGISTER.fullmatch(text)):
        raise Unsupported(f"unknown operand {text}")
    file, single, half, first, last = match.groups()
    first, last = int(single or first), int(single or last)
    if file == "s" and last >= SGPRS:
        raise Unsupported(f"there is no {text}")
    start = first + TTMP * (file == "ttmp")
    return "v" if file == "v" else "s", start, last - first + 1, half and int(half == "h")


def registers(text, file, count):
    """The first of exactly `count` whole registers."""
    found, first, length, half = register(text)
    if (found, length, half) != (file, count, None):
        raise Unsupported(f"{text} is not {count} whole {file} registers")
    return first


def constant(text, kind, high):
    dtype = TYPES[kind]
    if "." in text:
        if dtype.itemsize != 4 and (dtype.kind != "f" or high):
            raise Unsupported(f"the constant {text} as {kind}")
        return np.full((1, 1), float(text), f"f{dtype.itemsize}").view(dtype)
    if high and text.startswith("-"):  # the guides define an inline constant in the lower half only
        raise Unsupported(f"the upper half of the constant {text}")
    value = int(text, 0) >> 16 * high
    if kind == "i64" and 1 << 31 <= value < 1 << 32:
        value -= 1 << 32
    if kind == "f64" and text.startswith("0x") and value < 1 << 32:
        value <<= 32
    return np.full((1, 1), value % (1 << 8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)


@cache
def reader(text, kind, high=0):
    """`high` is op_sel: the upper half of a 16-bit operand's register."""
    if kind in ("mask", "bit"):
        words = reader(text, "u32")
        return (lambda waves: to_lanes(words(waves))) if kind == "mask" else lambda waves: words(waves) & 1
    dtype = TYPES[kind]
    if high and dtype.itemsize != 2:
        raise Unsupported(f"op_sel on {kind}")
    for pattern, modify in SIGN_MODIFIERS:
        if match := pattern.fullmatch(text):
            return sign_reader(match[1] or match[2], kind, high, modify)
    if text == "null" or text[0] in "-0123456789":
        value = constant("0" if text == "null" else text, kind, high)
        return lambda waves: value
    return register_reader(text, dtype, high)


def sign_reader(text, kind, high, modify):
    if kind[0] not in "fb":
        raise Unsupported(f"a sign modifier on {kind}")
    read, dtype = reader(text, f"f{kind[1:]}", high), TYPES[kind]
    return lambda waves: modify(read(waves)).view(dtype)


def register_reader(text, dtype, high):
    file, first, _, half = register(text)
    if dtype.itemsize == 2:
        high = high or half or 0
        if file == "v":
            return lambda waves: waves.half(first, high).view(dtype)
        return lambda waves: (waves.scalar(first) >> 16 * high).astype(np.uint16).view(dtype)
    registers(text, file, dtype.itemsize // 4)
    if dtype.itemsize == 4:
        if file == "v":
            return lambda waves: waves.vector(first).view(dtype)
        return lambda waves: waves.scalar(first).view(dtype)

    def read_pair(waves):
        read = waves.vector if file == "v" else waves.scalar
        return (read(first + 1).astype(np.uint64) << 32 | read(first)).view(dtype)

    return read_pair


@cache
def writer(text, kind, high=0):
    """Values are converted to the type first: integers wrap and floats round to nearest even."""
    if text == "null":
        return lambda waves, values: None
    if kind == "mask":
        return mask_writer(registers(text, "s", 1))
    file, first, _, half = register(text)
    dtype = TYPES["u32" if kind == "bit" else kind]
    unsigned = np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize != 2:
        registers(text, file, dtype.itemsize // 4)
        if high:
            raise Unsupported(f"op_sel on {kind}")

    def write(waves, values):
        bits = values.astype(dtype, copy=False).view(unsigned)
        put = waves.set_vector if file == "v" else waves.set_scalar
        if dtype.itemsize == 8:
            put(first, bits.astype(np.uint32))
            put(first + 1, (bits >> 32).astype(np.uint32))
        elif dtype.itemsize == 2 and file == "v":
            waves.set_half(first, high or half or 0, bits)
        else:
            put(first, bits)

    return write


def mask_writer(target):
    def write(waves, lanes):
        """Lanes that are off get a zero."""
        enabled = ALL_LANES if waves.enabled is None else waves.scalar(SPECIAL["exec_lo"])
        waves.set_scalar(target, to_words(lanes) & enabled)

    return write

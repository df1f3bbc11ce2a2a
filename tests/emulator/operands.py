"""Turns an operand's text into a function that reads or writes it as a given type.

Types are named as in the ISA. `mask` is a bit per lane in a scalar register, and `bit` is SCC.
"""

import re
from functools import cache

import numpy as np

from .errors import Unsupported
from .waves import EXEC, SGPRS, SPECIAL, TTMP, to_lanes, to_words, view

KINDS = {"b": "u", "u": "u", "i": "i", "f": "f"}
TYPES = {f"{kind}{bits}": np.dtype(f"{KINDS[kind]}{bits // 8}") for kind in KINDS for bits in (16, 32, 64)}
ONE = np.array(1, np.uint32)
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


def is_constant(text):
    return bool(re.match(r"null|-?\d", text))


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
        if kind == "mask":
            return lambda waves: to_lanes(words(waves))
        return lambda waves: words(waves) & ONE
    dtype = TYPES[kind]
    if high and dtype.itemsize != 2:
        raise Unsupported(f"op_sel on {kind}")
    for pattern, modify in SIGN_MODIFIERS:
        if match := pattern.fullmatch(text):
            return sign_reader(match[1] or match[2], kind, high, modify)
    if is_constant(text):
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
        return view(file, first, dtype, high or half or 0)
    registers(text, file, dtype.itemsize // 4)
    if dtype.itemsize == 4:
        return view(file, first, dtype)
    read_low, read_high = view(file, first), view(file, first + 1)

    def read_pair(waves):
        low = read_low(waves)
        pair = np.empty(low.shape, dtype)
        words = pair.view(np.uint32)
        words[:, ::2], words[:, 1::2] = low, read_high(waves)
        return pair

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
    if dtype.itemsize == 2:
        if file == "v":
            return vector_writer(first, dtype, high or half or 0)
        put = scalar_writer(first)
        return lambda waves, values: put(waves, values.astype(dtype, copy=False).view(np.uint16))
    registers(text, file, dtype.itemsize // 4)
    if high:
        raise Unsupported(f"op_sel on {kind}")
    word_writer = vector_writer if file == "v" else scalar_writer
    if dtype.itemsize == 4:
        return word_writer(first, dtype)
    put_low, put_high = word_writer(first), word_writer(first + 1)

    def write_pair(waves, values):
        words = values.astype(dtype, order="C", copy=False).view(np.uint32)
        put_low(waves, words[:, ::2])
        put_high(waves, words[:, 1::2])

    return write_pair


@cache
def vector_writer(register, dtype=np.uint32, half=None):
    target = view("v", register, dtype, half)

    def write(waves, values):
        if waves.enabled is None:
            target(waves)[...] = values
        else:
            np.copyto(target(waves), values, "unsafe", waves.enabled)

    return write


def scalar_writer(register, dtype=np.uint32):
    target = view("s", register, dtype)

    def write(waves, values):
        target(waves)[...] = values
        if register == EXEC:
            waves.read_exec()

    return write


def mask_writer(target):
    put, read_exec = scalar_writer(target), view("s", EXEC)

    def write(waves, lanes):
        """Lanes that are off get a zero."""
        words = to_words(lanes)
        put(waves, words if waves.enabled is None else words & read_exec(waves))

    return write

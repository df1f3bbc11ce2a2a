"""VOP3P: arithmetic on pairs of 16-bit values, mixed-precision FMA, and dot products."""

from functools import partial

import numpy as np

from . import arithmetic as math
from .errors import Unsupported
from .operands import TYPES, reader, registers, vector_writer, writer

PAIRWISE = {
    "v_pk_add_f16": ("f16", 2, np.add),
    "v_pk_mul_f16": ("f16", 2, np.multiply),
    "v_pk_fma_f16": ("f16", 3, math.fused),
    "v_pk_min_f16": ("f16", 2, math.minimum),
    "v_pk_max_f16": ("f16", 2, math.maximum),
    "v_pk_min_num_f16": ("f16", 2, math.minimum_number),
    "v_pk_max_num_f16": ("f16", 2, math.maximum_number),
    "v_pk_mul_lo_u16": ("u16", 2, np.multiply),
    "v_pk_lshlrev_b16": ("u16", 2, lambda count, a: math.shift_left(a, count)),
    "v_pk_lshrrev_b16": ("u16", 2, lambda count, a: math.shift_right(a, count)),
    "v_pk_ashrrev_i16": ("i16", 2, lambda count, a: math.shift_right(a, count)),
}
for kind in ("u16", "i16"):
    PAIRWISE[f"v_pk_mad_{kind}"] = (kind, 3, lambda a, b, c: a * b + c)
    for name, function in {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}.items():
        PAIRWISE[f"v_pk_{name}_{kind}"] = (kind, 2, function)


def half_readers(instruction, sources, kind):
    """For the low result and then the high one, the readers of the halves that feed it."""
    sides = []
    for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        halves, signs = instruction.numbers(select, 3, default), instruction.numbers(negate, 3)
        texts = [f"neg({text})" if sign else text for text, sign in zip(sources, signs, strict=False)]
        sides.append([reader(text, kind, high) for text, high in zip(texts, halves, strict=False)])
    return sides


def pairwise(kind, count, function, instruction):
    target, *sources = instruction.expect(count + 1)
    low_readers, high_readers = half_readers(instruction, sources, kind)
    first = registers(target, "v", 1)
    write_low, write_high = (vector_writer(first, TYPES[kind], half) for half in (0, 1))

    def step(waves):
        low = function(*[read(waves) for read in low_readers])
        write_high(waves, function(*[read(waves) for read in high_readers]))
        write_low(waves, low)

    return step


def mixed_fma(kind, high, instruction):
    """op_sel_hi marks the inputs that are 16-bit, and op_sel picks their halves."""
    target, *sources = instruction.expect(4)
    choices = zip(sources, instruction.numbers("op_sel_hi", 3), instruction.numbers("op_sel", 3), strict=True)
    readers = [reader(text, "f16", half) if short else reader(text, "f32") for text, short, half in choices]
    write = writer(target, kind, high)
    return lambda waves: write(waves, math.fused(*[read(waves) for read in readers]).astype(np.float32))


def dot_of_halves(instruction):
    if instruction.name.endswith("acc_f32_f16"):
        instruction.operands.append(instruction.operands[0])
    target, *sources, addend = instruction.expect(4)
    # The listing gives a literal in hexadecimal. The guides disagree on an inline constant's upper half.
    if any(text[0] in "-123456789" or "." in text for text in sources):
        raise Unsupported("an inline constant as a pair of halves")
    sides, read, write = (
        half_readers(instruction, sources, "f16"),
        reader(addend, "f32"),
        writer(target, "f32"),
    )

    def step(waves):
        total = read(waves)
        for a, b in sides:
            total = math.fused(a(waves), b(waves), total)
        write(waves, total)

    return step


def dot_of_integers(bits, may_be_signed, instruction):
    """In the iu forms, neg_lo marks the inputs that are signed."""
    target, *sources, addend = instruction.expect(4)
    signs = instruction.numbers("neg_lo", 3) if may_be_signed else [0, 0]
    readers = [reader(text, "i32" if signed else "u32") for text, signed in zip(sources, signs, strict=False)]
    read_addend, write = reader(addend, "i32"), writer(target, "i32")

    def step(waves):
        (a, b), total = [read(waves) for read in readers], read_addend(waves)
        for above in range(0, 32, bits):
            total = total + (a << above >> 32 - bits).astype(np.int64) * (b << above >> 32 - bits)
        write(waves, total)

    return step


DECODERS = {
    **{name: partial(pairwise, *row) for name, row in PAIRWISE.items()},
    "v_fma_mix_f32": partial(mixed_fma, "f32", 0),
    "v_fma_mixlo_f16": partial(mixed_fma, "f16", 0),
    "v_fma_mixhi_f16": partial(mixed_fma, "f16", 1),
    "v_dot2_f32_f16": dot_of_halves,
    "v_dot2acc_f32_f16": dot_of_halves,
    "v_dot4_i32_iu8": partial(dot_of_integers, 8, True),
    "v_dot4_u32_u8": partial(dot_of_integers, 8, False),
    "v_dot8_i32_iu4": partial(dot_of_integers, 4, True),
    "v_dot8_u32_u4": partial(dot_of_integers, 4, False),
}

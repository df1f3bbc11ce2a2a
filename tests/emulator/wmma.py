"""The 16 x 16 x 16 matrix instructions: D = A B + C, whatever EXEC holds.

RDNA4's layouts are the tables of its guide's section 7.12.2. RDNA3's are those of AMD's matrix instruction
calculator. A lane holds part of a row of A, or of a column of B, C or D.
"""

from functools import cache, partial

import numpy as np

from .errors import Fault
from .operands import reader, registers
from .waves import EXEC

SIZE = 16
SUM_REGISTERS = 8
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)
# The bytes in an input element, and its value given its bits and whether integers are signed.
ELEMENTS = {
    "f16": (2, lambda bits, signed: HALVES.take(bits)),
    "bf16": (2, lambda bits, signed: (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)),
    "iu8": (1, lambda bits, signed: (bits.view(np.int8) if signed else bits).astype(np.float64)),
}


@cache
def input_layout(rdna4, element_bytes):
    """The register, lane and place within the word of A[i][k], which are also those of B[k][i]."""
    i, k = np.indices((SIZE, SIZE))
    per_word = 4 // element_bytes
    if not rdna4:
        return k // per_word, i, k % per_word
    if element_bytes == 2:
        return k // 8 * 2 + k // 2 % 2, k // 4 % 2 * SIZE + i, k % 2
    return k // 4 % 2, k // 8 * SIZE + i, k % 4


@cache
def sum_layout(rdna4):
    """The register and lane of C[i][j] and D[i][j]."""
    i, j = np.indices((SIZE, SIZE))
    return (i % 8, i // 8 * SIZE + j) if rdna4 else (i // 2, i % 2 * SIZE + j)


def words_of(waves, first, count):
    """[waves, registers, lanes]"""
    return np.ascontiguousarray(waves.vgprs[first : first + count, waves.running].transpose(1, 0, 2))


def input_reader(text, rdna4, element, signed):
    element_bytes, value = ELEMENTS[element]
    count = element_bytes * (2 if rdna4 else 4)
    first = registers(text, "v", count)
    places = np.ravel_multi_index(input_layout(rdna4, element_bytes), (count, 2 * SIZE, 4 // element_bytes))

    def read(waves):
        words = words_of(waves, first, count)
        if not rdna4:
            differs = words[..., :SIZE] != words[..., SIZE:]
            if np.count_nonzero(differs) and waves.scalar(EXEC)[differs.any(axis=(1, 2))].any():
                raise Fault(f"RDNA3 needs lanes 16 to 31 of {text} to repeat lanes 0 to 15")
        return value(words.reshape(len(words), -1).view(f"u{element_bytes}").take(places, axis=1), signed)

    return read


def sum_reader(text, kind, dtype, places):
    if not text.startswith("v"):
        return reader(text, kind)
    first = registers(text, "v", SUM_REGISTERS)
    return lambda waves: (
        words_of(waves, first, SUM_REGISTERS).reshape(-1, SIZE * SIZE).view(dtype).take(places, 1)
    )


def multiply(kind, element, rdna4, instruction):
    """Sums are rounded once. The guides do not give a card's order of summation."""
    target, a, b, c = instruction.expect(4)
    signed = instruction.numbers("neg_lo", 3) if element == "iu8" else [0, 0]
    dtype = np.float32 if kind == "f32" else np.int32
    places = np.ravel_multi_index(sum_layout(rdna4), (SUM_REGISTERS, 2 * SIZE))
    elements = np.argsort(places.ravel()).reshape(SUM_REGISTERS, 2 * SIZE)
    read_a, read_b = input_reader(a, rdna4, element, signed[0]), input_reader(b, rdna4, element, signed[1])
    read_c, first = sum_reader(c, kind, dtype, places), registers(target, "v", SUM_REGISTERS)

    def step(waves):
        waves.write_back()
        d = read_a(waves) @ read_b(waves).transpose(0, 2, 1) + read_c(waves)
        d = (d if kind == "f32" else d.astype(np.int64)).astype(dtype).view(np.uint32)
        words = d.reshape(len(d), -1).take(elements, axis=1)
        waves.write_back()
        waves.vgprs[first : first + SUM_REGISTERS, waves.running] = words.transpose(1, 0, 2)

    return step


def decoders(rdna4):
    forms = [("f32", "f16"), ("f32", "bf16"), ("i32", "iu8")]
    return {
        f"v_wmma_{kind}_16x16x16_{element}": partial(multiply, kind, element, rdna4)
        for kind, element in forms
    }

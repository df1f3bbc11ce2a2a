"""The emulator against the compiler: C expressions, compiled for each chip, must give NumPy's values.

This reaches instructions that the kernels do not use, with expected values that owe nothing to its tables.
"""

import struct

import numpy as np
import pytest

from scripts.build_kernels import amd_job
from tests.emulator.code_object import CodeObject
from tests.emulator.memory import GlobalMemory
from tests.emulator.program import Program
from tests.emulator.scheduler import launch
from tests.emulator.stand_in import ROOT
from tests.support.systems import unless_windows

pytestmark = unless_windows("cannot run the emulator")

COUNT = 256
INTEGERS = [
    "a + b - c", "a * b + c", "a & b | ~a & c", "(a ^ b) + c", "a | b | c", "~(a ^ b)", "a < b", "a >= c",
    "a >> (b & 15)", "(a << (b & 7)) + c", "(a >> 3 & 31) - (b >> 9 & 7)", "(a & 0xfff) * (b & 0xfff) + c",
    "min(a, b)", "max(a, max(b, c))", "max(min(a, b), min(max(a, b), c))", "a - min(a, b)", "a * 3 + 1000",
]  # fmt: skip
UNSIGNED = ["a / (b | 1)", "a % (b >> 9 | 1)", "a / 7"]
FLOATS = [
    "a + b", "a - b * c", "a / b", "-a * abs(b)", "min(a, b)", "max(a, max(b, c))", "a < b", "a != c",
    "min(max(a, T(0)), T(1))", "a * T(0.5) + T(3)", "floor(a)", "rint(a * b)", "copysign(a, b)",
]  # fmt: skip
TYPES = {
    "u32": (np.uint32, INTEGERS + UNSIGNED),
    "int": (np.int32, INTEGERS),
    "u64": (np.uint64, INTEGERS),
    "i64": (np.int64, INTEGERS),
    "u16": (np.uint16, INTEGERS),
    "short": (np.int16, INTEGERS),
    "u8": (np.uint8, ["a + b - c", "a * b + c", "min(a, b)", "a >> (b & 7)"]),
    "float": (np.float32, FLOATS),
    "half": (np.float16, [text for text in FLOATS if "/" not in text]),
}
FUNCTIONS = {
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "floor": np.floor,
    "rint": np.rint,
    "copysign": np.copysign,
}
PRELUDE = """
#include "{root}/kernels/gpu/portability.h"
typedef unsigned short u16;
#define abs __builtin_elementwise_abs
#define floor __builtin_elementwise_floor
#define rint __builtin_elementwise_rint
#define copysign __builtin_elementwise_copysign
#pragma clang diagnostic ignored "-Wparentheses"
"""
# An index that is the same in all lanes sends the work to the scalar unit.
KERNEL = """
KERNEL(32) {unit}_{kind}(const {kind}* __restrict in, {kind}* __restrict out) {{
  using T = {kind};
  int i = {index};
  T a = in[i], b = in[i + {count}], c = in[i + 2 * {count}];
  {stores}
}}
"""
UNITS = {"vector": ("block_x() * 32 + thread_index()", COUNT // 32), "scalar": ("block_x()", COUNT)}


def source():
    text = PRELUDE.format(root=ROOT)
    for kind, (_, expressions) in TYPES.items():
        stores = "".join(f"out[i + {row * COUNT}] = {text};\n" for row, text in enumerate(expressions))
        for unit, (index, _) in UNITS.items():
            text += KERNEL.format(unit=unit, kind=kind, index=index, count=COUNT, stores=stores)
    return text


@pytest.fixture(scope="module", params=["gfx1100", "gfx1151", "gfx1201"])
def compiled(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expressions")
    (folder / "probe.hip").write_text(source())
    amd_job(folder / "probe.hip", request.param, folder).run()
    product = folder / request.param / "probe.hsaco"
    return CodeObject(product.read_bytes()), product.with_suffix(".s").read_text()


def inputs(dtype):
    """Signed values stay small enough that C does not overflow; unsigned ones wrap."""
    random = np.random.default_rng(0)
    if np.issubdtype(dtype, np.floating):
        return (3 * random.standard_normal((3, COUNT))).astype(dtype)
    limits = np.iinfo(dtype)
    high = 1 << limits.bits // 2 - 1 if limits.min else limits.max
    values = random.integers(-high if limits.min else 0, high, (3, COUNT), dtype)
    values[:, :27] = np.array([0, 1, high], dtype)[np.indices((3, 3, 3)).reshape(3, -1)]
    return values


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("kind", TYPES)
def test_compiled_code_computes_what_its_source_says(compiled, kind, unit):
    (code, listing), (dtype, expressions) = compiled, TYPES[kind]
    values, memory = inputs(dtype), GlobalMemory()
    given, results = memory.place(values.tobytes()), memory.allocate(len(expressions) * values[0].nbytes)
    program = Program(code.kernels[f"{unit}_{kind}"], code.target, listing)
    launch(
        program,
        (UNITS[unit][1], 1, 1),
        (32, 1, 1),
        struct.pack("<QQ", given.address, results.address),
        memory,
    )

    names = {**FUNCTIONS, **dict(zip("abc", values, strict=True)), "T": dtype}
    for text, found in zip(expressions, results.bytes.view(dtype).reshape(-1, COUNT), strict=True):
        np.testing.assert_array_equal(
            found, eval(text.replace("/", "//") if kind[0] == "u" else text, names), text
        )

"""The vector ALU. Where RDNA4 renamed an instruction, both names are given."""

import numpy as np

from . import arithmetic as math
from .alu import OPERATIONS, define
from .operands import TYPES
from .waves import LANES

TRANSCENDENTALS = {
    "exp": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda a: 1 / np.sqrt(a),
}
DUAL = (
    "mov_b32 and_b32 lshlrev_b32 add_nc_u32 add_f32 sub_f32 subrev_f32 mul_f32 fmac_f32 fmaak_f32 fmamk_f32"
)
DUAL += " min_f32 max_f32 min_num_f32 max_num_f32"


def reverse(function):
    return lambda a, b, *rest: function(b, a, *rest)


def choose(a, b, mask):
    return np.where(mask, b, a)


def low24(a):
    return a << 8 >> 8


def permute_bytes(high, low, selectors):
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of an odd byte, 12 is 0x00 and the rest 0xff."""
    picks = selectors.item(0).to_bytes(4, "little")
    if not {8, 9, 10, 11} & {*picks} and selectors.tobytes() == picks * selectors.size:
        result = np.empty(np.broadcast(high, low, selectors).shape, np.uint32)
        target, sources = result.view(np.uint8), [np.atleast_2d(word).view(np.uint8) for word in (low, high)]
        for i, pick in enumerate(picks):
            target[:, i::4] = sources[pick // 4][:, pick % 4 :: 4] if pick < 8 else 255 * (pick > 12)
        return result
    both, result = high.astype(np.uint64) << 32 | low, 0
    for shift in range(0, 32, 8):
        pick = selectors >> shift & 255
        sign = np.where(pick < 12, both >> pick % 4 * 16 + 15 & 1, pick > 12)
        byte = np.where(pick < 8, both >> pick % 8 * 8 & 255, sign * 255)
        result = result | byte << shift
    return result


def align(high, low, bits):
    return (high.astype(np.uint64) << 32 | low) >> (bits & 31)


def wide_multiply_add(a, b, c):
    """The second result is bit 64 of the exact sum."""
    product = math.wide_product(a, b)
    total = product + c
    if total.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def in_class(a, classes):
    """Bits 0 and 1 are the signalling and quiet NaNs; 2 to 9 run from -infinity to +infinity."""
    limits, size = np.finfo(a.dtype), np.abs(a)
    rank = (size > 0).astype(np.int32) + (size >= limits.tiny) + np.isinf(a)
    quiet = a.view(f"u{a.itemsize}") >> limits.nmant - 1 & 1
    return classes >> np.where(a != a, quiet, np.where(np.signbit(a), 5 - rank, 6 + rank)) & 1 == 1


def define_comparison(name, inputs, function):
    define(f"v_cmp_{name}", f"mask = {inputs}", function)
    define(f"v_cmpx_{name}", f"mask@exec_lo = {inputs}", function)


def define_extremes(kind, suffix, low, high):
    def median(a, b, c):
        """The first input that equals the largest is left out, which decides between -0 and +0."""
        top = high(high(a, b), c)
        middle = np.where(top == a, high(b, c), np.where(top == b, high(a, c), high(a, b)))
        return np.where((a != a) | (b != b) | (c != c), low(low(a, b), c), middle)

    binary, ternary = f"{kind} = {kind} {kind}", f"{kind} = {kind} {kind} {kind}"
    define(f"v_min_{suffix}", binary, low)
    define(f"v_max_{suffix}", binary, high)
    define(f"v_min3_{suffix}", ternary, lambda a, b, c: low(low(a, b), c))
    define(f"v_max3_{suffix}", ternary, lambda a, b, c: high(high(a, b), c))
    define(f"v_minmax_{suffix}", ternary, lambda a, b, c: high(low(a, b), c))
    define(f"v_maxmin_{suffix}", ternary, lambda a, b, c: low(high(a, b), c))
    define(f"v_med3_{suffix}", ternary, median)


# Bits.
for kind in ("b16", "b32"):
    define(f"v_mov_{kind}", f"{kind} = {kind}", math.same)
    define(f"v_not_{kind}", f"{kind} = {kind}", np.invert)
    define(f"v_and_{kind}", f"{kind} = {kind} {kind}", np.bitwise_and)
    define(f"v_or_{kind}", f"{kind} = {kind} {kind}", np.bitwise_or)
    define(f"v_xor_{kind}", f"{kind} = {kind} {kind}", np.bitwise_xor)
    define(f"v_cndmask_{kind}", f"{kind} = {kind} {kind} mask", choose)

for bits, count in ((16, "u16"), (32, "u32"), (64, "u32")):
    define(f"v_lshlrev_b{bits}", f"u{bits} = {count} u{bits}", reverse(math.shift_left))
    define(f"v_lshrrev_b{bits}", f"u{bits} = {count} u{bits}", reverse(math.shift_right))
    define(f"v_ashrrev_i{bits}", f"i{bits} = {count} i{bits}", reverse(math.shift_right))

THREE_WORDS = "u32 = u32 u32 u32"
define("v_or3_b32", THREE_WORDS, lambda a, b, c: a | b | c)
define("v_xor3_b32", THREE_WORDS, lambda a, b, c: a ^ b ^ c)
define("v_and_or_b32", THREE_WORDS, lambda a, b, c: a & b | c)
define("v_lshl_or_b32", THREE_WORDS, lambda a, b, c: math.shift_left(a, b) | c)
define("v_bfi_b32", THREE_WORDS, lambda a, b, c: a & b | ~a & c)
define("v_perm_b32", THREE_WORDS, permute_bytes)
define("v_alignbit_b32", "u32 = u32 u32 u16", align)
define("v_alignbyte_b32", "u32 = u32 u32 u16", lambda a, b, c: align(a, b, c * 8))
define("v_xnor_b32", "u32 = u32 u32", lambda a, b: ~(a ^ b))
define("v_bfm_b32", "u32 = u32 u32", math.bit_mask)
define("v_bfrev_b32", "u32 = u32", math.reverse_bits)
define("v_bcnt_u32_b32", "u32 = u32 u32", lambda a, b: np.bitwise_count(a) + b)
define("v_mbcnt_lo_u32_b32", "u32 = u32 u32", lambda a, b: np.bitwise_count(a & (1 << LANES) - 1) + b)
define("v_mbcnt_hi_u32_b32", "u32 = u32 u32", lambda a, b: b)
define("v_clz_i32_u32", "i32 = u32", math.leading_zeros)
define("v_ctz_i32_b32", "i32 = u32", math.trailing_zeros)
define("v_cls_i32", "i32 = i32", math.leading_signs)
define("v_swap_b32", "u32 u32 = u32@0 u32@1", lambda a, b: (b.copy(), a.copy()))
define("v_swap_b16", "u16 u16 = u16@0 u16@1", lambda a, b: (b.copy(), a.copy()))

# Integers.
for kind in ("u16", "i16", "u32", "i32"):
    define(f"v_add_nc_{kind}", f"{kind} = {kind} {kind}", np.add, saturates=True)
    define(f"v_sub_nc_{kind}", f"{kind} = {kind} {kind}", np.subtract, saturates=True)
    define_extremes(kind, kind, np.minimum, np.maximum)

for sign in "ui":
    short, word, long = f"{sign}16", f"{sign}32", f"{sign}64"
    binary = f"{word} = {word} {word}"
    define(f"v_bfe_{word}", f"{word} = {word} u32 u32", lambda a, b, c: math.bit_field(a, b, c & 31))
    define(f"v_mul_hi_{word}", binary, math.high_product)
    define(f"v_mul_{word}_{sign}24", binary, lambda a, b: low24(a) * low24(b))
    define(f"v_mul_hi_{word}_{sign}24", binary, lambda a, b: math.high_product(low24(a), low24(b)))
    define(f"v_mad_{word}_{sign}24", f"{binary} {word}", lambda a, b, c: low24(a) * low24(b) + c)
    define(f"v_mad_{short}", f"{short} = {short} {short} {short}", lambda a, b, c: a * b + c, saturates=True)
    define(
        f"v_mad_{word}_{short}",
        f"{word} = {short} {short} {word}",
        lambda a, b, c: math.wide_product(a, b) + c,
    )
    define(
        f"v_mad_{long}_{word} v_mad_co_{long}_{word}",
        f"{long} mask = {word} {word} {long}",
        wide_multiply_add,
    )
    define(f"v_cvt_{word}_{short}", f"{word} = {short}", math.same)
    define(f"v_cvt_f32_{word}", f"f32 = {word}", math.same)
    define(f"v_cvt_f16_{short}", f"f16 = {short}", math.same)
    define(f"v_cvt_{word}_f32", f"{word} = f32", math.to_integer(TYPES[word]))
    define(f"v_cvt_{short}_f16", f"{short} = f16", math.to_integer(TYPES[short]))
    for kind in (short, word, long):
        for name, function in math.INTEGER_COMPARISONS.items():
            define_comparison(f"{name}_{kind}", f"{kind} {kind}", function)

for name, function in {
    "add": math.add_with_carry,
    "sub": math.subtract_with_borrow,
    "subrev": reverse(math.subtract_with_borrow),
}.items():
    define(f"v_{name}_co_u32", "u32 mask = u32 u32", function)
    define(f"v_{name}_co_ci_u32", "u32 mask = u32 u32 mask", function)

define("v_subrev_nc_u32", "u32 = u32 u32", reverse(np.subtract), saturates=True)
define("v_mul_lo_u16", "u16 = u16 u16", np.multiply)
define("v_mul_lo_u32", "u32 = u32 u32", np.multiply)
define("v_add3_u32", THREE_WORDS, lambda a, b, c: a + b + c)
define("v_xad_u32", THREE_WORDS, lambda a, b, c: (a ^ b) + c)
define("v_sad_u32", THREE_WORDS, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)
define("v_lshl_add_u32", THREE_WORDS, lambda a, b, c: math.shift_left(a, b) + c)
define("v_add_lshl_u32", THREE_WORDS, lambda a, b, c: math.shift_left(a + b, c))

# Floats.
for kind in ("f16", "f32"):
    unary, binary = f"{kind} = {kind}", f"{kind} = {kind} {kind}"
    define(f"v_add_{kind}", binary, np.add)
    define(f"v_sub_{kind}", binary, np.subtract)
    define(f"v_subrev_{kind}", binary, reverse(np.subtract))
    define(f"v_mul_{kind}", binary, np.multiply)
    define(f"v_fma_{kind} v_fmaak_{kind} v_fmamk_{kind}", f"{binary} {kind}", math.fused)
    define(f"v_fmac_{kind}", f"{binary} {kind}@0", math.fused)
    define(f"v_ldexp_{kind}", f"{unary} i{kind[1:]}", np.ldexp)
    define_extremes(kind, kind, math.minimum, math.maximum)
    define_extremes(kind, f"num_{kind}", math.minimum_number, math.maximum_number)
    define_comparison(f"class_{kind}", f"{kind} u{kind[1:]}", in_class)
    for name, function in math.FLOAT_COMPARISONS.items():
        define_comparison(f"{name}_{kind}", f"{kind} {kind}", function)
    for name, function in math.ROUNDINGS.items():
        define(f"v_{name}_{kind}", unary, function)
    for name, function in TRANSCENDENTALS.items():
        define(f"v_{name}_{kind} v_s_{name}_{kind}", unary, math.transcendental(function))

for byte in range(4):
    define(f"v_cvt_f32_ubyte{byte}", "f32 = u32", lambda a, shift=8 * byte: a >> shift & 255)

define("v_rcp_iflag_f32", "f32 = f32", math.transcendental(np.reciprocal))
define("v_cvt_f16_f32", "f16 = f32", math.quieted)
define("v_cvt_f32_f16", "f32 = f16", math.quieted)
define("v_pack_b32_f16", "b32 = f16 f16", math.join_halves)
define(
    "v_cvt_pk_rtz_f16_f32", "b32 = f32 f32", lambda *pair: math.join_halves(*map(math.half_toward_zero, pair))
)

# The compiler uses these three only as one sequence that divides with correct rounding. It is modelled as
# a whole: nothing is scaled, and the last step divides.
define("v_div_scale_f32", "f32 mask = f32 f32 f32", lambda a, b, c: (a, np.zeros(a.shape, bool)))
define("v_div_fmas_f32", "f32 = f32 f32 f32", math.fused)
define("v_div_fixup_f32", "f32 = f32 f32 f32", lambda estimate, divisor, dividend: dividend / divisor)

# The halves of a VOPD pair.
define("v_dual_cndmask_b32", "b32 = b32 b32 mask@vcc_lo", choose)
OPERATIONS.update({f"v_dual_{name}": OPERATIONS[f"v_{name}"] for name in DUAL.split()})

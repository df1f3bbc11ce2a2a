"""The scalar ALU. Where RDNA4 renamed an instruction, both names are given."""

import numpy as np

from . import arithmetic as math
from .alu import define

LOGIC = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
}


def define_nonzero(names, signature, function):
    """SCC says whether the result is not zero."""

    def compute(*values):
        result = function(*values)
        return result, result != 0

    define(names, signature.replace("=", "bit@scc ="), compute)


def overflowing(function):
    def compute(a, b):
        exact = function(a.astype(np.int64), b)
        return exact, exact != exact.astype(np.int32)

    return compute


def saving_exec(function):
    def compute(a, old):
        new = function(a, old)
        return old, new, new != 0

    return compute


def shifted_add(count):
    def compute(a, b):
        total = (a.astype(np.uint64) << count) + b
        return total, total >> 32 != 0

    return compute


for bits in ("b32", "b64"):
    define(f"s_mov_{bits}", f"{bits} = {bits}", math.same)
    define(f"s_cselect_{bits}", f"{bits} = {bits} {bits} bit@scc", lambda a, b, scc: np.where(scc, a, b))
    define(f"s_bitcmp0_{bits}", f"bit@scc = {bits} u32", lambda a, bit: ~math.shift_right(a, bit) & 1)
    define(f"s_bitcmp1_{bits}", f"bit@scc = {bits} u32", lambda a, bit: math.shift_right(a, bit) & 1)
    define(f"s_ctz_i32_{bits}", f"i32 = {bits}", math.trailing_zeros)
    define_nonzero(f"s_bcnt1_i32_{bits}", f"i32 = {bits}", np.bitwise_count)
    define_nonzero(f"s_not_{bits}", f"{bits} = {bits}", np.invert)
    define_nonzero(f"s_lshl_{bits}", f"{bits} = {bits} u32", math.shift_left)
    define_nonzero(f"s_lshr_{bits}", f"{bits} = {bits} u32", math.shift_right)
    define_nonzero(f"s_ashr_i{bits[1:]}", f"i{bits[1:]} = i{bits[1:]} u32", math.shift_right)
    for name, function in LOGIC.items():
        define_nonzero(f"s_{name}_{bits}", f"{bits} = {bits} {bits}", function)

for name, function in LOGIC.items():
    define(f"s_{name}_saveexec_b32", "b32 b32@exec_lo bit@scc = b32 b32@exec_lo", saving_exec(function))

for kind in ("i32", "u32"):
    define(f"s_min_{kind}", f"{kind} bit@scc = {kind} {kind}", lambda a, b: (np.minimum(a, b), a < b))
    define(f"s_max_{kind}", f"{kind} bit@scc = {kind} {kind}", lambda a, b: (np.maximum(a, b), a >= b))
    define(f"s_mul_hi_{kind}", f"{kind} = {kind} {kind}", math.high_product)
    define_nonzero(f"s_bfe_{kind}", f"{kind} = {kind} u32", lambda a, b: math.bit_field(a, b, b >> 16 & 127))
    define(f"s_cvt_f32_{kind}", f"f32 = {kind}", math.same)
    define(f"s_cvt_{kind}_f32", f"{kind} = f32", math.to_integer(f"{kind[0]}4"))
    for name, function in math.INTEGER_COMPARISONS.items():
        define(f"s_cmp_{name}_{kind}", f"bit@scc = {kind} {kind}", function)
        define(f"s_cmpk_{name}_{kind}", f"bit@scc = {kind} {kind[0]}16", function)

for count in range(1, 5):
    define(f"s_lshl{count}_add_u32", "u32 bit@scc = u32 u32", shifted_add(count))

define("s_add_u32 s_add_co_u32", "u32 bit@scc = u32 u32", math.add_with_carry)
define("s_sub_u32 s_sub_co_u32", "u32 bit@scc = u32 u32", math.subtract_with_borrow)
define("s_addc_u32 s_add_co_ci_u32", "u32 bit@scc = u32 u32 bit@scc", math.add_with_carry)
define("s_subb_u32 s_sub_co_ci_u32", "u32 bit@scc = u32 u32 bit@scc", math.subtract_with_borrow)
define("s_add_i32 s_add_co_i32", "i32 bit@scc = i32 i32", overflowing(np.add))
define("s_sub_i32 s_sub_co_i32", "i32 bit@scc = i32 i32", overflowing(np.subtract))
define("s_addk_i32 s_addk_co_i32", "i32 bit@scc = i32@0 i16", overflowing(np.add))
define("s_add_nc_u64", "u64 = u64 u64", np.add)
define("s_sub_nc_u64", "u64 = u64 u64", np.subtract)
define("s_mul_u64", "u64 = u64 u64", np.multiply)
define("s_mul_i32", "i32 = i32 i32", np.multiply)
define("s_mulk_i32", "i32 = i32@0 i16", np.multiply)
define("s_movk_i32", "i32 = i16", math.same)
define("s_cmov_b32", "b32 = b32 b32@0 bit@scc", lambda a, old, scc: np.where(scc, a, old))
define("s_cmp_eq_u64", "bit@scc = u64 u64", np.equal)
define("s_cmp_lg_u64", "bit@scc = u64 u64", np.not_equal)
define_nonzero("s_abs_i32", "i32 = i32", np.abs)

define("s_sext_i32_i8", "i32 = i32", lambda a: a.astype(np.int8))
define("s_sext_i32_i16", "i32 = i32", lambda a: a.astype(np.int16))
define("s_brev_b32", "b32 = b32", math.reverse_bits)
define("s_bfm_b32", "b32 = u32 u32", math.bit_mask)
define("s_clz_i32_u32", "i32 = u32", math.leading_zeros)
define("s_cls_i32", "i32 = i32", math.leading_signs)
define("s_bitset0_b32", "b32 = u32 b32@0", lambda bit, old: old & ~(1 << (bit & 31)))
define("s_bitset1_b32", "b32 = u32 b32@0", lambda bit, old: old | 1 << (bit & 31))
define("s_pack_ll_b32_b16", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b << 16)
define("s_pack_lh_b32_b16", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
define("s_pack_hl_b32_b16", "b32 = b32 b32", lambda a, b: a >> 16 | b << 16)
define("s_pack_hh_b32_b16", "b32 = b32 b32", lambda a, b: a >> 16 | b & 0xFFFF0000)

for kind in ("f16", "f32"):
    binary = f"{kind} = {kind} {kind}"
    define(f"s_add_{kind}", binary, np.add)
    define(f"s_sub_{kind}", binary, np.subtract)
    define(f"s_mul_{kind}", binary, np.multiply)
    define(f"s_min_{kind}", binary, math.minimum)
    define(f"s_max_{kind}", binary, math.maximum)
    define(f"s_min_num_{kind}", binary, math.minimum_number)
    define(f"s_max_num_{kind}", binary, math.maximum_number)
    define(f"s_fmac_{kind}", f"{binary} {kind}@0", math.fused)
    for name, function in math.ROUNDINGS.items():
        define(f"s_{name}_{kind}", f"{kind} = {kind}", function)
    for name, function in math.FLOAT_COMPARISONS.items():
        define(f"s_cmp_{name}_{kind}", f"bit@scc = {kind} {kind}", function)

define("s_fmaak_f32 s_fmamk_f32", "f32 = f32 f32 f32", math.fused)
define("s_cvt_f16_f32", "f16 = f32", math.quieted)
define("s_cvt_f32_f16", "f32 = f16", math.quieted)
define("s_cvt_hi_f32_f16", "f32 = b32", lambda a: math.quieted((a >> 16).astype(np.uint16).view(np.float16)))

"""Operations that the scalar, vector and packed units share."""

import numpy as np

COMPARISONS = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
INTEGER_COMPARISONS = {**COMPARISONS, "ne": np.not_equal, "lg": np.not_equal}
ORDERED_COMPARISONS = {**COMPARISONS, "lg": lambda a, b: (a < b) | (a > b)}
FLOAT_COMPARISONS = {
    **ORDERED_COMPARISONS,
    **{f"n{name}": lambda a, b, holds=holds: ~holds(a, b) for name, holds in ORDERED_COMPARISONS.items()},
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}
TINY = np.finfo(np.float32).tiny
# In a double's bits: those past a single's last place, and half of that place.
BELOW_A_SINGLE, HALF_A_SINGLE = np.array((1 << 29) - 1, np.uint64), np.array(1 << 28, np.uint64)


def same(a):
    return a


def shift_count(a, count):
    if not count.ndim:
        return int(count) % (8 * a.itemsize)
    return (count & 8 * a.itemsize - 1).astype(a.dtype, copy=False)


def shift_left(a, count):
    return a << shift_count(a, count)


def shift_right(a, count):
    """Arithmetic if `a` is signed."""
    return a >> shift_count(a, count)


def bit_field(a, offset, size):
    """Sign-extended if `a` is signed."""
    if not (offset.ndim or size.ndim) and size and (end := int(offset) % 32 + int(size)) <= 32:
        return a << 32 - end >> 32 - int(size)
    size = np.minimum(size, 32).astype(np.int64)
    field = shift_right(a, offset).astype(np.int64) & (1 << size) - 1
    sign = 1 << size >> 1 if a.dtype.kind == "i" else 0
    return (field ^ sign) - sign


def bit_mask(size, offset):
    return ((1 << (size & 31)) - 1) << (offset & 31)


def reverse_bits(a):
    bits = np.unpackbits(a.byteswap().view(np.uint8))
    return np.packbits(bits, bitorder="little").view(np.uint32).reshape(a.shape)


def leading_zeros(a):
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(np.float64))[1])


def leading_signs(a):
    return leading_zeros(a ^ a >> 31)


def trailing_zeros(a):
    return np.where(a == 0, -1, np.bitwise_count(~a & a - 1).astype(np.int32))


def wide_product(a, b):
    return a.astype(f"{a.dtype.kind}8") * b


def high_product(a, b):
    return wide_product(a, b) >> 32


def add_with_carry(a, b, carry=None):
    total = a + b
    if carry is None:
        return total, total < a
    return total + carry, (total < a) | (total + carry < total)


def subtract_with_borrow(a, b, borrow=0):
    difference = a.astype(np.int64) - b - borrow
    return difference, difference < 0


def fused(a, b, c):
    """A double that rounds to the narrower type as the exact result would, denormal singles aside.

    The product is exact. If the sum's own rounding lands midway between two singles, it is moved back off.
    """
    product = a.astype(np.float64) * b
    total = product + c
    is_midway = total.view(np.uint64) & BELOW_A_SINGLE == HALF_A_SINGLE
    if np.count_nonzero(is_midway):
        midway = np.flatnonzero(is_midway)
        product, c, rounded = (
            (x if x.shape == total.shape else np.broadcast_to(x, total.shape)).take(midway)
            for x in (product, c, total)
        )
        added = rounded - product
        lost = (product - (rounded - added)) + (c - added)
        if np.count_nonzero(lost):
            total.put(midway, np.where(lost == 0, rounded, np.nextafter(rounded, lost * np.inf)))
    return total


def quieted(a):
    """Sets the quiet bit of each NaN."""
    if not np.count_nonzero(nan := a != a):
        return a
    bits = a.view(f"u{a.itemsize}")
    return np.where(nan, bits | 1 << np.finfo(a.dtype).nmant - 1, bits).view(a.dtype)


def signalling(a):
    return quieted(a).view(f"u{a.itemsize}") != a.view(f"u{a.itemsize}")


def minimum_number(a, b):
    """RDNA4's: any NaN loses to a number, and -0 is below +0."""
    return quieted(np.where((a < b) | (b != b) | (a == b) & np.signbit(a), a, b))


def maximum_number(a, b):
    return quieted(np.where((a > b) | (b != b) | (a == b) & np.signbit(b), a, b))


def unless_signalling(function):
    """RDNA3 in IEEE mode: a signalling NaN wins, and comes out quiet."""
    return lambda a, b: quieted(np.where(signalling(a), a, np.where(signalling(b), b, function(a, b))))


minimum, maximum = unless_signalling(minimum_number), unless_signalling(maximum_number)


def to_integer(dtype):
    """Truncates and saturates; a NaN gives 0."""
    limits = np.iinfo(dtype)
    return lambda a: np.where(a != a, 0, a.astype(np.float64).clip(limits.min, limits.max)).astype(dtype)


def flushed(a):
    return np.where(np.abs(a) < TINY, a * 0, a)


def transcendental(function):
    """In single precision these flush denormals whatever the mode. A card may differ by one ulp."""

    def compute(a):
        if a.dtype == np.float16:
            return function(a.astype(np.float64))
        return flushed(function(flushed(a).astype(np.float64)))

    return compute


def half_toward_zero(a):
    nearest = a.astype(np.float16)
    return nearest.view(np.uint16) - (np.abs(nearest) > np.abs(a))


def join_halves(low, high):
    return low.view(np.uint16) | high.view(np.uint16).astype(np.uint32) << 16

// The float formats, seen as blocks of one group so that they tile like the quantised ones. Each gives eight
// `values` from weight `at` on.
#pragma once

#include "block.h"

template <int ELEMENT_BYTES>
struct FloatFormat {
  using Edge = unsigned short;
  static constexpr int WEIGHTS = GROUP, BYTES = GROUP * ELEMENT_BYTES, BODY_AT = 0, BODY_BYTES = BYTES,
                       CODE_BITS = 0;
  static constexpr bool QUANTIZED = false, TUNED = true;
};

struct F32 : FloatFormat<4> {
  static INLINE float8 values(auto block, u32 at) { return bits<float8>(block.template cells<4>(4 * at)); }
};

struct F16 : FloatFormat<2> {
  static INLINE float8 values(auto block, u32 at) {
    return __builtin_convertvector(bits<half8>(block.template cells<2>(2 * at)), float8);
  }
};

struct BF16 : FloatFormat<2> {
  static INLINE float8 values(auto block, u32 at) {
    auto high_bits = bits<Vector<unsigned short, 8>>(block.template cells<2>(2 * at));
    return bits<float8>(__builtin_convertvector(high_bits, Words<8>) << 16);
  }
};

// A sign, four exponent bits and three more. Placed in a half, they give the value over 256.
struct F8_E4M3 : FloatFormat<1> {
  static INLINE float8 values(auto block, u32 at) {
    constexpr u32 NOT_A_NUMBER = 127;
    auto bytes = __builtin_convertvector(bits<Vector<u8, 8>>(block.cell(at)), Words<8>),
         magnitudes = bytes & 127;
    auto halves = (bytes & 128) << 8 | magnitudes << 7 | (magnitudes + 1) / (NOT_A_NUMBER + 1) << 14;
    return low_half(halves) * 256;
  }
};

// Q2_K: for each 16 weights a byte with a scale and a minimum; then two runs of 32 bytes, each with four
// groups of two bits; then a half factor for the scales and one for the minima.
#pragma once

#include "block.h"

struct Q2_K : QuantizedFormat<256, 84, 16, 64, u32> {
  static constexpr int SPAN = 16, MIDDLE = 1;
  static constexpr bool HAS_OFFSET = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    return fields(block, 16 + group / 4 * 32 + at, group % 4 * 2, 2);
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    return half_at(block, 80) * as_float(bits_at(block, 2 * group + at / 16) & 15);
  }

  static INLINE auto offset(auto block, u32 group, u32 at) {
    return -half_at(block, 82) * as_float(bits_at(block, 2 * group + at / 16) >> 4 & 15);
  }
};

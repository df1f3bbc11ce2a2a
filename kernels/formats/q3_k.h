// Q3_K: 32 bytes with each group's third bits; the low two bits as in Q2_K; the low nibbles and then the high
// bits of sixteen 6-bit scales; and their half factor.
#pragma once

#include "block.h"

struct Q3_K : QuantizedFormat<256, 110, 0, 96> {
  static constexpr int ZERO = 4, SPAN = 16;
  static constexpr bool TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    return fields(block, 32 + group / 4 * 32 + at, group % 4 * 2, 2) | fields(block, at, group, 1) << 2;
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    u32 span = 2 * group + at / 16;
    auto low = bits_at(block, 96 + span % 8) >> span / 8 * 4 & 15;
    auto high = bits_at(block, 104 + span % 4) >> span / 4 * 2 & 3;
    return half_at(block, 108) * as_float((low | high << 4) - 32);
  }
};

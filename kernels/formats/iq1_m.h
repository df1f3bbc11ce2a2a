// IQ1_M: a grid point for each eight weights; for each, its top three bits and the sign of its shift; then
// four units, each with four 3-bit scales of 16 weights and a quarter of the half factor.
#pragma once

#include "ternary_grid.h"

struct IQ1_M : QuantizedFormat<256, 56, 0, 0, u32> {
  static constexpr int ZERO = TERNARY_ZERO, SPAN = 16;
  static constexpr bool TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto high = bits_at(block, 32 + 2 * group) >> at / 2;
    return shifted_point(block, (block.edge(4 * group) >> at & 255) | (high & 7) << 8, high >> 3 & 1);
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    auto quarters = (block.edge(48) >> 12 & 0xf000f) | (block.edge(52) >> 4 & 0xf000f00);
    auto own = bits_at(block, 48 + group / 2 * 2) >> (group % 2 * 6 + at / 16 * 3);
    return low_half(quarters | quarters >> 12) * 0.125f * as_float((own << 1 & 14) | 1);
  }
};

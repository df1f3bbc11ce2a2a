// IQ3_S: a half factor; a grid point for each four weights; the points' ninth bits; a sign for each weight;
// and a 4-bit scale for each group.
#pragma once

#include "grids.h"

struct IQ3_S : QuantizedFormat<256, 110> {
  static constexpr bool SIGNED = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto low = block.edge(2 + 8 * group + at / 4), high = bits_at(block, 66 + group) >> at / 4;
    auto points = (block.pair(low, low >> 8) & 255) | (block.pair(high, high >> 1) & 1) << 8;
    return signed_points(block, IQ3_S_GRID, points, bits_at(block, 74 + 4 * group + at / 8));
  }

  static INLINE auto scale(auto block, u32 group, u32) {
    return half_at(block, 0) * as_float(1 + 2 * (bits_at(block, 106 + group / 2) >> group % 2 * 4 & 15));
  }
};

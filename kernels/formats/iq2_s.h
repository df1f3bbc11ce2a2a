// IQ2_S: a half factor; a grid point for each eight weights; a sign for each weight; the points' top two
// bits; and a 4-bit scale for each 16 weights.
#pragma once

#include "grids.h"

struct IQ2_S : QuantizedFormat<256, 82> {
  static constexpr int SPAN = 16;
  static constexpr bool SIGNED = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    u32 eighth = 4 * group + at / 8;
    auto point = (bits_at(block, 2 + eighth) & 255) | (bits_at(block, 66 + group) >> at / 4 & 3) << 8;
    return signed_points(block, IQ2_S_GRID, block.pair(2 * point, 2 * point + 1),
                         bits_at(block, 34 + eighth));
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    return half_at(block, 0) * (as_float(bits_at(block, 74 + group) >> at / 16 * 4 & 15) + 0.5f) * 0.25f;
  }
};

// IQ2_S: a half factor; a grid point for each eight weights; a sign for each weight; the points' top two
// bits; and a 4-bit scale for each 16 weights.
#pragma once

#include "grids.h"

struct IQ2_S : QuantizedFormat<256, 82> {
  static constexpr int SPAN = 16;
  static constexpr bool SIGNED = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto own_byte = [&](u32 first) LAMBDA { return block.edge(first + 4 * group + at / 16 * 2) >> at % 16; };
    auto point = (own_byte(2) & 255) | (bits_at(block, 66 + group) << (8 - at / 4) & 0x300);
    return signed_points(block, IQ2_S_GRID, block.pair(2 * point, 2 * point + 1), own_byte(34));
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    return half_at(block, 0) * 0.125f * as_float((bits_at(block, 74 + group) << 1 >> at / 16 * 4 & 30) | 1);
  }
};

// IQ2_XS: a half factor; for each eight weights, nine bits of a grid point and seven signs; and a 4-bit scale
// for each 16 weights.
#pragma once

#include "grids.h"

struct IQ2_XS : QuantizedFormat<256, 74> {
  static constexpr int SPAN = 16;
  static constexpr bool SIGNED = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto word = block.edge(2 + 8 * group + at / 4), place = 2 * (word & 511);
    return signed_points(block, IQ2_XS_GRID, block.pair(place, place + 1), with_parity(word >> 9));
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    return half_at(block, 0) * 0.125f * as_float((bits_at(block, 66 + group) << 1 >> at / 16 * 4 & 30) | 1);
  }
};

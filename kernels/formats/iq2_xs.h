// IQ2_XS: a half factor; for each eight weights, nine bits of a grid point and seven signs; and a 4-bit scale
// for each 16 weights.
#pragma once

#include "grids.h"

struct IQ2_XS : GridFormat<IQ2_XS, 74, IQ2_XS_GRID, Signs::EVEN> {
  static constexpr int SPAN = 16;

  static INLINE auto point(auto block, u32 group, u32 at) { return block.edge(2 + 8 * group + at / 4) & 511; }

  static INLINE auto signs(auto block, u32 group, u32 at) {
    return with_parity(block.edge(2 + 8 * group + at / 4) >> 9);
  }

  static INLINE auto subscale(auto block, u32 group, u32 at) {
    return bits_at(block, 66 + group) >> at / 16 * 4 & 15;
  }
};

// IQ2_XXS: a half factor; then for each group, a grid point for each eight weights, and a word with four runs
// of seven signs and a 4-bit scale.
#pragma once

#include "grids.h"

struct IQ2_XXS : QuantizedFormat<256, 66> {
  static constexpr bool SIGNED = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto point = block.edge(2 + 8 * group + at / 16 * 2) >> at % 16 & 255;
    auto signs = (block.edge(6 + 8 * group) | block.edge(8 + 8 * group) << 16) >> at / 8 * 7 & 127;
    return signed_points(block, IQ2_XXS_GRID, block.pair(2 * point, 2 * point + 1), with_parity(signs));
  }

  static INLINE auto scale(auto block, u32 group, u32) {
    return half_at(block, 0) * (as_float(block.edge(8 + 8 * group) >> 12) + 0.5f) * 0.25f;
  }
};

// IQ3_XXS: a half factor; a grid point for each four weights; then for each group a word with four runs of
// seven signs, and a 4-bit scale.
#pragma once

#include "grids.h"

struct IQ3_XXS : QuantizedFormat<256, 98> {
  static constexpr bool SIGNED = true, TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto points = block.edge(2 + 8 * group + at / 4);
    auto signs = (block.edge(66 + 4 * group) | block.edge(68 + 4 * group) << 16) >> at / 8 * 7 & 127;
    return signed_points(block, IQ3_XXS_GRID, block.pair(points & 255, points >> 8), with_parity(signs));
  }

  static INLINE auto scale(auto block, u32 group, u32) {
    return half_at(block, 0) * (as_float(block.edge(68 + 4 * group) >> 12) + 0.5f) * 0.5f;
  }
};

// IQ2_XXS: a half factor; then for each group, a grid point for each eight weights, and a word with four runs
// of seven signs and a 4-bit scale.
#pragma once

#include "grids.h"

struct IQ2_XXS : GridFormat<IQ2_XXS, 66, IQ2_XXS_GRID, Signs::EVEN> {
  static INLINE auto point(auto block, u32 group, u32 at) {
    return block.edge(2 + 8 * group + at / 16 * 2) >> at % 16 & 255;
  }

  static INLINE auto signs(auto block, u32 group, u32 at) {
    return with_parity((block.edge(6 + 8 * group) | block.edge(8 + 8 * group) << 16) >> at / 8 * 7 & 127);
  }

  static INLINE auto subscale(auto block, u32 group, u32) { return block.edge(8 + 8 * group) >> 12; }
};

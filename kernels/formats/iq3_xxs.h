// IQ3_XXS: a half factor; a grid point for each four weights; then for each group a word with four runs of
// seven signs, and a 4-bit scale.
#pragma once

#include "grids.h"

struct IQ3_XXS : GridFormat<IQ3_XXS, 98, IQ3_XXS_GRID, Signs::EVEN> {
  static constexpr float UNIT = 0.25f;

  static INLINE auto point(auto block, u32 group, u32 at) {
    auto both = block.edge(2 + 8 * group + at / 4);
    return block.pair(both & 255, both >> 8);
  }

  static INLINE auto signs(auto block, u32 group, u32 at) {
    return with_parity((block.edge(66 + 4 * group) | block.edge(68 + 4 * group) << 16) >> at / 8 * 7 & 127);
  }

  static INLINE auto subscale(auto block, u32 group, u32) { return block.edge(68 + 4 * group) >> 12; }
};

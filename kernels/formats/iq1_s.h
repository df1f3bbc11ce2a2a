// IQ1_S: a half factor; a grid point for each eight weights; then for each group, the points' top three bits,
// a 3-bit scale, and the sign of the shift.
#pragma once

#include "ternary_grid.h"

struct IQ1_S : GridFormat<IQ1_S, 50, IQ1_GRID, Signs::GROUP_SHIFT> {
  static INLINE auto point(auto block, u32 group, u32 at) {
    auto low = block.edge(2 + 4 * group + at / 16 * 2) >> at % 16 & 255;
    return low | (block.edge(34 + 2 * group) >> at / 8 * 3 & 7) << 8;
  }

  static INLINE auto signs(auto block, u32 group, u32) { return block.edge(34 + 2 * group) >> 15; }

  static INLINE auto subscale(auto block, u32 group, u32) { return block.edge(34 + 2 * group) >> 12 & 7; }
};

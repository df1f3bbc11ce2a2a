// IQ3_S: a half factor; a grid point for each four weights; the points' ninth bits; a sign for each weight;
// and a 4-bit scale for each group.
#pragma once

#include "grids.h"

struct IQ3_S : GridFormat<IQ3_S, 110, IQ3_S_GRID, Signs::EACH> {
  static constexpr float UNIT = 1;

  static INLINE auto point(auto block, u32 group, u32 at) {
    auto low = block.edge(2 + 8 * group + at / 4), high = bits_at(block, 66 + group) >> at / 4;
    return (block.pair(low, low >> 8) & 255) | (block.pair(high, high >> 1) & 1) << 8;
  }

  static INLINE auto signs(auto block, u32 group, u32 at) { return bits_at(block, 74 + 4 * group + at / 8); }

  static INLINE auto subscale(auto block, u32 group, u32) {
    return bits_at(block, 106 + group / 2) >> group % 2 * 4 & 15;
  }
};

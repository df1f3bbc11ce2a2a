// IQ2_S: a half factor; a grid point for each eight weights; a sign for each weight; the points' top two
// bits; and a 4-bit scale for each 16 weights.
#pragma once

#include "grids.h"

struct IQ2_S : GridFormat<IQ2_S, 82, IQ2_S_GRID, Signs::EACH> {
  static constexpr int SPAN = 16;

  static INLINE auto point(auto block, u32 group, u32 at) {
    auto low = block.edge(2 + 4 * group + at / 16 * 2) >> at % 16 & 255;
    return low | (bits_at(block, 66 + group) << (8 - at / 4) & 0x300);
  }

  static INLINE auto signs(auto block, u32 group, u32 at) {
    return block.edge(34 + 4 * group + at / 16 * 2) >> at % 16;
  }

  static INLINE auto subscale(auto block, u32 group, u32 at) {
    return bits_at(block, 74 + group) >> at / 16 * 4 & 15;
  }
};

// IQ1_M: a grid point for each eight weights; for each, its top three bits and the sign of its shift; then
// four units, each with four 3-bit scales of 16 weights and a quarter of the half factor.
#pragma once

#include "ternary_grid.h"

struct IQ1_M : GridFormat<IQ1_M, 56, IQ1_GRID, Signs::POINT_SHIFT> {
  using Edge = u32;
  static constexpr int SPAN = 16;

  static INLINE auto point(auto block, u32 group, u32 at) {
    return (block.edge(4 * group) >> at & 255) | (bits_at(block, 32 + 2 * group) >> at / 2 & 7) << 8;
  }

  static INLINE auto signs(auto block, u32 group, u32 at) {
    return bits_at(block, 32 + 2 * group) >> at / 2 >> 3 & 1;
  }

  static INLINE auto subscale(auto block, u32 group, u32 at) {
    return bits_at(block, 48 + group / 2 * 2) >> (group % 2 * 6 + at / 16 * 3) & 7;
  }

  static INLINE auto factor(auto block) {
    auto quarters = (block.edge(48) >> 12 & 0xf000f) | (block.edge(52) >> 4 & 0xf000f00);
    return quarters | quarters >> 12;
  }
};

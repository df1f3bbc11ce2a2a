// Q2_0: a half scale, then 64 weights of two bits, in order.
#pragma once

#include "block.h"

struct Q2_0 : QuantizedFormat<64, 18, 2, 16> {
  static constexpr int ZERO = 1;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto eight = block.edge(2 + 8 * group + at / 4);
    auto four = block.pair(eight, eight >> 8) & 255;
    return (four | four << 6 | four << 12 | four << 18) & 3 * ONES;
  }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }
};

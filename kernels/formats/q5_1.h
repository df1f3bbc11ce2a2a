// Q5_1: a half scale, a half offset, each weight's fifth bit, then 16 bytes of nibbles.
#pragma once

#include "block.h"

struct Q5_1 : QuantizedFormat<32, 24, 4, 20, u32> {
  static constexpr bool HAS_OFFSET = true;

  static INLINE auto codes(auto block, u32, u32 at) {
    return nibbles(block, 8, at) | spread_bits(block, block.edge(4) >> at) << 4;
  }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }

  static INLINE auto offset(auto block, u32, u32) { return half_at(block, 2); }
};

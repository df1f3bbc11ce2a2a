// Q5_0: a half scale, each weight's fifth bit, then 16 bytes of nibbles.
#pragma once

#include "block.h"

struct Q5_0 : QuantizedFormat<32, 22, 2, 20> {
  static constexpr int ZERO = 16;

  static INLINE auto codes(auto block, u32, u32 at) {
    return nibbles(block, 6, at) | spread_bits(block, bits_at(block, 2 + at / 8)) << 4;
  }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }
};

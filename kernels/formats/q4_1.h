// Q4_1: a half scale, a half offset, then 16 bytes of nibbles.
#pragma once

#include "block.h"

struct Q4_1 : QuantizedFormat<32, 20, 4, 16, u32> {
  static constexpr bool HAS_OFFSET = true;

  static INLINE auto codes(auto block, u32, u32 at) { return nibbles(block, 4, at); }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }

  static INLINE auto offset(auto block, u32, u32) { return half_at(block, 2); }
};

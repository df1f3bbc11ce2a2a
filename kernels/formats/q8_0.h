// Q8_0: a half scale, then 32 signed bytes.
#pragma once

#include "block.h"

struct Q8_0 : QuantizedFormat<32, 34, 2, 32> {
  static constexpr bool SIGNED = true;

  static INLINE auto codes(auto block, u32, u32 at) { return block.cell(2 + at); }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }
};

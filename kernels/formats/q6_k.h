// Q6_K: 64 bytes of nibbles for each four groups; 32 bytes of their top two bits; a signed scale for each 16
// weights; and the scales' half factor.
#pragma once

#include "block.h"

struct Q6_K : QuantizedFormat<256, 210, 0, 192> {
  static constexpr int ZERO = 32, SPAN = 16;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    return fields(block, group / 4 * 64 + group % 2 * 32 + at, group % 4 / 2 * 4, 4) |
           fields(block, 128 + group / 4 * 32 + at, group % 4 * 2, 2) << 4;
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    auto byte = block.edge(192 + 2 * group) >> at / 16 * 8 & 255;
    return half_at(block, 208) * as_float((byte ^ 128) - 128);
  }
};

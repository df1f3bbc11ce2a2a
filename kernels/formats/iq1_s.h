// IQ1_S: a half factor; a grid point for each eight weights; then for each group, the points' top three bits,
// a 3-bit scale, and the sign of the shift.
#pragma once

#include "ternary_grid.h"

struct IQ1_S : QuantizedFormat<256, 50> {
  static constexpr int ZERO = TERNARY_ZERO;
  static constexpr bool TUNED = false;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto low = block.edge(2 + 4 * group + at / 16 * 2) >> at % 16 & 255, high = block.edge(34 + 2 * group);
    return shifted_point(block, low | (high >> at / 8 * 3 & 7) << 8, high >> 15);
  }

  static INLINE auto scale(auto block, u32 group, u32) {
    return half_at(block, 0) * 0.125f * as_float((block.edge(34 + 2 * group) >> 11 & 14) | 1);
  }
};

// IQ4_XS: a half factor; the high bits and then the low nibbles of each group's 6-bit scale; then groups as
// in IQ4_NL.
#pragma once

#include "iq4_nl.h"

struct IQ4_XS : QuantizedFormat<256, 136, 8, 128, u32>, UnevenLevels {
  static constexpr bool SIGNED = true;

  static INLINE auto codes(auto block, u32 group, u32 at) { return nibbles(block, 8 + 16 * group, at); }

  static INLINE auto scale(auto block, u32 group, u32) {
    auto low = block.edge(4) >> 4 * group & 15, high = bits_at(block, 2) >> 2 * group & 3;
    return half_at(block, 0) * as_float((low | high << 4) - 32);
  }
};

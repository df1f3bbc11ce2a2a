// MXFP4: a byte with the exponent of the scale, then 16 bytes of nibbles, each a 4-bit float.
#pragma once

#include "block.h"

struct MXFP4 : QuantizedFormat<32, 17, 1, 16, u8> {
  // Twice the values: 0, 1, 2, 3, 4, 6, 8, 12, and their negatives.
  static constexpr u64 LOW_LEVELS = 0x0c08060403020100, HIGH_LEVELS = 0xf4f8fafcfdfeff00;
  static constexpr bool SIGNED = true;

  static INLINE auto codes(auto block, u32, u32 at) { return nibbles(block, 1, at); }

  static INLINE auto scale(auto block, u32, u32) {
    return bits<decltype(half_at(block, 0))>(block.edge(0) << 23) * 0.5f;
  }
};

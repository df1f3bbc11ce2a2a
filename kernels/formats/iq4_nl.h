// IQ4_NL: as Q4_0, but a nibble picks one of sixteen uneven levels.
#pragma once

#include "block.h"

struct UnevenLevels {
  // -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
  static constexpr u64 LOW_LEVELS = 0xf6eaddcfbfad9881, HIGH_LEVELS = 0x7159453526190d01;
};

struct IQ4_NL : QuantizedFormat<32, 18, 2, 16>, UnevenLevels {
  static constexpr bool SIGNED = true;

  static INLINE auto codes(auto block, u32, u32 at) { return nibbles(block, 2, at); }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }
};

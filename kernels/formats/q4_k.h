// Q4_K: a half factor for the scales and one for the minima; 12 bytes with each group's 6-bit scale and
// minimum; then 32 bytes of nibbles for each two groups.
#pragma once

#include "block.h"

template <int BYTES>
struct SixBitScales : QuantizedFormat<256, BYTES, 16, BYTES - 16, u32> {
  static constexpr bool HAS_OFFSET = true;

  // The first four groups' values are the low bits of a word's bytes. The others take the two bits left
  // there, above a nibble of the last word.
  static INLINE auto six_bits(auto block, u32 group, int which) {
    auto first = block.edge(4 + 4 * which), last = block.edge(12) >> 4 * which;
    auto four = group / 4 ? (last & 15 * ONES) | (first >> 2 & 48 * ONES) : first & 63 * ONES;
    return block.byte_as_float(four, group % 4);
  }

  static INLINE auto scale(auto block, u32 group, u32) {
    return half_at(block, 0) * six_bits(block, group, 0);
  }

  static INLINE auto offset(auto block, u32 group, u32) {
    return -half_at(block, 2) * six_bits(block, group, 1);
  }
};

struct Q4_K : SixBitScales<144> {
  static constexpr int MIDDLE = 8;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    return fields(block, 16 + group / 2 * 32 + at, group % 2 * 4, 4);
  }
};

// Q5_K: as Q4_K, with 32 bytes of each group's fifth bits before the nibbles.
#pragma once

#include "q4_k.h"

struct Q5_K : SixBitScales<176> {
  static constexpr int MIDDLE = 16;

  static INLINE auto codes(auto block, u32 group, u32 at) {
    return fields(block, 48 + group / 2 * 32 + at, group % 2 * 4, 4) | fields(block, 16 + at, group, 1) << 4;
  }
};

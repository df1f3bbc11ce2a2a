// Q8_0: a half scale, then 32 signed bytes.
#pragma once

#include "../common.h"

struct Q8_0 {
  static constexpr int WEIGHTS = 32, BYTES = 34, EDGE_AT = 0, EDGE_BYTES = 2, ZERO = 0;
  static constexpr bool QUANTIZED = true, SIGNED = true;

  template <int WORDS, class Block>
  static INLINE Words<WORDS> codes(Block block, int first) {
    return block.template body<WORDS>(first);
  }

  template <class Block>
  static INLINE half scale(Block block, int) {
    return block.template edge<half>(0);
  }
};

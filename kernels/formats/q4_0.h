// Q4_0: a half scale, then 16 bytes. Low nibbles are weights 0 to 15, high nibbles 16 to 31.
#pragma once

#include "../common.h"

struct Q4_0 {
  static constexpr int WEIGHTS = 32, BYTES = 18, EDGE_AT = 0, EDGE_BYTES = 2, ZERO = 8;
  static constexpr bool QUANTIZED = true, SIGNED = false;
  static constexpr u32 NIBBLES = 0x0f0f0f0f;

  template <int WORDS, class Block>
  static INLINE Words<WORDS> codes(Block block, int first) {
    return block.template body<WORDS>(first % 16) >> (first / 16 * 4) & NIBBLES;
  }

  template <class Block>
  static INLINE half scale(Block block, int) {
    return block.template edge<half>(0);
  }

  // The weight of largest magnitude takes code 0, the one value that has no mirror image.
  static INLINE half encode(const float8 (&weights)[4], Words<4>& body) {
    float extreme = 0;
    UNROLL for (int i = 0; i < WEIGHTS; i++) {
      float weight = weights[i / 8][i % 8];
      if (__builtin_fabsf(weight) > __builtin_fabsf(extreme)) extreme = weight;
    }
    float inverse = extreme == 0 ? 0 : -ZERO / extreme;
    body = 0;
    UNROLL for (int i = 0; i < WEIGHTS; i++) {
      u32 code = min(max(weights[i / 8][i % 8] * inverse + (ZERO + 0.5f), 0.0f), 15.0f);
      body[i % 16 / 4] |= code << (i % 4 * 8 + i / 16 * 4);
    }
    return extreme / -ZERO;
  }
};

// Q4_0: a half scale, then 16 bytes of nibbles.
#pragma once

#include "block.h"

struct Q4_0 : QuantizedFormat<32, 18, 2, 16> {
  static constexpr int ZERO = 8;

  static INLINE auto codes(auto block, u32, u32 at) { return nibbles(block, 2, at); }

  static INLINE auto scale(auto block, u32, u32) { return half_at(block, 0); }

  // The weight of largest magnitude takes code 0, the one value that has no mirror image.
  static INLINE void encode(const float8 (&weights)[4], u8* block) {
    float extreme = 0;
    UNROLL for (int i = 0; i < WEIGHTS; i++) {
      float weight = weights[i / 8][i % 8];
      if (__builtin_fabsf(weight) > __builtin_fabsf(extreme)) extreme = weight;
    }
    float inverse = extreme == 0 ? 0 : -ZERO / extreme;
    Words<4> body = 0;
    UNROLL for (int i = 0; i < WEIGHTS; i++) {
      u32 code = min(max(weights[i / 8][i % 8] * inverse + (ZERO + 0.5f), 0.0f), 15.0f);
      body[i % 16 / 4] |= code << (i % 4 * 8 + i / 16 * 4);
    }
    half scale = extreme / -ZERO;
    __builtin_memcpy(block, &scale, sizeof scale);
    __builtin_memcpy(block + BODY_AT, &body, sizeof body);
  }
};

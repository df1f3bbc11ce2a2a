// How the blocks of one decode launch hand sums on to others, which saves a launch. A fence would cost more
// than that, so each word speaks for itself: it is all zero bits until it is posted, and its reader clears it
// again.
#pragma once

#include "math.h"

INLINE void post_sum(u32* at, float sum) { post(at, bits<u32>(sum) ?: bits<u32>(-0.0f)); }

// Waits until the whole wave has all of its COUNT cells, which `cell(i)` points to.
template <int COUNT, class Cell>
INLINE void await_sums(float4 (&sums)[COUNT], Cell cell) {
  for (;; pause_wave()) {
    Words<4> words[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++)
      words[i] = peek(cell(i));
    u32 least = ~0u;
    UNROLL for (int i = 0; i < COUNT; i++) {
      sums[i] = bits<float4>(words[i]);
      least = min(least, __builtin_reduce_min(words[i]));
    }
    if (!ballot(!least)) return;
  }
}

INLINE float total_of(float4 four) { return (four.x + four.y) + (four.z + four.w); }

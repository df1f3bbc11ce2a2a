#pragma once

#include "simd.h"

// Saves the pass's last rows in the ring, once nothing reads the slots that they replace.
INLINE void remember(const History& h) {
  for (int row = max(0, h.row_count - h.slots); row < h.row_count; row++) {
    __builtin_memcpy(ring_slot(h, h.cursor->position + row), h.rows + (i64)row * h.stride,
                     h.width * sizeof(float));
  }
}

// y = silu(causal depthwise convolution) of `count` columns. `weights` is [count, taps], newest tap last.
INLINE void convolve(const History& h, int position, int first_column, int count, const float* weights,
                     int taps, int dilation, float* y) {
  __builtin_memset(y, 0, count * sizeof(float));
  for (int tap = 0; tap < taps; tap++) {
    int source = position - (taps - 1 - tap) * dilation;
    if (source < 0) continue;
    const float* x = history_row(h, h.cursor->position, source) + first_column;
    for (int i = 0; i < count; i++) y[i] = multiply_add(weights[i * taps + tap], x[i], y[i]);
  }
  for (int i = 0; i < count; i++) y[i] = silu(y[i]);
}

// The ring buffers through which an op looks back at earlier positions.
#pragma once

#include "simd.h"

// Calls body(span) for each sequence of a pass.
template <class Body>
INLINE void each_span(const RowTable& table, Body body) {
  for (int row = 0; row < count_of(table.rows); row += table.spans[row].rows) body(table.spans[row]);
}

// Saves each sequence's last rows in its ring, once nothing reads the slots that they replace.
INLINE void save_to_ring(const Ring& r) {
  each_span(r.table, [&](const Span& span) {
    RingView view(r, span);
    int end = span.position + span.rows;
    for (int position = max(span.position, end - r.slots); position < end; position++)
      __builtin_memcpy(view.slot(position), view.row(position), r.width * sizeof(float));
  });
}

// y = silu(causal depthwise convolution) of `count` columns. `weights` is [count, taps], newest tap last.
INLINE void convolve(const RingView& inputs, int position, int first_column, int count, const float* weights,
                     int taps, int dilation, float* y) {
  __builtin_memset(y, 0, count * sizeof(float));
  for (int tap = 0; tap < taps; tap++) {
    int source = position - (taps - 1 - tap) * dilation;
    if (source < 0) continue;
    const float* x = inputs.row(source) + first_column;
    for (int i = 0; i < count; i++) y[i] = multiply_add(weights[i * taps + tap], x[i], y[i]);
  }
  for (int i = 0; i < count; i++) y[i] = silu(y[i]);
}

// RMS norms that feed a matrix.
#include "matmul.h"

static void scale_into(const float* x, float scale, const float* weight, int count, half* y) {
  for (int i = 0; i < count; i++) y[i] = to_half(x[i] * scale * weight[i]);
}

OP(norm, Norm) {
  each_row(pool, count_of(a.rows), [&](i64 row) {
    const float* x = a.x + row * a.width;
    float scale = inverse_rms(x, a.width, a.eps);
    scale_into(x, scale, a.weight, a.width, a.y + row * a.width);
    if (!a.floats) return;
    for (int i = 0; i < a.width; i++) a.floats[row * a.width + i] = x[i] * scale * a.weight[i];
  });
}

OP(head_input, HeadInput) {
  int wide = a.streams * a.width;
  each_row(pool, count_of(a.table.rows), [&](i64 row) {
    const float *embedding = a.embedding + row * a.width, *hidden = source_of(a, row);
    float embedding_scale = inverse_rms(embedding, a.width, a.eps),
          hidden_scale = inverse_rms(hidden, wide, a.eps);
    for (int first = 0; first < wide; first += a.width) {
      half* y = a.y + 2 * (row * wide + first);
      scale_into(embedding, embedding_scale, a.embedding_norm, a.width, y);
      scale_into(hidden + first, hidden_scale, a.hidden_norm + first, a.width, y + a.width);
    }
  });
}

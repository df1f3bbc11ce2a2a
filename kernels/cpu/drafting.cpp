// The ops that only drafters have.
#include "../drafting.h"

#include "matmul.h"

OP(head_input, HeadInput) {
  int wide = a.streams * a.width;
  each_row(pool, count_of(a.table.rows), [&](i64 row) {
    const float* embedding = a.embedding + row * a.width;
    HeadHidden hidden(a, row);
    float embedding_scale = inverse_rms(embedding, a.width, a.eps),
          hidden_scale = inverse_rms(hidden.values, wide, hidden.eps(a));
    for (int first = 0; first < wide; first += a.width) {
      half* y = a.y + 2 * (row * wide + first);
      scale_into(embedding, embedding_scale, a.embedding_norm, a.width, y);
      scale_into(hidden.values + first, hidden_scale, a.hidden_norm + first, a.width, y + a.width);
    }
    for (int i = 0; a.residual && i < wide; i++) {
      float factor = a.residual_normed ? hidden_scale * a.hidden_norm[i] : hidden.scale;
      a.residual[row * wide + i] = hidden.values[i] * factor;
    }
  });
}

static float inverse_rms_of_taps(const JoinTaps& a, int row, int first) {
  float squares = 0;
  for (int index = first; index < first + a.normed_together; index++) {
    TapSum tap(a, row, index);
    for (int column = 0; column < a.width; column += 4) squares += tap.squares_of_sum(column);
  }
  return 1 / __builtin_sqrtf(squares / (a.streams * a.streams * a.normed_together * a.width) + a.eps);
}

OP(join_taps, JoinTaps) {
  each_row(pool, count_of(a.table.rows), [&](int row) {
    float scale = 1.0f / HEADROOM;
    for (int index = 0; index < a.count; index++) {
      if (a.norm && index % a.normed_together == 0) scale = inverse_rms_of_taps(a, row, index);
      TapSum tap(a, row, index);
      for (int column = 0; column < a.width; column += 4)
        write_tap(a, tap, row, index, column, scale / a.streams);
    }
  });
}

OP(block_convolution, BlockConvolution) {
  each_row(pool, a.rows, [&](int row) {
    for (int channel = 0; channel < a.width; channel++) convolve_block(a, row, channel / a.group, channel);
  });
}

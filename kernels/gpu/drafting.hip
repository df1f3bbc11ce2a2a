// The ops that only drafters have.
#include "../drafting.h"

#include "math.h"

// A head's input, per stream: the normed embedding, then that stream of the hidden state, normed whole.
// Grid: rows by streams.
KERNEL(PLAIN_THREADS) head_input(HeadInput a) {
  await_earlier_kernels();
  int row = block_x(), first = block_y() * a.width, wide = a.streams * a.width;
  const float* embedding = a.embedding + (i64)row * a.width;
  HeadHidden hidden(a, row);
  float embedding_scale = block_inverse_rms(embedding, a.width, a.eps);
  float hidden_scale = block_inverse_rms(hidden.values, wide, hidden.eps(a));
  half* y = a.y + 2 * ((i64)row * wide + first);
  write_normed(embedding, embedding_scale, a.embedding_norm, a.width, y);
  write_normed(hidden.values + first, hidden_scale, a.hidden_norm + first, a.width, y + a.width);
  if (!a.residual) return;
  for (int i = first + thread_index(); i < first + a.width; i += PLAIN_THREADS) {
    float factor = a.residual_normed ? hidden_scale * a.hidden_norm[i] : hidden.scale;
    a.residual[(i64)row * wide + i] = hidden.values[i] * factor;
  }
}

// Grid: rows by taps.
KERNEL(PLAIN_THREADS) join_taps(JoinTaps a) {
  await_earlier_kernels();
  int row = block_x(), index = block_y(), first = a.normed_together > 1 ? 0 : index;
  float mean = reciprocal(a.streams), scale = 1.0f / HEADROOM;
  if (a.norm) {
    float squares = 0;
    for (int other = first; other < first + a.normed_together; other++) {
      TapSum tap(a, row, other);
      squares += block_sum(a.width / 4, [&](int i) LAMBDA { return tap.squares_of_sum(4 * i); });
    }
    scale = inverse_rms(squares * mean * mean, a.normed_together * a.width, a.eps);
  }
  TapSum tap(a, row, index);
  for (int column = 4 * thread_index(); column < a.width; column += 4 * PLAIN_THREADS)
    write_tap(a, tap, row, index, column, scale * mean);
}

// Grid: runs of channels, by rows.
KERNEL(PLAIN_THREADS) block_convolution(BlockConvolution a) {
  await_earlier_kernels();
  int channel = block_x() * PLAIN_THREADS + thread_index();
  if (channel < a.width) convolve_block(a, block_y(), (u32)channel / a.group, channel);
}

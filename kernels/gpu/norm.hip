// RMS norms that feed a matrix. A block per row.
#include "math.h"

KERNEL(PLAIN_THREADS) norm(Norm a) {
  await_earlier_kernels();
  i64 at = (i64)block_x() * a.width;
  float scale = block_inverse_rms(a.x + at, a.width, a.eps);
  write_normed(a.x + at, scale, a.weight, a.width, a.y + at, a.floats ? a.floats + at : nullptr);
}

// The MTP head's input, per stream: the normed embedding, then that stream of the hidden state, normed whole.
// Grid: rows by streams.
KERNEL(PLAIN_THREADS) head_input(HeadInput a) {
  await_earlier_kernels();
  int row = block_x(), first = block_y() * a.width, wide = a.streams * a.width;
  const float* embedding = a.embedding + (i64)row * a.width;
  const float* hidden = source_of(a, row);
  float embedding_scale = block_inverse_rms(embedding, a.width, a.eps);
  float hidden_scale = block_inverse_rms(hidden, wide, a.eps);
  half* y = a.y + 2 * ((i64)row * wide + first);
  write_normed(embedding, embedding_scale, a.embedding_norm, a.width, y);
  write_normed(hidden + first, hidden_scale, a.hidden_norm + first, a.width, y + a.width);
}

// The RMS norm that feeds a matrix.
#include "decode.h"

// A block per row.
KERNEL(PLAIN_THREADS) norm(Norm a) {
  await_earlier_kernels();
  i64 at = (i64)block_x() * a.width;
  float scale = block_inverse_rms(a.x + at, a.width, a.eps);
  write_normed(a.x + at, scale, a.weight, a.width, a.y + at, a.floats ? a.floats + at : nullptr);
}

// Prepares the next norm as an addition does, for a residual that no op has just added to. A block per tile.
KERNEL(DECODE_THREADS) weigh(Residual r) {
  await_earlier_kernels();
  StreamUpdate(r).add(r, 0);
}

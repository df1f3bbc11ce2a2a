// The RMS norm that feeds a matrix. A block per row.
#include "math.h"

KERNEL(PLAIN_THREADS) norm(Norm a) {
  await_earlier_kernels();
  i64 at = (i64)block_x() * a.width;
  float scale = block_inverse_rms(a.x + at, a.width, a.eps);
  write_normed(a.x + at, scale, a.weight, a.width, a.y + at, a.floats ? a.floats + at : nullptr);
}

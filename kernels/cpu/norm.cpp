// The RMS norm that feeds a matrix.
#include "matmul.h"

OP(norm, Norm) {
  each_row(pool, count_of(a.rows), [&](i64 row) {
    const float* x = a.x + row * a.width;
    float scale = inverse_rms(x, a.width, a.eps);
    scale_into(x, scale, a.weight, a.width, a.y + row * a.width);
    if (!a.floats) return;
    for (int i = 0; i < a.width; i++) a.floats[row * a.width + i] = x[i] * scale * a.weight[i];
  });
}

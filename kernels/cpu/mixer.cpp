// The hyper-connection mixer; gpu/mixer.hip has the formula. Here `weighted` holds n itself.
#include "matmul.h"

OP(mixer, Mixer) {
  const Residual& r = a.residual;
  int all_rows = count_of(r.rows), wide = r.streams * r.width;
  Input* normed = inputs_over(pool, r.weighted, wide, wide, all_rows);
  pool.each(all_rows, [&](int row) {
    for (int first = 0; first < wide; first += r.width) {
      const float *stream = r.values + (i64)row * wide + first, *norm = r.next_norm + first;
      half* target = normed[row].halves + first;
      float scale = inverse_rms(stream, r.width, a.eps);
      for (int i = 0; i < r.width; i++) target[i] = to_half(stream[i] * scale * norm[i]);
    }
    quantize(normed[row], wide);
  });
  project(pool, a.down, normed, all_rows, [&](int row, int first, const float* values, int count) {
    for (int column = first; column < first + count; column++) {
      float lowered = values[column - first] / r.streams;
      if (column < a.rank) {
        a.low_rank[row * a.up.inputs + column] = to_half(silu(lowered));
      } else {
        a.inject[row * r.streams + column - a.rank] = 2 * sigmoid(lowered);
      }
    }
  });
  const Input* low_rank = quantized(pool, a.low_rank, a.up.inputs, a.up.inputs, all_rows);
  Tasks tasks(r.width, pool.threads());
  pool.each(tasks.count * divide_up(all_rows, BLOCK_ROWS), [&](int task) {
    Outputs outputs = tasks[task % tasks.count];
    int first_row = task / tasks.count * BLOCK_ROWS, rows = min(BLOCK_ROWS, all_rows - first_row);
    Block gates, x;
    __builtin_memset(x, 0, rows * sizeof x[0]);
    for (int first = outputs.first; first < wide; first += r.width) {
      multiply(a.up, 0, first, outputs.count, low_rank + first_row, rows, gates);
      for (int row = 0; row < rows; row++) {
        const half* n = normed[first_row + row].halves + first;
        for (int i = 0; i < outputs.count; i++)
          x[row][i] = multiply_add(sigmoid(gates[row][i]), (float)n[i], x[row][i]);
      }
    }
    for (int row = 0; row < rows; row++) {
      half* target = a.x + (i64)(first_row + row) * r.width + outputs.first;
      for (int i = 0; i < outputs.count; i++) target[i] = to_half(x[row][i] / r.streams);
    }
  });
}

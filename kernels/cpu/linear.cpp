// Plain matrix ops.
#include "matmul.h"

OP(linear, Linear) {
  int rows = count_of(a.rows), inputs = a.weights.part[0].inputs, width = a.weights.outputs;
  const Input* x = quantized(pool, a.x, inputs, inputs, rows);
  project(pool, a.weights, x, rows, [&](int row, int first, float* values, int count) {
    for (int i = 0; i < count; i++) values[i] *= a.scale;
    if (a.into.values) {
      add_to_streams(a.into, row, first, values, count);
    } else {
      __builtin_memcpy(a.y + (i64)row * width + first, values, count * sizeof(float));
    }
  });
}

// Adds a y that another device has made into the residual streams.
OP(linear_add, Linear) {
  int width = a.weights.outputs;
  each_row(pool, count_of(a.rows),
           [&](int row) { add_to_streams(a.into, row, 0, a.y + (i64)row * width, width); });
}

OP(rescore, Rescore) {
  const Input* x = quantized(pool, a.x, a.weights.inputs, a.weights.inputs, a.rows);
  Block y;
  for (int i = 0; i < a.rows * a.count; i++) {
    a.ids[i] = rescored_id(a, i);
    multiply(a.weights, 0, a.ids[i], 1, x + i / a.count, 1, y);
    a.logits[i] = y[0][0];
  }
}

OP(swiglu, Swiglu) {
  int rows = count_of(a.rows);
  const Input* x = quantized(pool, a.x, a.gate.inputs, a.gate.inputs, rows);
  Tasks tasks(a.gate.outputs, pool.threads());
  pool.each(tasks.count, [&](int task) {
    swiglu_rows(a.gate, a.up, a.gelu, 0, tasks[task], x, rows, [&](i64 row) { return a.y + row * a.stride; });
  });
}

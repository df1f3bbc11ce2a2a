// Plain matrix ops for prefill. Grids are row blocks by output blocks: blocks that run together then share
// their weights in the cache.
#include "prefill.h"

// y = W x.
LEAN_KERNEL(PREFILL_THREADS, 3) linear_prefill(Linear a) {
  int rows = count_of(a.rows), inputs = a.weights.part[0].inputs, width = a.weights.outputs,
      first_row = block_x() * PREFILL_ROWS;
  project_prefill<PREFILL_ROWS>(a.weights, block_y(), {0, inputs / GROUP}, rows - first_row,
                                rows_of(a.x, inputs, first_row, rows), a.y + (i64)first_row * width, width);
}

// Adds y into the residual streams. Grid: output blocks by rows.
KERNEL(PLAIN_THREADS) linear_add_prefill(Linear a) {
  int width = a.weights.outputs, row = block_y(), column = block_x() * PLAIN_THREADS + thread_index();
  if (column < width) add_to_streams(a.into, row, column, a.y[(i64)row * width + column]);
}

// y = silu(gate x) * (up x).
LEAN_KERNEL(PREFILL_THREADS, 2) swiglu_prefill(Swiglu a) {
  int rows = count_of(a.rows), first = block_x() * PREFILL_ROWS;
  swiglu_block(a.gate, a.up, a.gelu, 0, block_y() * PREFILL_OUTPUTS, rows - first,
               rows_of(a.x, a.gate.inputs, first, rows),
               [&](int row) LAMBDA { return a.y + (i64)(first + row) * a.stride; });
}

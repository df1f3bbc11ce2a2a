// The first half of a dense feed-forward layer: y = silu(gate x) * (up x).
#include "swiglu.h"

// A block per tile.
KERNEL(SWIGLU_THREADS) swiglu_decode(Swiglu a) {
  swiglu_tile(a.gate, a.up, 0, block_x() * TILE, a.rows, rows_of(a.x, a.gate.inputs, 0, a.rows),
              [&](int row, int output, half value) LAMBDA { a.y[row * a.stride + output] = value; });
}

// Row blocks by output blocks.
KERNEL(PREFILL_THREADS) swiglu_prefill(Swiglu a) {
  int first = block_x() * EXPERT_PREFILL_ROWS;
  swiglu_block(a.gate, a.up, 0, block_y(), a.rows - first, rows_of(a.x, a.gate.inputs, first, a.rows),
               [&](int row, int output, half value)
                   LAMBDA { a.y[(i64)(first + row) * a.stride + output] = value; });
}

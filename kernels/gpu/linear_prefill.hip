// Plain matrix ops for prefill. Grids are row blocks by output blocks: blocks that run together then share
// their weights in the cache.
#include "prefill.h"

// y = W x, or else that added into a residual of one stream.
PREFILL_KERNEL(PREFILL_THREADS) linear_prefill(Linear a) {
  int inputs = a.weights.part[0].inputs, width = a.weights.outputs, first = block_x() * BLOCK_ROWS;
  Projection projection(a.weights, block_y(), {0, inputs / GROUP}, count_of(a.rows) - first,
                        rows_from(a.x, inputs, first));
  if (a.halves) return projection.store(rows_from(a.halves, width, first), a.scale);
  if (!a.into.values) return projection.store(rows_from(a.y, width, first), a.scale);
  const PrefillProduct& product = projection.product;
  if (product.wave_output >= width) return;
  auto values = rows_from(a.into.values, width, first);
  int column = product.output(0);
  float gain = a.into.gain * a.scale;
  product.update([&](int row, int tile) LAMBDA { return (Outputs<>*)(values(row, column) + tile * TILE); },
                 [&](Outputs<> before, Outputs<> sums)
                     LAMBDA { return fma<Outputs<>>(gain, sums, a.into.replaces ? 0 : before); });
}

// y = silu(gate x) * (up x) / GATED_HEADROOM.
PREFILL_KERNEL(PREFILL_THREADS) swiglu_prefill(Swiglu a) {
  int first = block_x() * BLOCK_ROWS;
  swiglu_block([&](int up) LAMBDA { return up ? a.up : a.gate; }, a.gelu, 0, block_y() * PREFILL_OUTPUTS,
               count_of(a.rows) - first, rows_from(a.x, a.gate.inputs, first),
               rows_from(a.y, a.stride, first));
}

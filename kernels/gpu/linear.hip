// y = W x, stored or added into the residual streams.
// Grid: output blocks of all segments, by row blocks. Summation order: see tiles.h.
#include "tiles.h"

INLINE auto linear_output(const Linear& a, int first_row) {
  return [=, y = a.y, inject = a.inject, streams = a.streams, width = a.weights.outputs](int row, int column,
                                                                                         float value) LAMBDA {
    if (streams) {
      add_to_streams(y, inject, streams, width, first_row + row, column, value);
    } else {
      y[(i64)(first_row + row) * width + column] = value;
    }
  };
}

KERNEL(DECODE_THREADS) linear_decode(Linear a) {
  int inputs = a.weights.part[0].inputs, first_row = block_y() * DECODE_ROWS;
  project_decode(a.weights, block_x(), {0, inputs / GROUP}, a.slices, a.rows - first_row,
                 rows_of(a.x, inputs, first_row, a.rows), linear_output(a, first_row));
}

// Row blocks come first in the grid, so that blocks which run together share their weights in the cache.
KERNEL(PREFILL_THREADS) linear_prefill(Linear a) {
  int inputs = a.weights.part[0].inputs, first_row = block_x() * PREFILL_ROWS;
  project_prefill<PREFILL_ROWS>(a.weights, block_y(), {0, inputs / GROUP}, a.rows - first_row,
                                rows_of(a.x, inputs, first_row, a.rows), linear_output(a, first_row));
}

// logits[i] = W[ids[i]] x, with linear_decode's bits. A block per id.
KERNEL(DECODE_THREADS) rescore(Rescore a) {
  static SHARED SliceSums sums;
  int id = a.ids[block_x()];
  Groups groups = all_groups(a.weights).part(wave_index(), a.slices);
  sums.put(wave_index(), DecodeProduct(a.weights, 0, id, groups, rows_of(a.x, 0, 0, 1)));
  sync_block();
  if (thread_index() == id % TILE) a.logits[block_x()] = sums.total(0, a.slices);
}

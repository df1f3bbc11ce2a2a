// y = W x, stored or added into the residual streams.
// Grid: output blocks of all segments, by row blocks. Summation order: see tiles.h.
#include "tiles.h"

KERNEL(DECODE_THREADS) linear_decode(Linear a) {
  int inputs = a.weights.part[0].inputs, width = a.weights.outputs, first_row = block_y() * DECODE_ROWS;
  project_decode(a.weights, block_x(), {0, inputs / GROUP}, a.slices, a.rows - first_row,
                 rows_of(a.x, inputs, first_row, a.rows), [&](int row, int column, float value) LAMBDA {
                   if (a.streams) {
                     add_to_streams(a.y, a.inject, a.streams, width, first_row + row, column, value);
                   } else {
                     a.y[(i64)(first_row + row) * width + column] = value;
                   }
                 });
}

// Row blocks come first in the grid, so that blocks which run together share their weights in the cache.
KERNEL(PREFILL_THREADS) linear_prefill(Linear a) {
  int inputs = a.weights.part[0].inputs, first_row = block_x() * PREFILL_ROWS;
  project_prefill<PREFILL_ROWS>(
      a.weights, block_y(), {0, inputs / GROUP}, a.rows - first_row, rows_of(a.x, inputs, first_row, a.rows),
      [&](int row, int column, float value)
          LAMBDA { a.products[(i64)(first_row + row) * a.weights.outputs + column] = value; });
}

// Grid: output blocks by rows.
KERNEL(PLAIN_THREADS) linear_add_prefill(Linear a) {
  int width = a.weights.outputs, row = block_y(), column = block_x() * PLAIN_THREADS + thread_index();
  if (column < width)
    add_to_streams(a.y, a.inject, a.streams, width, row, column, a.products[(i64)row * width + column]);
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

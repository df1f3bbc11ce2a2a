// Plain matrix ops for decode. Summation order: see decode.h.
#include "decode.h"

constexpr int LINEAR_THREADS = LINEAR_SLICES * WAVE;

INLINE const half* input_of(const auto& a) { return a.norm.weighted ? a.norm.weighted : a.x; }

// y = W x. Grid: the tiles of all segments, by row blocks.
DECODE_KERNEL(LINEAR_THREADS, 4) linear_decode(Linear a) {
  int inputs = a.weights.part[0].inputs, first_row = block_y() * BUILT_ROWS;
  project_decode(
      a.weights, block_x(), {0, inputs / GROUP}, LINEAR_SLICES, a.rows.fixed - first_row,
      rows_of(input_of(a), inputs, first_row, a.rows.fixed),
      [&](int row, int column, float value)
          LAMBDA { a.y[(first_row + row) * a.weights.outputs + column] = value; },
      a.norm);
}

// W x, added into the residual streams. A block per tile.
DECODE_KERNEL(DECODE_THREADS, 2) linear_add_decode(Linear a) {
  static SHARED SliceSums sums;
  const Matrix& w = a.weights.part[0];
  Groups groups = all_groups(w).part(uniform(wave_index()), MAX_SLICES);
  prefetch(w, 0, block_x() * TILE, groups);
  await_earlier_kernels();
  StreamUpdate update(a.into);
  sums.put(wave_index(),
           DecodeProduct(w, 0, block_x() * TILE, groups, rows_of(a.x, w.inputs, 0, a.rows.fixed)));
  sync_shared();
  if (update.needed(a.into)) update.add(a.into, sums.total(0, MAX_SLICES));
}

// y = silu(gate x) * (up x). A block per tile.
DECODE_KERNEL(SWIGLU_THREADS, 4) swiglu_decode(Swiglu a) {
  swiglu_tile(
      a.gate, a.up, a.gelu, 0, block_x() * TILE, a.rows.fixed,
      rows_of(input_of(a), a.gate.inputs, 0, a.rows.fixed),
      [&](int row, int output, half value) LAMBDA { a.y[row * a.stride + output] = value; }, a.norm);
}

// logits[i] = W[ids[i]] x, with linear_decode's bits. Grid: ids by rows.
KERNEL(LINEAR_THREADS) rescore(Rescore a) {
  static SHARED SliceSums sums;
  await_earlier_kernels();
  int at = block_y() * a.count + block_x(), id = uniform(rescored_id(a, at));
  Groups groups = all_groups(a.weights).part(wave_index(), LINEAR_SLICES);
  sums.put(wave_index(),
           DecodeProduct(a.weights, 0, id, groups, rows_of(a.x + block_y() * a.weights.inputs, 0, 0, 1)));
  sync_shared();
  if (thread_index() == id % TILE) a.ids[at] = id, a.logits[at] = sums.total(0, LINEAR_SLICES);
}

// Plain matrix ops for decode. Summation order: see decode.h.
#include "decode.h"

constexpr int LINEAR_THREADS = LINEAR_SLICES * WAVE, LONG_THREADS = LONG_SLICES * WAVE;
// Sixteen rows of inputs are far more bytes than a tile of weights, so two tiles share them.
constexpr int BLOCK_TILES = BUILT_ROWS / NARROW_ROWS;

#define LONG_KERNEL(threads) LEAN_KERNEL(threads, 3 / BLOCK_TILES)

INLINE const half* input_of(const auto& a) { return a.norm.weighted ? a.norm.weighted : a.x; }

// y = W x. Grid: runs of tiles in all segments, by row blocks.
template <int SLICES>
INLINE void linear(const Linear& a) {
  prefetch_arguments(a);
  int inputs = a.weights.part[0].inputs, first_row = block_y() * BUILT_ROWS;
  project_decode<SLICES, BLOCK_TILES>(
      a.weights, block_x(), {0, inputs / GROUP}, a.rows.fixed - first_row,
      rows_of(input_of(a), inputs, first_row, a.rows.fixed),
      [&](int row, int column, float value)
          LAMBDA { a.y[(first_row + row) * a.weights.outputs + column] = value * a.scale; },
      a.norm);
}

DECODE_KERNEL(LINEAR_THREADS, 4) linear_decode(Linear a) { linear<LINEAR_SLICES>(a); }

// Few outputs make too few blocks to keep enough loads in flight, so each block has more waves.
LONG_KERNEL(LONG_THREADS) linear_long_decode(Linear a) { linear<LONG_SLICES>(a); }

// W x, added into the residual streams. Grid: runs of tiles.
template <int SLICES>
INLINE void linear_add(const Linear& a) {
  prefetch_arguments(a);
  static SHARED SliceSums<BLOCK_TILES, SLICES> sums;
  const Matrix& w = a.weights.part[0];
  int tile = block_x() * BLOCK_TILES;
  Groups groups = all_groups(w).part(uniform(wave_index()), SLICES);
  prefetch_tiles<BLOCK_TILES>(w, 0, tile * TILE, groups);
  await_earlier_kernels();
  StreamUpdate first(a.into, tile), second(a.into, tile + BLOCK_TILES - 1);
  sums.put(wave_index(),
           DecodeProduct<BLOCK_TILES>(w, 0, tile * TILE, groups, rows_of(a.x, w.inputs, 0, a.rows.fixed)));
  sync_shared();
  if (!first.needed(a.into)) return;
  first.add(a.into, sums.total(0, SLICES) * a.scale);
  if constexpr (BLOCK_TILES > 1) second.add(a.into, sums.total(0, SLICES, 1) * a.scale);
}

DECODE_KERNEL(DECODE_THREADS, 2) linear_add_decode(Linear a) { linear_add<MAX_SLICES>(a); }

// For one stream. A wide residual has more tiles than a card has room for at once, unless their blocks are
// smaller.
LONG_KERNEL(LONG_THREADS) linear_add_long_decode(Linear a) { linear_add<LONG_SLICES>(a); }

// y = silu(gate x) * (up x) / GATED_HEADROOM. Grid: runs of tiles.
DECODE_KERNEL(SWIGLU_THREADS, 4) swiglu_decode(Swiglu a) {
  prefetch_arguments(a);
  swiglu_tiles<BLOCK_TILES>(
      a.gate, a.up, a.gelu, 0, block_x() * BLOCK_TILES * TILE, a.rows.fixed,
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

// Kernels that move or re-encode data. Each thread takes one item.
#include "tiles.h"

INLINE int item_index() { return block_x() * PLAIN_THREADS + thread_index(); }

KERNEL(PLAIN_THREADS) copy(Copy a) {
  if (item_index() < a.cells) ((Words<4>*)a.target)[item_index()] = ((const Words<4>*)a.source)[item_index()];
}

// Saves each sequence's last rows in its ring. Grid: columns, by rows from the end of the pass.
KERNEL(PLAIN_THREADS) save_to_ring(Ring r) {
  int row = count_of(r.table.rows) - 1 - block_y(), column = item_index();
  if (row < 0 || column >= r.width) return;
  Span span = span_of(r.table, row);
  RingView(r, span).slot(position_of(span, row))[column] = r.rows[(i64)row * r.stride + column];
}

// Grid: runs of four columns, by rows.
KERNEL(PLAIN_THREADS) tap(Tap a) {
  int row = block_y(), column = 4 * item_index();
  if (column >= a.width) return;
  i64 at = (i64)row * a.width + column;
  float4 values = *(const float4*)(a.residual + at);
  if (keeps_tap(a, row)) *(float4*)(tap_slot(a, row) + column) = values;
  if (a.chunk) *(float4*)(a.chunk + at) = values;
}

// Grid: runs of eight weights, by rows.
KERNEL(PLAIN_THREADS) expand(Expand a) {
  int runs = divide_up(a.part_width, 8), part = item_index() / runs;
  if (part < a.parts) expand_eight(a, block_y(), part, item_index() % runs * 8);
}

// Tiles take the first axis, the only one that is long enough for them.
INLINE int tile_item() { return block_y() * PLAIN_THREADS + thread_index(); }

// Grid: tiles, by the blocks of a tile. Rows past the end repeat the last.
KERNEL(PLAIN_THREADS) repack(Repack a) {
  with_format(a.format, [&]<class Format>(Format) LAMBDA {
    int output = tile_item() % TILE, group = tile_item() / TILE * BLOCK_GROUPS<Format>,
        first = block_x() * TILE;
    if (group * GROUP >= a.inputs) return;
    FileBlock<Format> from(a.source + (i64)min(first + output, a.outputs - 1) * a.row_bytes, group);
    TiledBlock<Format>(a.target + (i64)first * a.row_bytes, output, group).fill(from);
  });
}

// Grid: tiles, by the groups of a tile.
KERNEL(PLAIN_THREADS) requantize(Requantize a) {
  int output = tile_item() % TILE, column = tile_item() / TILE * GROUP, first = block_x() * TILE;
  if (column >= a.source.inputs) return;
  float8 weights[GROUP / 8] = {};
  with_format(a.source.format, [&]<class Format>(Format) LAMBDA {
    TiledBlock<Format> from(tile_start(a.source, 0, first), output, column / GROUP);
    UNROLL for (int i = 0; i < GROUP / 8; i++)
      weights[i] = dequantize<Format>(from, column + 8 * i);
  });
  alignas(Q4_0::Edge) u8 block[Q4_0::BYTES];
  Q4_0::encode(weights, block);
  const u8* tile = a.target + (i64)first * (a.source.inputs / Q4_0::WEIGHTS * Q4_0::BYTES);
  TiledBlock<Q4_0>(tile, output, column / GROUP).fill({block, 0});
}

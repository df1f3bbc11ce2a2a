// Kernels that move or re-encode data. Each thread takes one item.
#include "tiles.h"

INLINE int item_index() { return block_x() * PLAIN_THREADS + thread_index(); }

KERNEL(PLAIN_THREADS) copy(Copy a) {
  if (item_index() < a.cells) ((Words<4>*)a.target)[item_index()] = ((const Words<4>*)a.source)[item_index()];
}

// Saves the pass's last rows in the ring. Grid: columns by rows from the end.
KERNEL(PLAIN_THREADS) remember(History h) {
  int row = h.row_count - 1 - block_y(), column = item_index();
  if (column < h.width) ring_slot(h, h.cursor->position + row)[column] = h.rows[(i64)row * h.stride + column];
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
    TiledBlock<Format> to(a.target + (i64)first * a.row_bytes, output, group);
    constexpr int BODY_END = Format::BODY_AT + Format::BODY_BYTES;
    _Pragma("unroll 4") for (int byte = Format::BODY_AT; byte < BODY_END; byte += CELL_BYTES) {
      to.set_cell(byte, from.cell(byte));
    }
    UNROLL for (int byte = 0; byte < Format::BYTES; byte += sizeof(typename Format::Edge)) {
      if (byte < Format::BODY_AT || byte >= BODY_END) to.set_edge(byte, from.edge(byte));
    }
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
  Words<4> body;
  half scale = Q4_0::encode(weights, body);
  TiledBlock<Q4_0> to(a.target + (i64)first * (a.source.inputs / Q4_0::WEIGHTS * Q4_0::BYTES), output,
                      column / GROUP);
  to.set_edge(0, bits<Q4_0::Edge>(scale));
  to.set_cell(Q4_0::BODY_AT, body.xy);
  to.set_cell(Q4_0::BODY_AT + CELL_BYTES, body.zw);
}

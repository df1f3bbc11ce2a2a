// Kernels that move or re-encode data. Each thread takes one item.
#include "grid_tiles.h"

INLINE int item_index() { return block_x() * PLAIN_THREADS + thread_index(); }

KERNEL(PLAIN_THREADS) copy(Copy a) {
  await_earlier_kernels();
  if (item_index() < a.cells) ((Words<4>*)a.target)[item_index()] = ((const Words<4>*)a.source)[item_index()];
}

// Saves each sequence's last rows in its ring. Grid: columns, by rows from the end of the pass.
KERNEL(PLAIN_THREADS) save_to_ring(Ring r) {
  int row = count_of(r.table.rows) - 1 - block_y(), column = item_index();
  if (row < 0 || column >= r.width) return;
  Span span = span_of(r.table, row);
  i64 at = (i64)row * r.stride + column;
  RingView(r, span).slot(position_of(span, row))[column] = r.half_rows ? r.half_rows[at] : r.rows[at];
}

// Grid: runs of four columns, by rows.
KERNEL(PLAIN_THREADS) tap(Tap a) {
  await_earlier_kernels();
  int row = block_y(), column = 4 * item_index();
  if (column >= a.width) return;
  i64 at = (i64)row * a.width + column;
  float4 values = *(const float4*)(a.residual + at);
  if (keeps_tap(a, row)) *(float4*)(tap_slot(a, row) + column) = values;
  if (a.chunk) *(float4*)(a.chunk + at) = values;
}

// Grid: runs of eight weights, by rows.
KERNEL(PLAIN_THREADS) expand(Expand a) {
  await_earlier_kernels();
  int runs = divide_up(a.part_width, 8), part = item_index() / runs;
  if (part < a.parts) expand_eight(a, block_y(), part, item_index() % runs * 8);
  int padding = a.copies * a.parts * a.part_width + item_index();
  if (a.halves && padding < a.stride) a.halves[(i64)block_y() * a.stride + padding] = 0;
}

// Tiles take the first axis, the only one that is long enough for them.
INLINE int tile_item() { return block_y() * PLAIN_THREADS + thread_index(); }

// A lane writes its words of one plane, for the steps that are stored together from `first` on.
template <class Format, class P>
INLINE void fill_plane(u32* block, u32 first, auto codes_of) {
  Words<P::LANE_WORDS> words = 0;
  u32 start = P::quad(first, lane_index(), 0);
  UNROLL for (u32 i = 0; i < P::STEPS * SHARES; i++) {
    Words<2> codes = codes_of(first + i / SHARES, i % SHARES);
    UNROLL for (u32 quad = 2 * i; quad < 2 * i + 2; quad++)
      words[quad * P::BITS / 8] |= P::placed(codes[quad % 2], P::shift(start + quad));
  }
  if constexpr (P::STEPS * P::STEP_QUADS * P::BITS < 8)
    words[0] |= exchange<1>(+words[0]);  // two lanes share it
  *(decltype(words)*)(block + P::word(start)) = words;
}

// A wave writes one block of a tile. `from(output)` is a row's block in the file.
template <class Format>
INLINE void fill_records(u8* block, auto from) {
  using Records = GridRecords<Format>;
  int lane = lane_index();
  if (lane < TILE) *Records::factor(block, 0, lane) = bits<half>((unsigned short)Format::factor(from(lane)));
  _Pragma("nounroll") for (u32 first = 0; first < BLOCK_GROUPS<Format>; first += BUNDLE_GROUPS) {
    Records records;
    UNROLL for (int s = 0; s < SHARES; s++)
      records.encode(s, from(lane_output(lane) + s % LANE_OUTPUTS), first + share_piece(lane, s));
    records.store(block, first, lane);
  }
}

// Grid: tiles, by runs of a tile's blocks, of which a wave takes one. Rows past the end repeat the last.
KERNEL(PLAIN_THREADS) repack(Repack a) {
  with_format(a.format, [&]<class Format>(Format) LAMBDA {
    int lane = lane_index(), first = block_x() * TILE,
        group = uniform(tile_item() / WAVE) * BLOCK_GROUPS<Format>;
    if (group * GROUP >= a.inputs) return;
    auto from = [&](int output) LAMBDA {
      return FileBlock<Format>(a.source + (i64)min(first + output, a.outputs - 1) * a.row_bytes, group);
    };
    TiledBlock<Format> to(a.target + (i64)first * a.row_bytes, lane % TILE, group);
    if constexpr (HasGrid<Format>) {
      fill_records<Format>((u8*)to.start, from);
    } else if (lane < TILE) {
      to.fill_unplaned(from(lane));
    }
    if constexpr (Format::CODE_BITS) {
      auto codes_of = [&](u32 step, int share) LAMBDA {
        u32 column = column_of<Format>(step, share_piece(lane, share));
        return Format::codes(from(lane_output(lane) + share % LANE_OUTPUTS), column / GROUP, column % GROUP);
      };
      _Pragma("nounroll") for (u32 step = 0; step < BLOCK_GROUPS<Format>; step += LowPlane<Format>::STEPS) {
        fill_plane<Format, LowPlane<Format>>((u32*)to.start, step, codes_of);
        if constexpr (HighPlane<Format>::BITS)
          fill_plane<Format, HighPlane<Format>>((u32*)to.start, step, codes_of);
      }
    }
  });
}

// Grid: changes, by runs of a row's groups.
KERNEL(WAVE) requantize(Requantize a) {
  int entry = a.changes[2 * block_x()], row = a.changes[2 * block_x() + 1];
  int column = (block_y() * WAVE + thread_index()) * GROUP;
  if (column >= a.source.inputs) return;
  if (column == 0) a.tokens[entry] = row;
  float8 weights[GROUP / 8] = {};
  with_format(a.source.format, [&]<class Format>(Format) LAMBDA {
    const u8* tile = tile_start(a.source, 0, row);
    if constexpr (HasGrid<Format>) {
      dequantize_group<Format>(tile, row % TILE, column / GROUP, weights);
    } else {
      TiledBlock<Format> from(tile, row % TILE, column / GROUP);
      UNROLL for (int i = 0; i < GROUP / 8; i++)
        weights[i] = dequantize<Format>(from, column + 8 * i);
    }
  });
  alignas(Q4_0::Edge) u8 block[Q4_0::BYTES];
  Q4_0::encode(weights, block);
  const u8* tile = a.target + (i64)(entry - entry % TILE) * (a.source.inputs / Q4_0::WEIGHTS * Q4_0::BYTES);
  TiledBlock<Q4_0> to(tile, entry % TILE, column / GROUP);
  FileBlock<Q4_0> from(block, 0);
  to.fill_unplaned(from);
  using Nibbles = LowPlane<Q4_0>;
  UNROLL for (u32 at = 0; at < GROUP; at += PIECE) {
    Words<2> codes = Q4_0::codes(from, 0, at);
    ((u32*)to.start)[Nibbles::word(to.quad_in<Nibbles>(0, at))] = codes.x | codes.y << 4;
  }
}

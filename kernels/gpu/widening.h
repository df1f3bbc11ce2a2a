// From a tile's bytes to the halves that the matrix instruction takes. Loading and widening are apart, so
// that many loads are in flight before the first is waited for.
#pragma once

#include "tiles.h"

// The bytes of `table` that the nibbles in each byte of `codes` pick.
INLINE u32 look_up(u32 codes, Words<4> table) {
  u32 within = codes & 7 * ONES;
  return gather_bytes(gather_bytes(table.x, table.y, within), gather_bytes(table.z, table.w, within),
                      0x03020100 | (codes >> 1 & 4 * ONES));
}

// A byte placed under the exponent of 1024 reads as the half 1024 + byte.
template <class Format>
INLINE half8 widen(auto block, u32 group, u32 at) {
  constexpr u32 EXPONENTS = 0x64646464, SIGNS = Format::SIGNED ? 128 * ONES : 0;
  constexpr half BIAS = 1024 + Format::ZERO + Format::MIDDLE + (Format::SIGNED ? 128 : 0);
  Words<2> bytes = Format::codes(block, group, at);
  if constexpr (HasLevels<Format>) {
    Words<4> levels = bits<Words<4>>(Vector<u64, 2>{Format::LOW_LEVELS, Format::HIGH_LEVELS}) ^ SIGNS;
    bytes = {look_up(bytes.x, levels), look_up(bytes.y, levels)};
  } else {
    bytes ^= SIGNS;
  }
  Words<4> biased = {pick_bytes<0x4140>(bytes.x, EXPONENTS), pick_bytes<0x4342>(bytes.x, EXPONENTS),
                     pick_bytes<0x4140>(bytes.y, EXPONENTS), pick_bytes<0x4342>(bytes.y, EXPONENTS)};
  half8 codes = bits<half8>(biased) - BIAS;
  float scale = Format::scale(block, group, at);
  if constexpr (HasOffset<Format>) {
    // Counting from the middle code keeps both terms small, and so their rounding to halves.
    float offset = Format::offset(block, group, at);
    if constexpr (Format::MIDDLE) offset = fma(scale, (float)Format::MIDDLE, offset);
    return fma(codes, half8((half)scale), half8((half)offset));
  }
  return codes * (half)scale;
}

// One piece of each of a lane's outputs, between its load and its use.
template <class Format, bool ONCE, bool = Format::QUANTIZED>
struct Piece {
  half8 values[LANE_OUTPUTS];

  INLINE void load(const u8* tile, int output, u32 group, u32 at) {
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      TiledBlock<Format, ONCE> block(tile, output, o, group);
      values[o] = __builtin_convertvector(Format::values(block, at), half8);
    }
  }
  INLINE half8 widened(int output, u32, u32) { return values[output]; }
};

// `load` rehearses the widening, and keeps whatever the format asks for; `widened` answers the same requests
// from what was kept. The compiler drops the rehearsal's arithmetic, and merges the requests that repeat.
template <class Format, bool ONCE>
struct Piece<Format, ONCE, true> {
  static constexpr int MOST_CELLS = 2, MOST_EDGES = 6;
  Vector<u64, LANE_OUTPUTS> cells[MOST_CELLS];
  Vector<u32, LANE_OUTPUTS> word;
  Vector<typename Format::Edge, LANE_OUTPUTS> edges[MOST_EDGES];

  struct Requests {
    int cells = 0, edges = 0;
  };

  template <bool LOADING>
  struct Block : OneRow<Format> {
    Piece& piece;
    Requests& made;
    TiledBlock<Format, ONCE> source;

    INLINE Words<2> cell(u32 byte) const {
      if (LOADING) piece.cells[made.cells] = source.load(source.template body_at<u64>(byte));
      return bits<Words<2>>((u64)piece.cells[made.cells++][source.slot]);
    }
    INLINE u32 word(u32 byte) const {
      if (LOADING) piece.word = source.load(source.template body_at<u32>(byte));
      return piece.word[source.slot];
    }
    INLINE u32 edge(u32 byte) const {
      if (LOADING) piece.edges[made.edges] = source.load(source.edges_at(byte));
      return piece.edges[made.edges++][source.slot];
    }
    static INLINE float byte_as_float(u32 word, u32 byte) { return ::byte_as_float(word, byte); }
  };

  INLINE void load(const u8* tile, int output, u32 group, u32 at) {
    Requests made;
    widen<Format>(Block<true>{{}, *this, made, {tile, output, 0, group}}, group % BLOCK_GROUPS<Format>, at);
  }
  INLINE half8 widened(int output, u32 group, u32 at) {
    Requests made;
    return widen<Format>(Block<false>{{}, *this, made, {nullptr, 0, output, 0}}, group % BLOCK_GROUPS<Format>,
                         at);
  }
};

// Each format's loop asks anew. Otherwise all their addresses are computed ahead of an outer loop, and spill.
INLINE int lane_for_format() { return from_here(thread_index()) & (WAVE - 1); }

// A lane's share of one group of one tile.
template <class Format, bool ONCE>
struct PackedFragment {
  Piece<Format, ONCE> pieces[LANE_PIECES];

  INLINE void load(const u8* tile, int group, int lane) {
    __builtin_assume(group >= 0 && group < 1 << 20);
    UNROLL for (int p = 0; p < LANE_PIECES; p++)
      pieces[p].load(tile, lane_output(lane), group, lane_piece(lane, p) * PIECE);
  }

  INLINE WeightFragment widened(int group, int lane) {
    WeightFragment w;
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      UNROLL for (int p = 0; p < LANE_PIECES; p++)
        w.at[o][p] = pieces[p].widened(o, group, lane_piece(lane, p) * PIECE);
    }
    return w;
  }
};

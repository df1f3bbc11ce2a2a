// Weights times activations, for every format and op.
//
// On upload a matrix is cut into tiles of TILE rows, and the rows' blocks are interleaved cell by cell, with
// their edges after them. A wave then reads one contiguous run per step. It widens the weights to half
// precision in registers and hands them to the matrix instruction, which treats each input row alike: a row's
// sums are the same bits whatever rows lie beside it.
#pragma once

#include "../formats/formats.h"
#include "math.h"

constexpr int CELL_BYTES = 8;

// The block that holds input `column` of one row of a tile. ONCE says that no other wave will read it.
template <class Format, bool ONCE = false>
struct TiledBlock {
  const u8* start;
  int output, slot;  // the row is output + slot, and `output` is a multiple of LANE_OUTPUTS

  INLINE TiledBlock(const u8* tile, int output, int slot, u32 column)
      : start(tile + column / Format::WEIGHTS * (TILE * Format::BYTES)), output(output), slot(slot) {}

  INLINE TiledBlock(const u8* tile, int row, u32 column)
      : TiledBlock(tile, row - row % LANE_OUTPUTS, row % LANE_OUTPUTS, column) {}

  INLINE const u8* cells(u32 byte) const { return start + byte * TILE + output * CELL_BYTES; }
  INLINE const u8* edges() const { return start + TILE * BODY_BYTES<Format> + output * Format::EDGE_BYTES; }
  INLINE const u8* cell(u32 byte) const { return cells(byte) + slot * CELL_BYTES; }
  INLINE const u8* edge_start() const { return edges() + slot * Format::EDGE_BYTES; }

  // One load brings the neighbouring items of all of a lane's outputs.
  template <class T>
  INLINE T with_neighbours(const u8* at) const {
    auto* all = (const Vector<T, LANE_OUTPUTS>*)at;
    return (ONCE ? load_once(all) : *all)[slot];
  }

  template <int WORDS>
  INLINE Words<WORDS> body(u32 byte) const {
    Vector<u64, WORDS / 2> words;
    UNROLL for (int i = 0; i < WORDS / 2; i++)
      words[i] = with_neighbours<u64>(cells(byte + i * CELL_BYTES));
    return bits<Words<WORDS>>(words);
  }

  template <class T>
  INLINE T edge(int byte) const {
    if constexpr (sizeof(T) == Format::EDGE_BYTES) return with_neighbours<T>(edges());
    return *(const T*)(edge_start() + byte);
  }
};

INLINE const u8* tile_start(const Matrix& w, int expert, int output) {
  return w.data + expert * w.expert_bytes + (i64)(output / TILE * TILE) * w.row_bytes;
}

// One piece of weights between its load and its use.
template <class Format, bool = Format::QUANTIZED>
struct Piece {
  half8 values;

  template <class Block>
  INLINE void load(Block block, int first) {
    values = __builtin_convertvector(Format::values(block, first), half8);
  }
  INLINE half8 widened() const { return values; }
};

template <class Format>
struct Piece<Format, true> {
  Words<2> codes;
  half scale;

  template <class Block>
  INLINE void load(Block block, int first) {
    codes = Format::template codes<2>(block, first);
    scale = Format::scale(block, first);
  }

  // A byte placed under the exponent of 1024 reads as the half 1024 + byte.
  INLINE half8 widened() const {
    constexpr u32 EXPONENTS = 0x64646464, SIGNS = Format::SIGNED ? 0x80808080 : 0;
    constexpr half BIAS = 1024 + Format::ZERO + (Format::SIGNED ? 128 : 0);
    Words<2> bytes = codes ^ SIGNS;
    Words<4> biased = {pick_bytes<0x4140>(bytes.x, EXPONENTS), pick_bytes<0x4342>(bytes.x, EXPONENTS),
                       pick_bytes<0x4140>(bytes.y, EXPONENTS), pick_bytes<0x4342>(bytes.y, EXPONENTS)};
    return (bits<half8>(biased) - BIAS) * scale;
  }
};

// A lane's share of one group of one tile.
template <class Format, bool ONCE>
struct PackedFragment {
  Piece<Format> at[LANE_OUTPUTS][LANE_PIECES];

  INLINE void load(const u8* tile, int group) {
    __builtin_assume(group >= 0 && group < 1 << 20);
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      TiledBlock<Format, ONCE> block(tile, lane_output(0), o, group * GROUP);
      UNROLL for (int p = 0; p < LANE_PIECES; p++)
        at[o][p].load(block, group * GROUP % Format::WEIGHTS + lane_piece(p) * PIECE);
    }
  }

  INLINE WeightFragment widened() const {
    WeightFragment w;
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      UNROLL for (int p = 0; p < LANE_PIECES; p++)
        w.at[o][p] = at[o][p].widened();
    }
    return w;
  }
};

// `input(row, column)` gives eight halves.
template <int ROWS, class Input>
INLINE InputFragment<ROWS> load_inputs(int first_row, int column, Input input) {
  InputFragment<ROWS> x;
  UNROLL for (int r = 0; r < LANE_ROWS<ROWS>; r++) {
    UNROLL for (int p = 0; p < LANE_PIECES; p++) {
      x.at[r][p] = input(first_row + lane_row(r) % ROWS, column + lane_piece(p) * PIECE);
    }
  }
  return x;
}

INLINE half8 eight_halves(const half* at) { return *(const half8*)at; }

// Rows of a [rows, stride] array from `first` on. Rows past the end repeat the last.
INLINE auto rows_of(const half* x, int stride, int first, int rows) {
  return [=](int row, int column)
             LAMBDA { return eight_halves(x + (i64)min(first + row, rows - 1) * stride + column); };
}

// Which matrix a block works on, when each block takes OUTPUTS outputs.
template <int OUTPUTS>
struct Segment {
  int index = 0, first_output, column = 0;

  INLINE Segment(const Segments& weights, int block) {
    for (; index + 1 < weights.count; index++) {
      int outputs = weights.part[index].outputs, blocks = divide_up(outputs, OUTPUTS);
      if (block < blocks) break;
      block -= blocks;
      column += outputs;
    }
    first_output = block * OUTPUTS;
  }
};

struct Groups {
  int begin, end;

  // Part `slice` of `slices` near-equal parts.
  INLINE Groups part(int slice, int slices) const {
    int step = divide_up(end - begin, slices);
    return {begin + slice * step, min(begin + (slice + 1) * step, end)};
  }
};

INLINE Groups all_groups(const Matrix& w) { return {0, w.inputs / GROUP}; }

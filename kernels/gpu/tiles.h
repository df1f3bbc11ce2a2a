// The operands of the matrix instruction, for every format and op.
//
// On upload a matrix is cut into tiles of TILE rows, and the rows' blocks are interleaved cell by cell, with
// their edges after them. A wave then reads one contiguous run per step. It widens the weights to half
// precision (widening.h) and hands them to the matrix instruction, which treats each input row alike: a row's
// sums are the same bits whatever rows lie beside it.
#pragma once

#include "../formats/formats.h"
#include "math.h"

constexpr int CELL_BYTES = 8;

// The block that holds a `group` of one row of a tile. ONCE says that no other wave will read it.
template <class Format, bool ONCE = false>
struct TiledBlock : OneRow<Format> {
  using Edge = Format::Edge;
  const u8* start;
  int output, slot;  // the row is output + slot, and `output` is a multiple of LANE_OUTPUTS

  INLINE TiledBlock(const u8* tile, int output, int slot, u32 group)
      : start(tile + group / BLOCK_GROUPS<Format> * (TILE * Format::BYTES)), output(output), slot(slot) {}

  INLINE TiledBlock(const u8* tile, int row, u32 group)
      : TiledBlock(tile, row - row % LANE_OUTPUTS, row % LANE_OUTPUTS, group) {}

  // One load brings the neighbouring items of all of a lane's outputs.
  template <class T>
  using Neighbours = Vector<T, LANE_OUTPUTS>;

  // A body is in cells, or in words if it is nibbles.
  template <class Unit>
  INLINE Neighbours<Unit>* body_at(u32 byte) const {
    return (Neighbours<Unit>*)(start + (byte - Format::BODY_AT) * TILE + output * sizeof(Unit));
  }
  INLINE Neighbours<Edge>* edges_at(u32 byte) const {
    u32 place = byte < Format::BODY_AT ? Format::BODY_BYTES + byte : byte;
    return (Neighbours<Edge>*)(start + place * TILE + output * sizeof(Edge));
  }

  template <class T>
  static INLINE T load(const T* at) {
    return ONCE ? load_once(at) : *at;
  }

  template <int COUNT>
  INLINE Words<2 * COUNT> cells(u32 byte) const {
    Vector<u64, COUNT> words;
    UNROLL for (int i = 0; i < COUNT; i++)
      words[i] = load(body_at<u64>(byte + i * CELL_BYTES))[slot];
    return bits<Words<2 * COUNT>>(words);
  }
  INLINE Words<2> cell(u32 byte) const { return cells<1>(byte); }
  INLINE u32 word(u32 byte) const { return load(body_at<u32>(byte))[slot]; }
  INLINE u32 edge(u32 byte) const { return load(edges_at(byte))[slot]; }

  INLINE void fill(FileBlock<Format> from) const {
    constexpr int BODY_END = Format::BODY_AT + Format::BODY_BYTES;
    if constexpr (HasNibbles<Format>) {
      _Pragma("unroll 4") for (u32 at = 0; at < Format::WEIGHTS; at += PIECE) {
        Words<2> codes = nibbles(from, Format::BODY_AT + at / GROUP * (GROUP / 2), at % GROUP);
        ((u32*)body_at<u32>(Format::BODY_AT + at / 2))[slot] = codes.x | codes.y << 4;
      }
    } else {
      _Pragma("unroll 4") for (int byte = Format::BODY_AT; byte < BODY_END; byte += CELL_BYTES) {
        ((Words<2>*)body_at<u64>(byte))[slot] = from.cell(byte);
      }
    }
    UNROLL for (int byte = 0; byte < Format::BYTES; byte += sizeof(Edge)) {
      if (byte < Format::BODY_AT || byte >= BODY_END) ((Edge*)edges_at(byte))[slot] = from.edge(byte);
    }
  }
};

INLINE const u8* tile_start(const Matrix& w, int expert, int output) {
  return w.data + expert * w.expert_bytes + (i64)(output / TILE * TILE) * w.row_bytes;
}

// `input(row, column)` gives eight halves.
template <int ROWS, class Input>
INLINE InputFragment<ROWS> load_inputs(int first_row, int column, Input input) {
  InputFragment<ROWS> x;
  UNROLL for (int r = 0; r < LANE_ROWS<ROWS>; r++) {
    UNROLL for (int p = 0; p < LANE_PIECES; p++) {
      x.at[r][p] = input(first_row + lane_row(r) % ROWS, column + lane_piece(lane_index(), p) * PIECE);
    }
  }
  return x;
}

// The same, for halves that take the place of a tile of weights.
template <class Input>
INLINE WeightFragment load_weights(int first_row, int column, Input input) {
  WeightFragment w;
  UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
    UNROLL for (int p = 0; p < LANE_PIECES; p++) {
      w.at[o][p] =
          input(first_row + lane_output(lane_index()) + o, column + lane_piece(lane_index(), p) * PIECE);
    }
  }
  return w;
}

// Added to a row of halves in shared memory, so that the rows which a wave reads together lie in different
// banks.
constexpr int ROW_PADDING = LANE_PIECES == 1 ? GROUP : PIECE;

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

  // Neighbouring parts move their common bound alike, so they still cover each group once.
  INLINE Groups in_whole(int bundle) const {
    return {(begin + bundle - 1) & -bundle, (end + bundle - 1) & -bundle};
  }
};

INLINE Groups all_groups(const Matrix& w) { return {0, w.inputs / GROUP}; }

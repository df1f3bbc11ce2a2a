// The operands of the matrix instruction, for every format and op.
//
// On upload a matrix is cut into tiles of TILE rows. A block of all those rows is stored together, with no
// byte added: first the codes, in the order in which a wave's lanes want them, and then the edges. A wave
// widens the weights to half precision (widening.h) and hands them to the matrix instruction, which treats
// each input row alike: a row's sums are the same bits whatever rows lie beside it.
#pragma once

#include "../formats/formats.h"
#include "math.h"

constexpr int CELL_BYTES = 8;

// A long block's scales are costly to unpack, so its groups are multiplied in bundles: step s of a bundle
// takes piece s of each group. A lane then stays in one group, and unpacks that scale once.
template <class Format>
constexpr int BUNDLE = BLOCK_GROUPS<Format> > BUNDLE_GROUPS ? BUNDLE_GROUPS : 1;
static_assert(BUNDLE_GROUPS == GROUP_PIECES);

// The first input of one piece of a matrix step.
template <class Format>
INLINE u32 column_of(u32 step, u32 piece) {
  constexpr u32 STEPS = BUNDLE<Format>;
  return step / STEPS * STEPS * GROUP + (piece * STEPS + step % STEPS) * PIECE;
}

// BITS of every code of a block, from its bit FIRST on. The same bits of four codes, a quad, lie in the four
// bytes of a word, so that a shift and a mask bring them out. A lane's quads for STEPS steps are neighbours.
template <class Format, int FIRST, int BITS_>
struct Plane {
  static constexpr u32 BITS = BITS_, STEPS = BUNDLE<Format> > 1 ? 2 : 1, STEP_QUADS = 2 * SHARES;
  static constexpr u32 START = FIRST * Format::WEIGHTS * TILE / 32;  // in words
  static constexpr u32 LANE_WORDS = (STEPS * STEP_QUADS * BITS + 7) / 8;

  // The first quad of a share of one of the block's steps.
  static INLINE u32 quad(u32 step, u32 lane, u32 share) {
    return ((step / STEPS * WAVE + lane) * STEPS + step % STEPS) * STEP_QUADS + 2 * share;
  }
  static INLINE u32 word(u32 quad) { return START + quad * BITS / 8; }
  static INLINE u32 shift(u32 quad) { return quad * BITS % 8; }

  static INLINE u32 taken(u32 word, u32 shift) {
    constexpr u32 MASK = ONES * ((1u << BITS) - 1) << FIRST;
    return __builtin_rotateright32(word, shift - FIRST) & MASK;
  }
  static INLINE u32 placed(u32 codes, u32 shift) {
    return (codes >> FIRST & ONES * ((1u << BITS) - 1)) << shift;
  }
};

// Codes of 3, 5 or 6 bits take two planes.
template <class Format>
using LowPlane = Plane<Format, 0,
                       Format::CODE_BITS&(Format::CODE_BITS - 1) ? Format::CODE_BITS & (Format::CODE_BITS - 1)
                                                                 : Format::CODE_BITS>;
template <class Format>
using HighPlane = Plane<Format, LowPlane<Format>::BITS, Format::CODE_BITS - LowPlane<Format>::BITS>;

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

  // Floats have no planes: their rows are interleaved cell by cell.
  INLINE Neighbours<u64>* cells_at(u32 byte) const {
    return (Neighbours<u64>*)(start + byte * TILE + output * CELL_BYTES);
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
      words[i] = load(cells_at(byte + i * CELL_BYTES))[slot];
    return bits<Words<2 * COUNT>>(words);
  }
  INLINE u32 edge(u32 byte) const { return load(edges_at(byte))[slot]; }

  // Where a plane has the first quad of this row's eight weights.
  template <class P>
  INLINE u32 quad_in(u32 group, u32 at) const {
    bool bundled = BUNDLE<Format> > 1;
    u32 share = share_of(output + slot, bundled ? group % BUNDLE_GROUPS : at / PIECE);
    return P::quad(bundled ? group - group % BUNDLE_GROUPS + at / PIECE : group, share / SHARES,
                   share % SHARES);
  }

  INLINE Words<2> codes(u32 group, u32 at) const
    requires(Format::CODE_BITS > 0)
  {
    auto read = [&]<class P>(P) LAMBDA {
      Words<2> found = 0;
      UNROLL for (u32 i = 0; i < 2 * !!P::BITS; i++) {
        u32 quad = quad_in<P>(group, at) + i;
        found[i] = P::taken(((const u32*)start)[P::word(quad)], P::shift(quad));
      }
      return found;
    };
    return read(LowPlane<Format>{}) | read(HighPlane<Format>{});
  }

  // Copies all of a row's block that lies in no plane.
  INLINE void fill_unplaned(FileBlock<Format> from) const {
    constexpr int BODY_END = Format::BODY_AT + Format::BODY_BYTES;
    if constexpr (!Format::QUANTIZED) {
      _Pragma("unroll 4") for (int byte = 0; byte < BODY_END; byte += CELL_BYTES) {
        ((Words<2>*)cells_at(byte))[slot] = from.cell(byte);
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

// `input(row, column)` gives eight halves. A lane's pieces are SPACING apart.
template <int ROWS, int SPACING = PIECE, class Input>
INLINE InputFragment<ROWS> load_inputs(int first_row, int column, Input input) {
  InputFragment<ROWS> x;
  UNROLL for (int r = 0; r < LANE_ROWS<ROWS>; r++) {
    UNROLL for (int p = 0; p < LANE_PIECES; p++) {
      x.at[r][p] = input(first_row + lane_row(r) % ROWS, column + lane_piece(lane_index(), p) * SPACING);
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

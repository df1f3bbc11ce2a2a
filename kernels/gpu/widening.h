// From a tile's bytes to the halves that the matrix instruction takes. Loading and widening are apart, so
// that many loads are in flight before the first is waited for.
#pragma once

#include "grid_widening.h"

// A byte placed under the exponent of 1024 reads as the half 1024 + byte.
constexpr u32 EXPONENTS = 0x64646464;
template <class Format>
constexpr u32 SIGNS = Format::SIGNED ? 128 * ONES : 0;

template <class Format>
INLINE half8 biased_codes(Words<2> bytes) {
  bytes ^= SIGNS<Format>;
  return bits<half8>(Words<4>{pick_bytes<0x4140>(bytes.x, EXPONENTS), pick_bytes<0x4342>(bytes.x, EXPONENTS),
                              pick_bytes<0x4140>(bytes.y, EXPONENTS),
                              pick_bytes<0x4342>(bytes.y, EXPONENTS)});
}

// Eight weights, from their `biased` codes.
template <class Format>
INLINE half8 widen(auto block, u32 column, half8 biased) {
  constexpr half BIAS = 1024 + Format::ZERO + Format::MIDDLE + (Format::SIGNED ? 128 : 0);
  u32 group = column % Format::WEIGHTS / GROUP, at = column % GROUP;
  half8 codes = biased - BIAS;
  float scale = Format::scale(block, group, at);
  if constexpr (HasOffset<Format>) {
    // Counting from the middle code keeps both terms small, and so their rounding to halves.
    float offset = Format::offset(block, group, at);
    if constexpr (Format::MIDDLE) offset = fma(scale, (float)Format::MIDDLE, offset);
    return fma(codes, half8((half)scale), half8((half)offset));
  }
  return codes * (half)scale;
}

// What one piece of each of a lane's outputs needs besides the planes, between its load and its use.
template <class Format, bool ONCE, bool = Format::QUANTIZED>
struct Piece {
  half8 values[LANE_OUTPUTS];

  INLINE void load(const u8* tile, int output, u32 step, u32 piece) {
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      TiledBlock<Format, ONCE> block(tile, output, o, step);
      values[o] = __builtin_convertvector(Format::values(block, piece * PIECE), half8);
    }
  }
  INLINE half8 widened(int output, u32, u32, half8) { return values[output]; }
};

// `load` goes through the widening once, and keeps the edges that the format asks for; `widened` answers the
// same requests from what was kept. The compiler drops the first arithmetic, and merges requests that repeat.
template <class Format, bool ONCE>
struct Piece<Format, ONCE, true> {
  static constexpr int MOST_EDGES = 6;
  Vector<typename Format::Edge, LANE_OUTPUTS> edges[MOST_EDGES];

  template <bool LOADING>
  struct Block : OneRow<Format> {
    Piece& piece;
    int& requests;
    TiledBlock<Format, ONCE> source;

    INLINE u32 edge(u32 byte) const {
      if (LOADING) piece.edges[requests] = source.load(source.edges_at(byte));
      return piece.edges[requests++][source.slot];
    }
    static INLINE float byte_as_float(u32 word, u32 byte) { return ::byte_as_float(word, byte); }
  };

  INLINE void load(const u8* tile, int output, u32 step, u32 piece) {
    int requests = 0;
    widen<Format>(Block<true>{{}, *this, requests, {tile, output, 0, step}}, column_of<Format>(step, piece),
                  0);
  }
  INLINE half8 widened(int output, u32 step, u32 piece, half8 biased) {
    int requests = 0;
    return widen<Format>(Block<false>{{}, *this, requests, {nullptr, 0, output, 0}},
                         column_of<Format>(step, piece), biased);
  }
};

// A lane's words of one plane, for STEPS matrix steps from a multiple of STEPS on.
template <class Format, class P, int STEPS, bool ONCE>
struct PlaneShare {
  static constexpr int LOAD_STEPS = STEPS < P::STEPS ? STEPS : P::STEPS,
                       WORDS = (LOAD_STEPS * P::STEP_QUADS * P::BITS + 7) / 8;
  static constexpr bool WHOLE_WORDS = LOAD_STEPS * P::STEP_QUADS * P::BITS >= 8;
  Words<WORDS + !WORDS> words[STEPS / LOAD_STEPS];

  INLINE void load(const u8* tile, u32 first, u32 lane) {
    UNROLL for (int i = 0; i < STEPS / LOAD_STEPS * !!WORDS; i++) {
      u32 step = first + i * LOAD_STEPS;
      TiledBlock<Format, ONCE> block(tile, 0, step);
      u32 at = P::word(P::quad(step % BLOCK_GROUPS<Format>, lane, 0));
      words[i] = block.load((decltype(+words))((const u32*)block.start + at));
    }
  }

  INLINE u32 word(int step, u32 quad) const {
    return words[step / LOAD_STEPS][(step % LOAD_STEPS * P::STEP_QUADS + quad) * P::BITS / 8];
  }

  INLINE Words<2> codes(u32 first, int step, u32 lane, int share) const {
    Words<2> found = 0;
    UNROLL for (int i = 0; i < 2 * !!WORDS; i++) {
      u32 quad =
          WHOLE_WORDS ? step % LOAD_STEPS * P::STEP_QUADS + 2 * share : P::quad(first + step, lane, share);
      found[i] = P::taken(word(step, 2 * share + i), P::shift(quad + i));
    }
    return found;
  }
};

// The lane's index, made opaque. Otherwise every format's addresses are computed ahead of an outer loop, and
// spill.
INLINE int lane_for_format() { return from_here(thread_index()) & (WAVE - 1); }

// A lane's shares of STEPS matrix steps of one tile, as they are stored. In a bundle, STEPS divides `first`.
template <class Format, int STEPS, bool ONCE>
struct PackedWeights {
  static constexpr int PIECES = SHARES / LANE_OUTPUTS;
  PlaneShare<Format, LowPlane<Format>, STEPS, ONCE> low;
  PlaneShare<Format, HighPlane<Format>, STEPS, ONCE> high;
  static constexpr int APART = BUNDLE<Format> > 1 ? 1 : STEPS;  // in a bundle, all steps need the same edges
  Piece<Format, ONCE> pieces[APART][PIECES];

  // Tells the compiler what it needs to make shifts and offsets constant.
  static INLINE u32 known(u32 first) {
    __builtin_assume(first < 1 << 19);
    return BUNDLE<Format> > 1 ? first & -STEPS : first;
  }

  INLINE void load(const u8* tile, u32 first, int lane) {
    first = known(first);
    low.load(tile, first, lane);
    high.load(tile, first, lane);
    UNROLL for (int i = 0; i < APART * PIECES; i++)
      pieces[i / PIECES][i % PIECES].load(tile, lane_output(lane), first + i / PIECES,
                                          share_piece(lane, i % PIECES));
  }

  INLINE WeightFragment widened(u32 first, int step, int lane) {
    first = known(first);
    half8 shares[SHARES];
    UNROLL for (int s = 0; s < SHARES; s++) {
      half8 biased = 0;
      if constexpr (HasLevels<Format>) {
        Words<4> levels = bits<Words<4>>(Vector<u64, 2>{Format::LOW_LEVELS, Format::HIGH_LEVELS});
        biased = bits<half8>(look_up(low.word(step, 2 * s), levels ^ SIGNS<Format>, EXPONENTS));
      } else if constexpr (Format::CODE_BITS) {
        biased = biased_codes<Format>(low.codes(first, step, lane, s) | high.codes(first, step, lane, s));
      }
      shares[s] = pieces[step % APART][s / LANE_OUTPUTS].widened(s % LANE_OUTPUTS, first + step,
                                                                 share_piece(lane, s), biased);
    }
    return from_shares(shares);
  }
};

template <HasGrid Format, int STEPS, bool ONCE>
struct PackedWeights<Format, STEPS, ONCE> : GridWeights<Format, STEPS> {};

// Four weight rows share every vector, two lanes each. Unpacking, and the float work on a group, are then
// done once for all four.
#pragma once

#include "../formats/formats.h"
#include "matmul.h"

constexpr int QUAD = 4;
using QuadRows = const u8* [QUAD];
using Longs = Vector<u64, QUAD>;

// A row's cell fills its two lanes, and a word stands in both.
template <class Format>
struct QuadBlock {
  using Edge = Format::Edge;
  FileBlock<Format> rows[QUAD];

  INLINE QuadBlock(const QuadRows& starts, u64 group)
      : rows{{starts[0], group}, {starts[1], group}, {starts[2], group}, {starts[3], group}} {}

  // A body ends in pairs of cells. Both of a pair are loaded together, and the compiler shares the work
  // between them.
  INLINE Words<8> cell(u32 byte) const {
    u32 second = (byte - Format::BODY_AT - Format::BODY_BYTES) & 8;
    auto two = [&](int i) LAMBDA { return rows[i].template read<Vector<u64, 2>>(byte - second); };
    Longs even = __builtin_shufflevector(two(0), two(2), 0, 1, 2, 3);
    Longs odd = __builtin_shufflevector(two(1), two(3), 0, 1, 2, 3);
    return bits<Words<8>>(second ? __builtin_shufflevector(even, odd, 1, 5, 3, 7)
                                 : __builtin_shufflevector(even, odd, 0, 4, 2, 6));
  }

  INLINE Words<8> edge(u32 byte) const {
    Vector<Edge, QUAD> units;
    UNROLL for (int i = 0; i < QUAD; i++)
      units[i] = rows[i].edge(byte);
    return __builtin_convertvector(__builtin_shufflevector(units, units, 0, 0, 1, 1, 2, 2, 3, 3), Words<8>);
  }

  static INLINE float8 byte_as_float(Words<8> words, u32 byte) { return as_float(words >> byte * 8 & 255); }

  template <class Lanes>
  static INLINE Lanes pair(Lanes first, Lanes second) {
    return __builtin_shufflevector(first, second, 0, 9, 2, 11, 4, 13, 6, 15);
  }
};

// One group of a quad, unpacked: weight = scale * code + offset. Signed codes have no offset.
template <bool SIGNED, int SPANS>
struct Quad {
  static constexpr int CELLS = GROUP / 8, SPAN_CELLS = CELLS / SPANS;
  Dots<SIGNED>::Weights codes[CELLS];
  float8 scales[SPANS];
  float8 offsets;  // of each half of the group

  template <int ROWS>
  INLINE void add(i64 group, const InputGroup* const (&x)[ROWS], float8 (&sums)[ROWS]) const {
    UNROLL for (int span = 0; span < SPANS; span++) {
      Dots<SIGNED> dots[ROWS];
      UNROLL for (int cell = span * SPAN_CELLS; cell < (span + 1) * SPAN_CELLS; cell++) {
        UNROLL for (int r = 0; r < ROWS; r++)
          dots[r].add(codes[cell], bits<int8x32>(Longs(load<u64>(x[r][group].codes + 8 * cell))));
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        const InputGroup& input = x[r][group];
        float8 products = __builtin_convertvector(dots[r].total(), float8),
               scale = scales[span] * input.scale;
        if (SIGNED || span) {
          sums[r] = multiply_add(products, scale, sums[r]);
        } else {
          sums[r] += multiply_add(products, scale, offsets * bits<float8>(Longs(load<u64>(input.sums))));
        }
      }
    }
  }
};

template <class Format>
using QuadOf = Quad<Format::SIGNED, GROUP / Format::SPAN>;

template <class Format>
INLINE QuadOf<Format> unpack(QuadBlock<Format> block, u32 group) {
  constexpr int SPANS = GROUP / Format::SPAN;
  QuadOf<Format> quad;
  UNROLL for (int cell = 0; cell < quad.CELLS; cell++) {
    auto codes = bits<int8x32>(Format::codes(block, group, 8 * cell));
    if constexpr (HasLevels<Format>) codes = look_up(codes, Format::LOW_LEVELS, Format::HIGH_LEVELS);
    quad.codes[cell] = Dots<Format::SIGNED>::prepare(codes);
  }
  float8 offsets[SPANS];
  UNROLL for (int span = 0; span < SPANS; span++) {
    quad.scales[span] = Format::scale(block, group, span * Format::SPAN);
    offsets[span] = quad.scales[span] * -Format::ZERO;
    if constexpr (HasOffset<Format>) offsets[span] = Format::offset(block, group, span * Format::SPAN);
  }
  if constexpr (!Format::SIGNED) quad.offsets = block.pair(offsets[0], offsets[SPANS - 1]);
  return quad;
}

// What the IQ1, IQ2 and IQ3 formats share. Their weights come in points of four or eight, which a block picks
// from a grid by number. Such a format has a GRID, and gives these in place of `codes` and `scale`:
//   point     its number, or a cell with two if a point has four weights
//   signs     the low eight bits negate a weight each, or one bit negates a ternary point's shift
//   subscale  scale = factor * UNIT * (2 * subscale + 1)
#pragma once

#include "block.h"

template <int WORDS>
struct alignas(8) WordTable {
  u32 words[WORDS];
};

// A digit for each weight of each point: its place among the `levels`.
template <int POINTS_, int WEIGHTS_>
struct Grid {
  static constexpr int POINTS = POINTS_, WEIGHTS = WEIGHTS_;
  u8 levels[8];
  char digits[POINTS * WEIGHTS + 1];

  // An entry of so many BITS a weight for each point. placed(digit, i) gives the bits of its weight i.
  template <int BITS>
  constexpr auto table(auto placed) const {
    constexpr int WORDS = WEIGHTS * BITS / 32;
    WordTable<POINTS * WORDS> table = {};
    // Every module's compiler runs this, slowly, so the inner loop only looks up.
    u64 known[WEIGHTS]['8'] = {};
    for (int i = 0; i < 8 * WEIGHTS; i++) known[i / 8]['0' + i % 8] = placed(i % 8, i / 8);
    u32* word = table.words;
    for (const char* digit = digits; *digit;) {
      u64 entry = 0;
      for (auto& of_digit : known) entry |= of_digit[+*digit++];
      for (int i = 0; i < WORDS; i++) *word++ = entry >> 32 * i;
    }
    return table;
  }
};

template <const auto& GRID>
TABLE auto GRID_LEVELS =
    GRID.template table<8>([](u32 digit, int i) { return (u64)GRID.levels[digit] << 8 * i; });

enum class Signs {
  EACH,  // a bit for each weight
  EVEN,  // the same, but a block leaves out the eighth, which makes the negative weights an even number
  POINT_SHIFT,  // a ternary point is shifted up or down by an eighth
  GROUP_SHIFT,  // the same, and all of a group's alike
};

// Seven signs, and the eighth.
INLINE auto with_parity(auto signs) {
  auto parity = signs ^ signs >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return signs | parity << 7;
}

template <class Format, int BYTES, const auto& GRID_, Signs SIGNS_>
struct GridFormat : QuantizedFormat<256, BYTES> {
  static constexpr auto& GRID = GRID_;
  static constexpr Signs SIGNS = SIGNS_;
  static constexpr bool SIGNED = SIGNS == Signs::EACH || SIGNS == Signs::EVEN, TUNED = false;
  static constexpr int ZERO = SIGNED ? 0 : 9;  // a ternary code counts eighths
  static constexpr float UNIT = 0.125f;

  // A half, in the low bits.
  static INLINE auto factor(auto block) { return block.edge(0); }

  // Where GRID_LEVELS has the eight weights.
  static INLINE auto words_of(auto block, auto point) {
    if constexpr (GRID.WEIGHTS == 8) {
      return block.pair(2 * point, 2 * point + 1);
    } else {
      return point;
    }
  }

  static INLINE auto codes(auto block, u32 group, u32 at) {
    auto places = words_of(block, Format::point(block, group, at)), levels = places;
    auto signs = Format::signs(block, group, at);
    UNROLL for (u32 i = 0; i < sizeof levels / sizeof(u32); i++)
      levels[i] = GRID_LEVELS<GRID_>.words[places[i]];
    if constexpr (SIGNED) {
      // No magnitude is zero, so nothing carries.
      auto negative = spread_bits(block, signs);
      return ((levels ^ (128 * ONES - negative)) + negative) ^ 128 * ONES;
    } else {
      auto shift = (signs - 1) & 2 * ONES;
      return levels + block.pair(shift, shift);
    }
  }

  static INLINE auto scale(auto block, u32 group, u32 at) {
    return low_half(Format::factor(block)) * Format::UNIT *
           as_float(2 * Format::subscale(block, group, at) + 1);
  }
};

template <class Format>
concept HasGrid = requires { Format::GRID; };

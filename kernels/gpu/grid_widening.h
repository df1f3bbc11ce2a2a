// From the records of a format with a grid to halves. Lanes read a grid's table at random, at a cost that
// grows with its size, so no table holds whole halves. Each kind of grid has its own way to make them from
// less.
#pragma once

#include "grid_tiles.h"

using half2 = Vector<half, 2>;

// The words of a table's entry for eight weights.
constexpr int POINT_WORDS = SELECTOR_BITS / 4;

// Three levels: each weight's digit, as a selector. Nibbles are ordered as the records' signs are.
template <const auto& GRID>
TABLE auto GRID_SELECTORS = GRID.template table<SELECTOR_BITS>(
    [](u32 digit, int i) { return (u64)digit << (POINT_WORDS > 1 ? 8 * i : i % 4 * 8 + i / 4 * 4); });

// Eight levels: each weight's level, times the power of two that fills a byte.
template <const auto& GRID>
constexpr int FILLING = 1 << __builtin_clzg(GRID.levels[7]);
template <const auto& GRID>
TABLE auto GRID_MAGNITUDES =
    GRID.template table<8>([](u32 digit, int i) { return (u64)GRID.levels[digit] * FILLING<GRID> << 8 * i; });

// Ternary: the top two bits of the half -2, 0 or 2. They lead a byte, or else lie a shift away from their
// place.
template <const auto& GRID>
TABLE auto GRID_TOPS = GRID.template table<SELECTOR_BITS>([](u32 digit, int i) {
  return (digit == 0 ? 3ull : digit / 2) << (POINT_WORDS > 1 ? 8 * i + 6 : 14 + i % 2 * 16 - i / 2 * 2);
});

// A lane's shares of STEPS matrix steps of one tile. STEPS divides `first`.
template <class Format, int STEPS>
struct GridWeights {
  GridRecords<Format, STEPS == BUNDLE_GROUPS> records;
  Vector<half, LANE_OUTPUTS> factors;

  static INLINE u32 known(u32 first) {
    __builtin_assume(first < 1 << 19);
    return first & -STEPS;
  }

  INLINE void load(const u8* tile, u32 first, int lane) {
    records.load(tile, known(first), lane);
    factors = *(const decltype(factors)*)records.factor(tile, known(first), lane_output(lane));
  }

  INLINE WeightFragment widened(u32 first, int step, int) const {
    u32 piece = known(first) % BUNDLE_GROUPS + step;
    // For each share, the half 512.5 + subscale. Two pieces have the same.
    half2 subscales =
        bits<half2>(records.doubled_subscales(STEPS > 1 ? piece & -2 : piece) | 0x6001 * HALF_ONES);
    half2 factor = {factors[0], factors[LANE_OUTPUTS - 1]};
    half8 shares[SHARES];
    UNROLL for (int s = 0; s < SHARES; s++) {
      if constexpr (!Format::SIGNED) {
        shares[s] = ternary(s, piece, times_odd(subscales, 0.5f) * factor);
      } else if constexpr (Format::GRID.WEIGHTS == PIECE) {
        shares[s] = of_three_levels(s, piece, subscales[s], factor[s]);
      } else {
        shares[s] = of_eight_levels(
            s, piece, (times_odd(subscales, 512 * Format::UNIT / FILLING<Format::GRID>) * factor)[s]);
      }
    }
    return from_shares(shares);
  }

  // value * (2 * subscale + 1), which is exact for any level.
  static INLINE half2 times_odd(half2 subscales, half2 value) {
    return fma<half2>(subscales, 2 * value, -1024 * value);
  }

  // The levels are scaled first. A digit and a sign then select a weight's two bytes.
  INLINE half8 of_three_levels(int share, u32 piece, half subscales, half factor) const {
    auto scaled = [&](half first, half second) LAMBDA {
      return bits<u32>(times_odd(subscales, half2{first, second} * (half)Format::UNIT) * factor);
    };
    constexpr half LOW = Format::GRID.levels[0], MIDDLE = Format::GRID.levels[1],
                   HIGH = Format::GRID.levels[2];
    u32 two = scaled(LOW, MIDDLE), third = scaled(HIGH, HIGH);
    u32 lows = pick_bytes<0x6420>(two, third), highs = pick_bytes<0x7531>(two, third);
    auto digits = records.template entry<POINT_WORDS>(GRID_SELECTORS<Format::GRID>, share, piece);
    UNROLL for (int i = 0; i < POINT_WORDS; i++)
      digits[i] |= records.signs(share, piece, i, 2) & (POINT_WORDS > 1 ? 4 : 0x44) * ONES;
    Words<2> low, high;
    UNROLL for (int i = 0; i < 2; i++) {
      u32 selectors = POINT_WORDS > 1 ? digits[i % POINT_WORDS] : digits[0] >> 16 * i;
      low[i] = select_bytes(lows, lows, selectors),
      high[i] = select_bytes(highs, highs ^ 128 * ONES, selectors);
    }
    if constexpr (POINT_WORDS > 1) return interleaved(low, high);
    return bits<half8>(Words<4>{pick_bytes<0x6240>(low.x, high.x), pick_bytes<0x6240>(low.y, high.y),
                                pick_bytes<0x7351>(low.x, high.x), pick_bytes<0x7351>(low.y, high.y)});
  }

  // A byte under a sign is a subnormal half, which counts in 2^-24. The scale undoes 2^9 of that.
  INLINE half8 of_eight_levels(int share, u32 piece, half scale) const {
    Words<2> magnitudes, signs;
    UNROLL for (int i = 0; i < 2; i++) {
      magnitudes[i] = records.template entry<1>(GRID_MAGNITUDES<Format::GRID>, share, piece, i)[0];
      signs[i] = records.signs(share, piece, i, 7) & 128 * ONES;
    }
    return interleaved(magnitudes, signs) * (half)(1 << 15) * scale;
  }

  // Weights are made twice as large as they are, and so are shifted by a quarter.
  INLINE half8 ternary(int share, u32 piece, half2 scales) const {
    auto tops = records.template entry<POINT_WORDS>(GRID_TOPS<Format::GRID>, share, piece);
    half8 doubled = POINT_WORDS > 1 ? interleaved(0, {tops[0], tops[POINT_WORDS - 1]})
                                    : bits<half8>(tops[0] << Words<4>{0, 2, 4, 6} & 0xc000 * HALF_ONES);
    half2 shifts = scales * bits<half2>(records.shift_signs(piece) | 0x3400 * HALF_ONES);
    return fma(doubled, half8(scales[share]), half8(shifts[share]));
  }

  // Eight halves, from their low bytes and their high ones.
  static INLINE half8 interleaved(Words<2> low, Words<2> high) {
    return bits<half8>(Words<4>{pick_bytes<0x5140>(low.x, high.x), pick_bytes<0x7362>(low.x, high.x),
                                pick_bytes<0x5140>(low.y, high.y), pick_bytes<0x7362>(low.y, high.y)});
  }
};

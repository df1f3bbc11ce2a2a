// The tiles of the formats that have a grid.
//
// A file scatters a group's bits, so on upload they are gathered into a record of the same size. A lane's
// share of a bundle is one group, and its shares' records make one string of bits. A block of a tile holds
// its two bundles' strings, and then each row's factor.
#pragma once

#include "tiles.h"

// A 1 in each half.
constexpr u32 HALF_ONES = 0x10001;

// One lane's string. FIXED says that the compiler will know which piece is asked for.
template <class Format, bool FIXED = true>
struct GridRecords {
  static constexpr bool EVEN = Format::SIGNS == Signs::EVEN;
  static constexpr u32 PIECE_POINTS = PIECE / Format::GRID.WEIGHTS,
                       POINT_BITS = __builtin_ctz(Format::GRID.POINTS);
  static constexpr u32 SPANS = GROUP / Format::SPAN, SUBSCALE_BITS = Format::SIGNED ? 4 : 3;
  static constexpr u32 SHIFTS = Format::SIGNED ? 0 : Format::SIGNS == Signs::POINT_SHIFT ? GROUP_PIECES : 1;

  // The string starts with a word of signs for each share, if there are any. Then each share has its details,
  // which are the signs of its shifts and its subscales, and its points.
  static constexpr u32 SIGN_BITS = Format::SIGNED ? GROUP : 0,
                       DETAIL_BITS = SHIFTS + (SPANS - EVEN) * SUBSCALE_BITS;
  static constexpr u32 FIELD_BITS = DETAIL_BITS + GROUP_PIECES * PIECE_POINTS * POINT_BITS;
  static constexpr u32 BITS = SHARES * (SIGN_BITS + FIELD_BITS), BUNDLE_BYTES = WAVE * BITS / 8;
  static_assert(2 * BUNDLE_BYTES + TILE * sizeof(half) == TILE * Format::BYTES);

  u32 words[BITS / 32 + 2] = {};

  static INLINE constexpr u32 details_at(int share) { return SHARES * SIGN_BITS + share * FIELD_BITS; }

  // A piece has one point or two. A share's first ones lie together, and so do its second ones.
  static INLINE u32 point_at(int share, u32 piece, u32 second) {
    return details_at(share) + DETAIL_BITS + (second * GROUP_PIECES + piece) * POINT_BITS;
  }

  static INLINE u32 block_at(u32 group) { return group / BLOCK_GROUPS<Format> * (TILE * Format::BYTES); }

  static INLINE half* factor(const u8* tile, u32 group, u32 row) {
    return (half*)(tile + (block_at(group) + 2 * row) + 2 * BUNDLE_BYTES);
  }

  // At least `count` bits of the string, from bit `at` on.
  INLINE u32 from(u32 at, u32 count) const {
    u32 low = words[at / 32] >> at % 32;
    return at % 32 + count <= 32 ? low : low | words[at / 32 + 1] << (32 - at % 32);
  }

  INLINE void set(u32 at, u32 count, u32 value) {
    words[at / 32] |= value << at % 32;
    if (at % 32 + count > 32) words[at / 32 + 1] |= value >> (32 - at % 32);
  }

  INLINE u32 point(int share, u32 piece, u32 second) const {
    constexpr u32 MASK = Format::GRID.POINTS - 1, MORE = GROUP_PIECES * POINT_BITS - 32;
    if (FIXED) return from(point_at(share, piece, second), POINT_BITS) & MASK;
    u32 at = point_at(share, 0, second);
    u64 all = from(at, 32) | (MORE ? (u64)from(at + 32, MORE) << 32 : 0);
    return (u32)(all >> piece * POINT_BITS) & MASK;
  }

  // The point's entry in a table of the grid.
  template <int WORDS>
  INLINE Words<WORDS> entry(const auto& table, int share, u32 piece, u32 second = 0) const {
    constexpr u32 LOW = __builtin_ctz(4 * WORDS);
    auto* found = (const Words<WORDS>*)table.words + point(share, piece, second);
    // The compiler would shift a number that spans two words twice, to make an offset of it.
    if (u32 at = point_at(share, piece, second); FIXED && at % 32 + POINT_BITS > 32) {
      u32 offset = from(at - LOW, POINT_BITS + LOW) & (Format::GRID.POINTS - 1) << LOW;
      found = (const Words<WORDS>*)((const u8*)table.words + offset);
    }
    return *found;
  }

  // Bit `to` of byte i has the sign of weight i of the piece, or with `second` of weight 4 + i.
  //
  // A piece has the same bit of every nibble: of the low ones for its first four weights, and then of the
  // high ones. Even signs are kept as a word whose neighbouring nibbles differ by them, all the way round.
  // That leaves the top nibble free, for the first subscale.
  INLINE u32 signs(int share, u32 piece, u32 second, u32 to) const {
    u32 word = words[share], at = piece + 4 * second;
    if (EVEN) word ^= __builtin_rotateleft32(word, 4);
    return FIXED && to >= at ? word << (to - at) : __builtin_rotateright32(word, at - to);
  }

  // These three give a half of their word to each share, so that one instruction serves both.
  INLINE u32 details() const {
    constexpr u32 BELOW = details_at(1) % 32 == 16 ? 16 : 0;
    return pick_bytes<BELOW ? 0x7610 : 0x5410>(from(details_at(0), DETAIL_BITS),
                                               from(details_at(1) - BELOW, DETAIL_BITS));
  }

  INLINE u32 doubled_subscales(u32 piece) const {
    u32 span = piece * SPANS / GROUP_PIECES, at = SHIFTS + (SPANS - EVEN > 1) * span * SUBSCALE_BITS;
    u32 both = EVEN && (SPANS == 1 || !span) ? pick_bytes<0x7632>(words[0], words[1]) >> 11
                                             : __builtin_rotateright32(details(), at - 1);
    return both & HALF_ONES * ((2 << SUBSCALE_BITS) - 2);
  }

  INLINE u32 shift_signs(u32 piece) const { return details() << (15 - piece % SHIFTS) & HALF_ONES << 15; }

  INLINE void encode(int share, FileBlock<Format> block, u32 group) {
    u32 signs = 0;
    UNROLL for (u32 piece = 0; piece < GROUP_PIECES; piece++) {
      Words<2> points = Format::point(block, group, piece * PIECE);
      UNROLL for (u32 i = 0; i < PIECE_POINTS; i++)
        set(point_at(share, piece, i), POINT_BITS, points[i]);
      u32 own = Format::signs(block, group, piece * PIECE);
      if (piece < SHIFTS) set(details_at(share) + piece, 1, own);
      Words<2> spread = spread_bits(block, own);
      signs |= (spread.x | spread.y << 4) << piece;
    }
    UNROLL for (u32 span = EVEN; span < SPANS; span++)
      set(details_at(share) + SHIFTS + (span - EVEN) * SUBSCALE_BITS, SUBSCALE_BITS,
          Format::subscale(block, group, span * Format::SPAN));
    if constexpr (EVEN) {
      signs ^= Format::subscale(block, group, 0);
      UNROLL for (int distance = 4; distance < 32; distance *= 2)
        signs ^= signs << distance;
    }
    if constexpr (Format::SIGNED) words[share] = signs;
  }

  // A wave's strings are interleaved word by word. Their last bits follow in the same way, in parts of 16, 8
  // or 4. Calls visit(first bit, size, the lane's part). With offsets in 32 bits, RDNA finds a part in one
  // instruction.
  static INLINE void each_part(const u8* tile, u32 group, u32 lane, auto visit) {
    u32 bundle = block_at(group) + (group & BUNDLE_GROUPS) * (BUNDLE_BYTES / BUNDLE_GROUPS);
    auto part = [&](u32 first, u32 size)
                    LAMBDA { visit(first, size, tile + (bundle + lane * size / 8) + WAVE * first / 8); };
    UNROLL for (u32 first = 0; first + 32 <= BITS; first += 32)
      part(first, 32);
    UNROLL for (u32 size = 16; size >= 4; size /= 2) {
      if (BITS & size) part(BITS & -(2 * size), size);
    }
  }

  INLINE void load(const u8* tile, u32 group, u32 lane) {
    each_part(tile, group, lane, [&](u32 first, u32 size, const u8* at) LAMBDA {
      u32 part = size == 32   ? *(const u32*)at
                 : size == 16 ? *(const unsigned short*)at
                              : *at >> lane * size % 8;
      words[first / 32] = first % 32 ? words[first / 32] | part << first % 32 : part;
    });
  }

  // The whole wave must call it, since two lanes may share a byte.
  INLINE void store(u8* tile, u32 group, u32 lane) const {
    each_part(tile, group, lane, [&](u32 first, u32 size, const u8* at) LAMBDA {
      u32 part = words[first / 32] >> first % 32;
      if (size == 4) part |= exchange<1>(part) << size;
      if (size == 32) *(u32*)at = part;
      if (size == 16) *(unsigned short*)at = part;
      if (size <= 8 && lane * size % 8 == 0) *(u8*)at = part;
    });
  }
};

// The exact weights of one group of a row.
template <class Format>
INLINE void dequantize_group(const u8* tile, int row, u32 group, float8 (&weights)[GROUP_PIECES]) {
  int place = share_of(row, group % BUNDLE_GROUPS), share = place % SHARES;
  GridRecords<Format> records;
  records.load(tile, group, place / SHARES);
  float unit = Format::UNIT * *records.factor(tile, group, row);
  auto& table = GRID_LEVELS<Format::GRID>;
  UNROLL for (u32 i = 0; i < 2 * GROUP_PIECES; i++) {
    u32 piece = i / 2, second = i % 2;
    auto levels_of = [&](int s) LAMBDA {
      constexpr int WORDS = Format::GRID.WEIGHTS / 4;
      return +records.template entry<WORDS>(table, s, piece, second / WORDS)[second % WORDS];
    };
    u32 levels = share ? levels_of(1) : levels_of(0);
    float scale = unit * ((records.doubled_subscales(piece) >> 16 * share & 255) + 1);
    UNROLL for (u32 byte = 0; byte < 4; byte++) {
      int code = levels >> 8 * byte & 255;
      if constexpr (Format::SIGNED) {
        if ((share ? records.signs(1, piece, second, 0) : records.signs(0, piece, second, 0)) >> 8 * byte & 1)
          code = -code;
      } else {
        code += (records.shift_signs(piece) >> 16 * share & 0x8000 ? 0 : 2) - Format::ZERO;
      }
      weights[piece][4 * second + byte] = code * scale;
    }
  }
}

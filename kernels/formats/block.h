// What the formats are written with.
//
// A format says how to read a block of weights, not where the block's bytes lie. A block's body is one run of
// bytes that holds just its codes, and the rest, such as scales, is its edge. A format names bytes by their
// offset in the file's block, and asks a `Block` for them:
//   cell(byte)              eight bytes of the body, as two words
//   edge(byte)              one `Edge` unit, as a word
//   pair(a, b)              a cell made of two such words
//   byte_as_float(word, i)  byte i of a word
// The CPU's block stands for four rows at once, so its cells and words are vectors.
#pragma once

#include "../common.h"

// weight = scale * (code - ZERO), plus an `offset` if the format has one. Each of these functions takes a
// block, one of its groups, and a multiple of 8 within that group. `codes` gives a byte for each of the eight
// weights from there on.
template <int WEIGHTS_, int BYTES_, int BODY_AT_ = 0, int BODY_BYTES_ = 0, class Edge_ = unsigned short>
struct QuantizedFormat {
  using Edge = Edge_;
  static constexpr int WEIGHTS = WEIGHTS_, BYTES = BYTES_, BODY_AT = BODY_AT_, BODY_BYTES = BODY_BYTES_;
  static constexpr int CODE_BITS = 8 * BODY_BYTES / WEIGHTS;  // 0 if codes are looked up in a grid
  static constexpr int ZERO = 0;
  static constexpr int MIDDLE = 0;    // a code near the weight 0, if `offset` is more precise than a half
  static constexpr int SPAN = GROUP;  // weights that share a scale: a group, or half of one
  static constexpr bool QUANTIZED = true;
  static constexpr bool SIGNED = false;  // unsigned codes stay below 32, or 64 with the shorter span
  static constexpr bool TUNED = true;    // worth unrolled loops
};

// Codes are indices into sixteen signed bytes.
template <class Format>
concept HasLevels = requires { Format::LOW_LEVELS; };
template <class Format>
concept HasOffset = Format::HAS_OFFSET;

// A 1 in each byte.
constexpr u32 ONES = 0x01010101;

INLINE float as_float(u32 word) { return (int)word; }
INLINE float8 as_float(Words<8> words) {
  return __builtin_convertvector(bits<Vector<int, 8>>(words), float8);
}

INLINE float low_half(u32 word) { return bits<half>((unsigned short)word); }
INLINE float8 low_half(Words<8> words) {
  return __builtin_convertvector(bits<half8>(__builtin_convertvector(words, Vector<unsigned short, 8>)),
                                 float8);
}

// The edge's bits from `byte` to the end of its unit.
template <class Block>
INLINE auto bits_at(Block block, u32 byte) {
  constexpr u32 UNIT = sizeof(typename Block::Edge);
  return block.edge(byte / UNIT * UNIT) >> byte % UNIT * 8;
}

template <class Block>
INLINE auto half_at(Block block, u32 byte) {
  return low_half(bits_at(block, byte));
}

// The same `count` bits of every byte of a cell.
template <class Block>
INLINE auto fields(Block block, u32 byte, u32 first_bit, int count) {
  return block.cell(byte) >> first_bit & ONES * ((1 << count) - 1);
}

// A cell with one of the word's low eight bits in each byte.
template <class Block, class Word>
INLINE auto spread_bits(Block block, Word word) {
  return block.pair(word & 15, word >> 4 & 15) * 0x00204081 & ONES;
}

// The low nibbles of a group's 16 bytes are weights 0 to 15, and the high ones 16 to 31.
template <class Block>
INLINE auto nibbles(Block block, u32 byte, u32 at) {
  return fields(block, byte + at % 16, at / 16 * 4, 4);
}

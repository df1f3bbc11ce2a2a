// A format says how to read a block of weights, not where the block's bytes lie.
//
// A block is a `body` of whole 8-byte cells and an `edge` of scales before or after it. A quantised format
// gives `codes`, a byte per weight from weight `first` on, and `scale`: weight = scale * (code - ZERO).
// A float format gives eight `values`.
#pragma once

#include "floats.h"
#include "q4_0.h"
#include "q8_0.h"

// Calls `use` with the format whose GGUF type id is `id`.
template <class Use>
INLINE void with_format(int id, Use use) {
#define FORMAT_CASE(Format, ID) \
  case ID:                      \
    return use(Format{});
  switch (id) { FORMATS(FORMAT_CASE) }
#undef FORMAT_CASE
}

template <class Format>
constexpr int BODY_BYTES = Format::BYTES - Format::EDGE_BYTES;
template <class Format>
constexpr int BODY_AT = Format::EDGE_AT ? 0 : Format::EDGE_BYTES;

// The block that holds input `column` of a row in file order.
template <class Format>
struct FileBlock {
  const u8* start;

  INLINE FileBlock(const u8* row, u64 column) : start(row + column / Format::WEIGHTS * Format::BYTES) {}

  template <class T>
  INLINE T read(int byte) const {
    T value;
    __builtin_memcpy(&value, (const unsigned short*)(start + byte), sizeof value);
    return value;
  }

  template <int WORDS>
  INLINE Words<WORDS> body(int byte) const {
    return read<Words<WORDS>>(BODY_AT<Format> + byte);
  }

  template <class T>
  INLINE T edge(int byte) const {
    return read<T>(Format::EDGE_AT + byte);
  }
};

// Eight exact weights from input `column` on.
template <class Format, class Block>
INLINE float8 dequantize(Block block, u32 column) {
  int first = column % Format::WEIGHTS;
  if constexpr (Format::QUANTIZED) {
    auto codes = bits<Vector<signed char, 8>>(Format::template codes<2>(block, first));
    return (__builtin_convertvector(codes, float8) - Format::ZERO) * (float)Format::scale(block, first);
  } else {
    return Format::values(block, first);
  }
}

// One step of the `expand` op: eight weights of one table row, to every copy.
INLINE void expand_eight(const Expand& a, int row, int part, int column) {
  const u8* source = a.source + (i64)(row * a.parts + part) * a.part_bytes;
  float8 values = 0;
  with_format(a.format, [&]<class Format>(Format) LAMBDA {
    values = dequantize<Format>(FileBlock<Format>(source, column), column);
  });
  for (int copy = 0; copy < a.copies; copy++) {
    i64 at = (i64)row * a.stride + (copy * a.parts + part) * a.part_width + column;
    UNROLL for (int i = 0; i < 8; i++) {
      if (column + i >= a.part_width) continue;
      if (a.floats) a.floats[at + i] = values[i];
      if (a.halves) a.halves[at + i] = to_half(values[i]);
    }
  }
}

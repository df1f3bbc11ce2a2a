// All the formats, and reading them in file order. block.h says what a format provides.
#pragma once

#include "floats.h"
#include "iq1_m.h"
#include "iq1_s.h"
#include "iq2_s.h"
#include "iq2_xs.h"
#include "iq2_xxs.h"
#include "iq3_s.h"
#include "iq3_xxs.h"
#include "iq4_nl.h"
#include "iq4_xs.h"
#include "mxfp4.h"
#include "q2_0.h"
#include "q2_k.h"
#include "q3_k.h"
#include "q4_0.h"
#include "q4_1.h"
#include "q4_k.h"
#include "q5_0.h"
#include "q5_1.h"
#include "q5_k.h"
#include "q6_k.h"
#include "q8_0.h"

#define FORMAT_CASE(Format, ID) \
  case ID:                      \
    return use(Format{});

// Calls `use` with the format whose GGUF type id is `id`.
template <class Use>
INLINE void with_format(int id, Use use) {
#if defined(SLIM)
  switch (id) { SLIM_FORMATS(FORMAT_CASE) }
#elif defined(Q4KM)
  switch (id) { Q4KM_FORMATS(FORMAT_CASE) }
#else
  switch (id) { FORMATS(FORMAT_CASE) }
#endif
}

template <class Use>
INLINE void with_table_format(int id, Use use) {
  switch (id) { FORMATS(FORMAT_CASE) TABLE_FORMATS(FORMAT_CASE) }
}

template <class Format>
constexpr u32 BLOCK_GROUPS = Format::WEIGHTS / GROUP;

// A block that stands for one row.
template <class Format>
struct OneRow {
  using Edge = Format::Edge;

  static INLINE Words<2> pair(u32 first, u32 second) { return {first, second}; }
  static INLINE float byte_as_float(u32 word, u32 byte) { return word >> byte * 8 & 255; }
};

// The block that holds a `group` of a row in file order.
template <class Format>
struct FileBlock : OneRow<Format> {
  const u8* start;

  INLINE FileBlock(const u8* row, u64 group) : start(row + group / BLOCK_GROUPS<Format> * Format::BYTES) {}

  template <class T>
  INLINE T read(u32 byte) const {
    T value;
    if constexpr (Format::BYTES % 2) {
      __builtin_memcpy(&value, start + byte, sizeof value);
    } else {
      __builtin_memcpy(&value, (const unsigned short*)(start + byte), sizeof value);
    }
    return value;
  }

  template <int COUNT>
  INLINE Words<2 * COUNT> cells(u32 byte) const {
    return read<Words<2 * COUNT>>(byte);
  }
  INLINE Words<2> cell(u32 byte) const { return cells<1>(byte); }
  INLINE u32 edge(u32 byte) const { return read<typename Format::Edge>(byte); }
};

// A byte for each of eight weights. A block in another order than the file's finds them itself.
template <class Format, class Block>
INLINE Words<2> codes_at(Block block, u32 group, u32 at) {
  if constexpr (requires { block.codes(group, at); }) {
    return block.codes(group, at);
  } else {
    return Format::codes(block, group, at);
  }
}

// Eight exact weights from input `column` on.
template <class Format, class Block>
INLINE float8 dequantize(Block block, u32 column) {
  u32 group = column % Format::WEIGHTS / GROUP, at = column % GROUP;
  if constexpr (Format::QUANTIZED) {
    auto codes = bits<Vector<signed char, 8>>(codes_at<Format>(block, group, at));
    if constexpr (HasLevels<Format>) {
      UNROLL for (int i = 0; i < 8; i++)
        codes[i] = (codes[i] < 8 ? +Format::LOW_LEVELS : +Format::HIGH_LEVELS) >> (codes[i] & 7) * 8;
    }
    float8 weights =
        (__builtin_convertvector(codes, float8) - Format::ZERO) * Format::scale(block, group, at);
    if constexpr (HasOffset<Format>) weights += Format::offset(block, group, at);
    return weights;
  } else {
    return Format::values(block, at);
  }
}

// One step of the `expand` op: eight weights of one table row, to every copy.
INLINE void expand_eight(const Expand& a, int row, int part, int column) {
  const u8* source = a.source + (i64)(row * a.parts + part) * a.part_bytes;
  float8 values = 0;
  with_table_format(a.format, [&]<class Format>(Format) LAMBDA {
    values = dequantize<Format>(FileBlock<Format>(source, column / GROUP), column) * a.scale;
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

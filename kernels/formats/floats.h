// F32, F16 and BF16, seen as blocks of one group so that they tile like the quantised formats.
#pragma once

#include "../common.h"

template <int ELEMENT_BYTES>
struct FloatFormat {
  static constexpr int WEIGHTS = GROUP, BYTES = GROUP * ELEMENT_BYTES, EDGE_AT = 0, EDGE_BYTES = 0;
  static constexpr bool QUANTIZED = false;
};

struct F32 : FloatFormat<4> {
  template <class Block>
  static INLINE float8 values(Block block, int first) {
    return bits<float8>(block.template body<8>(4 * first));
  }
};

struct F16 : FloatFormat<2> {
  template <class Block>
  static INLINE float8 values(Block block, int first) {
    return __builtin_convertvector(bits<half8>(block.template body<4>(2 * first)), float8);
  }
};

struct BF16 : FloatFormat<2> {
  template <class Block>
  static INLINE float8 values(Block block, int first) {
    auto high_bits = bits<Vector<unsigned short, 8>>(block.template body<4>(2 * first));
    return bits<float8>(__builtin_convertvector(high_bits, Words<8>) << 16);
  }
};

// y = softmax(q . k / sqrt(size)) v, times sigmoid(gate): what the dense and the sparse kernels share.
#pragma once

#include "../attention_layout.h"
#include "tiles.h"

// The kernels are built a second time for 8-bit caches, so that the usual ones have no branch for them.
#ifdef Q8
constexpr bool MAY_BE_EIGHT_BIT = true;
#else
constexpr bool MAY_BE_EIGHT_BIT = false;
#endif

// The sums of a larger head would not fit the registers, so several blocks score it, and each sums a part.
template <int SIZE>
constexpr int HEAD_PARTS = (SIZE + HEAD_PART - 1) / HEAD_PART;

// The tokens that dense attention takes at a time.
INLINE constexpr int dense_chunk(int size) {
  return size * ATTENTION_CHUNK > SLAB_HALVES ? GROUP : ATTENTION_CHUNK;
}

// The first rows of a prefill, for which the indexer has nothing to leave out.
INLINE int dense_rows(const Attention& a) {
  Span span = *a.table.spans;
  int positions = (a.budget + 1) * a.block - 1;
  return a.index_heads ? min(max(positions - span.position, 0), span.rows) : span.rows;
}

INLINE float gate_of(const Attention& a, int row, int head, int dimension) {
  return a.gated ? sigmoid(a.projected[(i64)row * a.stride + (2 * head + 1) * a.size + dimension]) : 1;
}

// Where attention's tokens, scores and partial results lie, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

INLINE int complete_blocks(const Attention& a, int row) {
  return (position_of(span_of(a.table, row), row) + 1) / a.block;
}
INLINE float* row_scores(const Attention& a, int row) { return a.scores + (i64)row * a.most_blocks; }

// One layer's part of a sequence's cache.
struct LayerCache {
  half *keys, *values, *block_keys;
  i64 head_stride;

  INLINE LayerCache(const Attention& a, const Span& span) {
    auto part = [&](i64 offset) LAMBDA { return at_address<half>(span.cache + offset * span.capacity); };
    keys = part(a.keys), values = part(a.values), block_keys = part(a.block_keys);
    head_stride = (i64)span.capacity * a.size;
  }
};

// `size` sums, then the largest score and the total weight.
INLINE float* partial_of(const Attention& a, int row, int head, int split) {
  return a.partials + (((i64)row * a.heads + head) * a.splits + split) * (a.size + 2);
}

// The tokens that one row attends to, in position order: its selected blocks, then the tail.
struct Visible {
  LayerCache cache;
  const int* selected;
  int block, from_blocks, tail_start, count;

  INLINE Visible(const Attention& a, int row) : cache(a, span_of(a.table, row)) {
    Span span = span_of(a.table, row);
    int own = position_of(span, row) + 1, seen = a.sees_ahead ? span.position + span.rows : own;
    bool sparse = a.index_heads && seen / a.block > a.budget;
    selected = a.selected + row * a.budget;
    block = a.block;
    from_blocks = sparse ? a.budget * block : 0;
    tail_start = sparse ? seen / block * block : a.window ? max(own - a.window, 0) : 0;
    count = from_blocks + seen - tail_start;
  }

  INLINE int token(int i) const {
    return i < from_blocks ? selected[i / block] * block + i % block : tail_start + i - from_blocks;
  }
};

INLINE int splits_used(const Attention& a, int row) {
  return min(a.splits, divide_up(Visible(a, row).count, ATTENTION_CHUNK));
}

// The rotation of one dimension: y = x[dimension] * cosine + x[partner] * sine.
struct Rotation {
  int partner;
  float cosine, sine;

  INLINE Rotation(const Attention& a, const float* angles, int dimension) {
    int pairs = a.rope_dims / 2;
    bool second = a.rope_adjacent ? dimension & 1 : dimension >= pairs;
    int pair = a.rope_adjacent ? dimension / 2 : dimension - second * pairs;
    int distance = a.rope_adjacent ? 1 : pairs;
    partner = second ? dimension - distance : dimension + distance;
    cosine = angles[2 * pair];
    sine = second ? angles[2 * pair + 1] : -angles[2 * pair + 1];
  }
};

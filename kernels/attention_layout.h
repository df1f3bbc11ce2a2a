// Where attention's tokens, scores and partial results lie, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

INLINE int complete_blocks(const Attention& a, int row) {
  return (position_of(span_of(a.table, row), row) + 1) / a.block;
}
INLINE float* row_scores(const Attention& a, int row) { return a.scores + (i64)row * a.most_blocks; }

// One head's keys or values, by slot: halves, or else bytes that count from ZERO, with a scale for each
// GROUP.
struct CachedHead {
  static constexpr int ZERO = 128, LARGEST = 127;
  u8* start;
  half* scales;

  INLINE half* halves() const { return (half*)start; }

  // COUNT neighbours within a group.
  template <int COUNT>
  INLINE Vector<half, COUNT> read(i64 at, bool eight_bit) const {
    using Halves = Vector<half, COUNT>;
    if (!eight_bit) return *(const Halves*)(halves() + at);
    auto codes =
        __builtin_convertvector(*(const Vector<u8, COUNT>*)(start + at), Vector<unsigned short, COUNT>);
    // Under the exponent of 1024, a byte reads as 1024 more.
    return (bits<Halves>(codes | 0x6400) - (half)(1024 + ZERO)) * scales[(u64)at / GROUP];
  }

  static INLINE u8 code(float value, float inverse_scale) {
    return (u32)min(max(value * inverse_scale + (ZERO + 0.5f), 1.0f), 255.0f);
  }
};

// One layer's part of a sequence's memory.
struct LayerCache {
  i64 keys_at, values_at;
  half* block_keys;
  u32 capacity, slots;

  INLINE LayerCache(const Attention& a, const Span& span)
      : capacity(a.slots ?: span.capacity), slots(a.slots) {
    auto part = [&](i64 offset)
                    LAMBDA { return slots ? span.state + offset : span.cache + offset * capacity; };
    keys_at = part(a.keys), values_at = part(a.values), block_keys = at_address<half>(part(a.block_keys));
  }

  INLINE int slot(int position) const { return slots ? position % slots : position; }

  INLINE CachedHead head(const Attention& a, i64 address, int kv_head, bool eight_bit) const {
    i64 count = (i64)capacity * a.size;
    return {at_address<u8>(address + (kv_head * count << !eight_bit)),
            at_address<half>(address + a.kv_heads * count) + kv_head * (count / GROUP)};
  }
};

// Where a row of `projected` has its keys and its values.
INLINE int key_column(const Attention& a) { return a.heads * a.size << a.gated; }
INLINE int value_column(const Attention& a) {
  return key_column(a) + !a.values_are_keys * a.kv_heads * a.size;
}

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
    int own = position_of(span, row) + 1, seen = a.sees_ahead ? span.position + span.rows : own - a.unstored;
    bool sparse = a.index_heads && seen / a.block > a.budget;
    selected = a.selected + row * a.budget;
    block = a.block;
    from_blocks = sparse ? a.budget * block : 0;
    tail_start = sparse ? seen / block * block : a.window ? max(own - a.window, 0) : 0;
    count = from_blocks + seen - tail_start;
  }

  INLINE int slot(int i) const {
    return i < from_blocks ? selected[i / block] * block + i % block
                           : cache.slot(tail_start + i - from_blocks);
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

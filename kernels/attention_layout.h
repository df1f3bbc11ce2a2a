// Where attention's tokens, scores and partial results lie, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

INLINE int complete_blocks(const Attention& a, int row) {
  return (position_of(span_of(a.table, row), row) + 1) / a.block;
}
INLINE float* row_scores(const Attention& a, int row) {
  return a.scores + (i64)(row % a.scored_rows) * a.most_blocks;
}

// One head's keys or values, by slot: halves, or else bytes that count from ZERO, with a scale for each
// GROUP.
struct CachedHead {
  static constexpr int ZERO = 128, LARGEST = 127;
  u8* start;
  half* scales;

  INLINE half* halves() const { return (half*)start; }

  INLINE CachedHead from(i64 at, bool eight_bit) const {
    return {start + (at << !eight_bit), scales + (u64)at / GROUP};
  }

  template <int COUNT>
  INLINE Vector<half, COUNT> read(i64 at, bool eight_bit) const;

  static INLINE u8 code(float value, float inverse_scale) {
    return (u32)min(max(value * inverse_scale + (ZERO + 0.5f), 1.0f), 255.0f);
  }
};

// COUNT neighbours within a group, between their load and their use.
template <int COUNT>
struct Stored {
  using Halves = Vector<half, COUNT>;
  using Bytes = Vector<u8, COUNT>;
  static constexpr int WORDS = (COUNT + 1) / 2;
  Words<WORDS> words;
  half scale;

  INLINE Stored() {}
  INLINE Stored(CachedHead head, i64 at, bool eight_bit) {
    if (eight_bit) {
      __builtin_memcpy(&words, (const Bytes*)(head.start + at), COUNT);
      scale = head.scales[(u64)at / GROUP];
    } else {
      __builtin_memcpy(&words, (const Halves*)(head.halves() + at), sizeof(Halves));
    }
  }

  INLINE Halves halves(bool eight_bit) const {
    Halves values;
    Bytes bytes;
    __builtin_memcpy(&values, &words, sizeof values);
    __builtin_memcpy(&bytes, &words, COUNT);
    if (!eight_bit) return values;
    // Under the exponent of 1024, a byte reads as 1024 more.
    auto codes = __builtin_convertvector(bytes, Vector<unsigned short, COUNT>);
    return (bits<Halves>(codes | 0x6400) - (half)(1024 + CachedHead::ZERO)) * scale;
  }
};

template <int COUNT>
INLINE Vector<half, COUNT> CachedHead::read(i64 at, bool eight_bit) const {
  return Stored<COUNT>(*this, at, eight_bit).halves(eight_bit);
}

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
  return a.partials + (((i64)row * a.heads + head) * a.splits + split) * (a.size + PARTIAL_EXTRA);
}

struct Positions {
  int begin, end;
};

// Those of one row, unless an indexer leaves some out.
INLINE Positions positions_seen(const Attention& a, const Span& span, int row) {
  int own = position_of(span, row) + 1;
  return {a.window ? max(own - a.window, 0) : 0, a.sees_ahead ? span.position + span.rows : own - a.unstored};
}

// The tokens that one row attends to, in position order: its selected blocks, then the tail.
struct Visible {
  LayerCache cache;
  const int* selected;
  int block, from_blocks, tail_start, count;

  INLINE Visible(const Attention& a, int row) : cache(a, span_of(a.table, row)) {
    auto [begin, seen] = positions_seen(a, span_of(a.table, row), row);
    bool sparse = a.index_heads && seen / a.block > a.budget;
    selected = a.selected + row * a.budget;
    block = a.block;
    from_blocks = sparse ? a.budget * block : 0;
    tail_start = sparse ? seen / block * block : begin;
    count = from_blocks + seen - tail_start;
  }

  INLINE int slot(int i) const {
    return i < from_blocks ? selected[i / block] * block + i % block
                           : cache.slot(tail_start + i - from_blocks);
  }
};

// The splits among which a run of tokens is shared, chunk by chunk.
struct Splits {
  int first_chunk, count;

  INLINE Splits(const Attention& a, Positions seen, u32 chunk)
      : first_chunk(seen.begin / chunk),
        count(seen.begin < seen.end ? min<int>(a.splits, (seen.end - 1) / chunk + 1 - first_chunk) : 0) {}
};

INLINE int splits_used(const Attention& a, int row) {
  return Splits(a, {0, Visible(a, row).count}, ATTENTION_CHUNK).count;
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

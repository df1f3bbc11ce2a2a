// Norms and rotates each row's queries and keys, and writes the caches at its position.
#include "../attention_layout.h"
#include "matmul.h"
#include "ring.h"

namespace {

struct Head {
  float values[MAX_HEAD_SIZE];
  int size;

  explicit Head(int size) : size(size) {}

  Head(const Attention& a, int row, int column, int size) : size(size) {
    __builtin_memcpy(values, a.projected + (i64)row * a.stride + column, size * sizeof(float));
    for (int i = 0; a.bias && i < size; i++) values[i] += a.bias[column + i];
  }

  // To rms(values), times `norm` unless that is null.
  void normalize(const float* norm, float eps) {
    float scale = inverse_rms(values, size, eps);
    for (int i = 0; i < size; i++) values[i] = values[i] * scale * (norm ? norm[i] : 1);
  }

  // To rope(rms(values) * norm). A null `norm` skips the norm.
  Head& rotate(const Attention& a, const float* norm, const float* angles) {
    if (norm) normalize(norm, a.eps);
    float normed[MAX_HEAD_SIZE];
    __builtin_memcpy(normed, values, a.rope_dims * sizeof(float));
    for (int i = 0; i < a.rope_dims; i++) {
      Rotation rotation(a, angles, i);
      values[i] = multiply_add(normed[i], rotation.cosine, normed[rotation.partner] * rotation.sine);
    }
    return *this;
  }

  void store(half* target, float scale = 1) const {
    for (int i = 0; i < size; i++) target[i] = to_half(values[i] * scale);
  }

  void store(CachedHead cached, i64 at, bool eight_bit) const {
    if (!eight_bit) return store(cached.halves() + at);
    for (int first = 0; first < size; first += GROUP) {
      // As integers a NaN is the largest magnitude, so it reaches the scale.
      float largest = bits<float>(__builtin_reduce_max(load<Words<GROUP>>(values + first) & 0x7fffffff));
      float scale = cached.scales[(at + first) / GROUP] = (float)to_half(largest) / cached.LARGEST;
      for (int i = first; i < first + GROUP; i++)
        cached.start[at + i] = cached.code(values[i], scale ? 1 / scale : 0);
    }
  }
};

void store_block_key(const Attention& a, const Span& span, int row) {
  int position = position_of(span, row);
  Head mean(a.index_size);
  __builtin_memset(mean.values, 0, a.index_size * sizeof(float));
  for (int p = position + 1 - a.block; p <= position; p++) {
    const float* raw = RingView(a.index_inputs, span).row(p);
    for (int i = 0; i < a.index_size; i++) mean.values[i] += raw[i] / a.block;
  }
  mean.rotate(a, a.index_key_norm, a.block_angles + row * a.angle_stride)
      .store(LayerCache(a, span).block_keys + (i64)(position / a.block) * a.index_size);
}

}  // namespace

OP(attention_store, Attention) {
  each_row(pool, count_of(a.table.rows), [&](int row) {
    Span span = span_of(a.table, row);
    LayerCache cache(a, span);
    int position = position_of(span, row);
    const float* angles = a.angles + row * a.angle_stride;
    for (int head = 0; head < a.heads; head++) {
      Head query(a, row, head * a.size << a.gated, a.size);
      query.rotate(a, a.query_norm, angles)
          .store(a.queries + ((i64)row * a.heads + head) * a.size, a.query_scale);
    }
    for (int head = 0; head < a.stored_heads; head++) {
      i64 at = (i64)cache.slot(position) * a.size;
      Head key(a, row, key_column(a) + head * a.size, a.size),
          value(a, row, value_column(a) + head * a.size, a.size);
      key.rotate(a, a.key_norm, angles)
          .store(cache.head(a, cache.keys_at, head, a.eight_bit_keys), at, a.eight_bit_keys);
      if (a.normed_values) value.normalize(nullptr, a.eps);
      value.store(cache.head(a, cache.values_at, head, a.eight_bit_values), at, a.eight_bit_values);
    }
    for (int head = 0; head < a.index_heads; head++) {
      Head query(a, row, value_column(a) + a.kv_heads * a.size + head * a.index_size, a.index_size);
      query.rotate(a, a.index_query_norm, angles)
          .store(a.index_queries + (row * a.index_heads + head) * a.index_size);
    }
    if (a.index_heads && (position + 1) % a.block == 0) store_block_key(a, span, row);
  });
  if (a.index_heads) save_to_ring(a.index_inputs);
}

// Norms and rotates each row's queries and keys, and writes the caches at its position.
// Grid: a wave per head (queries, keys, values, indexer queries, the indexer key), by rows.
#include "../attention_layout.h"
#include "math.h"

// One head, spread over a wave's registers. Lanes past its end hold zeros.
template <int MOST>
struct Head {
  static constexpr int PER_LANE = MOST / WAVE;
  Vector<float, PER_LANE> values;
  int size;

  static INLINE int dimension(int i) { return i * WAVE + lane_index(); }

  INLINE Head(const float* source, int size) : size(size) {
    UNROLL for (int i = 0; i < PER_LANE; i++)
      values[i] = source[min(dimension(i), size - 1)];
    UNROLL for (int i = 0; i < PER_LANE; i++)
      values[i] = dimension(i) < size ? values[i] : 0;
  }

  template <class Write>
  INLINE void each(Write write) const {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (dimension(i) < size) write(dimension(i), values[i]);
    }
  }

  // To rms(values), times `norm` unless that is null.
  INLINE void normalize(const float* norm, float eps) {
    decltype(values) weights = norm ? Head(norm, size).values : 1;
    float squares = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++)
      squares = fma(values[i], values[i], squares);
    values *= inverse_rms(lanes_sum(squares), size, eps) * weights;
  }

  // To rope(rms(values) * norm). A null `norm` skips the norm.
  INLINE void rotate(const Attention& a, const float* norm, const float* angles) {
    static SHARED float normed[MOST];
    if (norm) normalize(norm, a.eps);
    if (!a.rope_dims) return;
    each([&](int d, float value) LAMBDA { normed[d] = value; });
    sync_shared();
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      Rotation rotation(a, angles, min(dimension(i), a.rope_dims - 1));
      float rotated = fma(values[i], rotation.cosine, normed[rotation.partner] * rotation.sine);
      values[i] = dimension(i) < a.rope_dims ? rotated : values[i];
    }
  }

  // Sets to `mark` each dimension in which `other` is a NaN or beyond `limit`.
  INLINE void mark_where_beyond(Head other, float limit, float mark) {
    UNROLL for (int i = 0; i < PER_LANE; i++)
      values[i] = __builtin_fabsf(other.values[i]) <= limit ? values[i] : mark;
  }

  INLINE void store(half* target) const {
    each([&](int d, float value) LAMBDA { target[d] = to_half(value); });
  }

  // A wave's values at one index are a group.
  INLINE void store(CachedHead cached, i64 at, bool eight_bit) const {
    if (!eight_bit) return store(cached.halves() + at);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      // As integers a NaN is the largest magnitude, so it reaches the scale.
      u32 largest = wave_largest(bits<u32>(__builtin_fabsf(to_half(values[i]))));
      half scale = bits<float>(largest) * (1.0f / cached.LARGEST);
      if (i * GROUP >= size) continue;
      cached.start[at + dimension(i)] = cached.code(values[i], scale == 0 ? 0 : reciprocal(scale));
      if (lane_index() == 0) cached.scales[(u64)at / GROUP + i] = scale;
    }
  }
};

// The last row of a block rewrites its key from the raw keys, so a rejected row leaves no trace.
INLINE void store_index_key(const Attention& a, const Span& span, int row) {
  using Head = Head<HEAD_PART>;
  constexpr int IN_FLIGHT = 3;
  int position = position_of(span, row);
  RingView raw_keys(a.index_inputs, span);
  auto raw = [&](int back) LAMBDA { return Head(raw_keys.row(position - back), a.index_size); };
  Head key = raw(0);
  if ((position + 1) % a.block == 0) {
    Head mean = key;
    for (int back = 1; back < a.block; back += IN_FLIGHT) {
      UNROLL for (int i = back; i < back + IN_FLIGHT; i++)
        mean.values += raw(min(i, a.block - 1)).values * (float)(i < a.block);
    }
    mean.values *= reciprocal(a.block);
    mean.rotate(a, a.index_key_norm, a.block_angles + row * a.angle_stride);
    mean.store(LayerCache(a, span).block_keys + (i64)(position / a.block) * a.index_size);
  }
  if (is_prefill(a.table.rows)) return;  // many rows could overwrite slots in use: `save_to_ring` follows
  key.each([&](int d, float value) LAMBDA { raw_keys.slot(position)[d] = value; });
}

template <int MOST>
INLINE void store_head(const Attention& a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int head = block_x(), row = block_y(), size = a.size, column;
  Span span = span_of(a.table, row);
  const float* norm = nullptr;
  half* query = nullptr;
  bool is_key = false, is_value = false;
  if (head < a.heads) {
    column = head * size << a.gated;
    norm = a.query_norm;
    query = a.queries + ((i64)row * a.heads + head) * size;
  } else if ((head -= a.heads) < a.kv_heads) {
    column = key_column(a) + head * size;
    norm = a.key_norm;
    is_key = true;
  } else if ((head -= a.kv_heads) < a.kv_heads) {
    column = value_column(a) + head * size;
    is_value = true;
  } else if ((head -= a.kv_heads) < a.index_heads) {
    size = a.index_size;
    column = value_column(a) + a.kv_heads * a.size + head * size;
    norm = a.index_query_norm;
    query = a.index_queries + (row * a.index_heads + head) * size;
  } else {
    return store_index_key(a, span, row);
  }
  int partner_column = is_key ? value_column(a) + head * size : column;
  const float* projected = a.projected + (i64)row * a.stride;
  Head<MOST> own(projected + column, size), partner(projected + partner_column, size);
  if (a.bias) {
    own.values += Head<MOST>(a.bias + column, size).values;
    partner.values += Head<MOST>(a.bias + partner_column, size).values;
  }
  if (!is_value) {
    own.rotate(a, norm, a.angles + row * a.angle_stride);
  } else if (a.normed_values) {
    own.normalize(nullptr, a.eps);
  }
  if (block_x() < a.heads) own.values *= a.query_scale;
  if (query) return own.store(query);
  // Earlier rows multiply this value by zero, so a NaN in it would spoil them too. Its key carries the NaN
  // instead, since they never use that score.
  if (is_value) own.mark_where_beyond(own, HALF_MAX, 0);
  if (is_key) own.mark_where_beyond(partner, a.normed_values ? FLOAT_MAX : HALF_MAX, NOT_A_NUMBER);
  LayerCache cache(a, span);
  bool eight_bit = is_value ? a.eight_bit_values : a.eight_bit_keys;
  own.store(cache.head(a, is_value ? cache.values_at : cache.keys_at, head, eight_bit),
            (i64)cache.slot(position_of(span, row)) * size, eight_bit);
}

KERNEL(WAVE) attention_store(Attention a) { store_head<HEAD_PART>(a); }
KERNEL(WAVE) attention_store_large(Attention a) { store_head<MAX_HEAD_SIZE>(a); }

// Norms and rotates each row's queries and keys, and writes the caches at its position.
// Grid: a wave per head (queries, keys, values, indexer queries, the indexer key), by rows.
#include "../attention_layout.h"
#include "math.h"

// One head, spread over a wave's registers. Lanes past its end hold zeros.
struct Head {
  static constexpr int PER_LANE = MAX_HEAD_SIZE / WAVE;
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

  // target = rope(rms(values) * norm). A null `norm` skips the norm.
  INLINE void store_rotated(const Attention& a, const float* norm, const float* angles, half* target) {
    static SHARED float normed[MAX_HEAD_SIZE];
    if (norm) {
      Head weights(norm, size);
      float squares = 0;
      UNROLL for (int i = 0; i < PER_LANE; i++)
        squares = fma(values[i], values[i], squares);
      values *= inverse_rms(lanes_sum(squares), size, a.eps) * weights.values;
    }
    each([&](int d, float value) LAMBDA { normed[d] = value; });
    sync_shared();
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      Rotation rotation(a, angles, min(dimension(i), a.rope_dims - 1));
      float rotated = fma(values[i], rotation.cosine, normed[rotation.partner] * rotation.sine);
      values[i] = dimension(i) < a.rope_dims ? rotated : values[i];
    }
    each([&](int d, float value) LAMBDA { target[d] = to_half(value); });
  }
};

// The last row of a block rewrites its key from the raw keys, so a rejected row leaves no trace.
INLINE void store_index_key(const Attention& a, const Span& span, int row) {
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
    mean.store_rotated(a, a.index_key_norm, a.block_angles + row * a.angle_stride,
                       LayerCache(a, span).block_keys + (i64)(position / a.block) * a.index_size);
  }
  if (is_prefill(a.table.rows)) return;  // many rows could overwrite slots in use: `save_to_ring` follows
  key.each([&](int d, float value) LAMBDA { raw_keys.slot(position)[d] = value; });
}

KERNEL(WAVE) attention_store(Attention a) {
  await_earlier_kernels();
  int head = block_x(), row = block_y(), size = a.size;
  Span span = span_of(a.table, row);
  LayerCache cache(a, span);
  const float* source = a.projected + (i64)row * a.stride;
  const float* keys = source + (a.heads * size << a.gated);
  const float* norm;
  half* target;
  auto cached = [&](half* part, int kv_head) LAMBDA {
    return part + kv_head * cache.head_stride + (i64)position_of(span, row) * a.size;
  };
  if (head < a.heads) {
    source += head * size << a.gated;
    norm = a.query_norm;
    target = a.queries + ((i64)row * a.heads + head) * size;
  } else if ((head -= a.heads) < a.kv_heads) {
    source = keys + head * size;
    norm = a.key_norm;
    target = cached(cache.keys, head);
  } else if ((head -= a.kv_heads) < a.kv_heads) {
    source = keys + (a.kv_heads + head) * size;
    return Head(source, size).each([&](int d, float value) LAMBDA {
      cached(cache.values, head)[d] = to_half(value);
    });
  } else if ((head -= a.kv_heads) < a.index_heads) {
    size = a.index_size;
    source = keys + 2 * a.kv_heads * a.size + head * size;
    norm = a.index_query_norm;
    target = a.index_queries + (row * a.index_heads + head) * size;
  } else {
    return store_index_key(a, span, row);
  }
  Head(source, size).store_rotated(a, norm, a.angles + row * a.angle_stride, target);
}

// Norms and rotates each row's queries and keys, and writes the caches at its position.
// Grid: a wave per head (queries, keys, values, indexer queries, the indexer key), by rows.
#include "../attention_layout.h"
#include "math.h"

// target = rope(rms(source) * norm). A null `norm` skips the norm.
template <class Source>
INLINE void norm_and_rotate(const Attention& a, Source source, int size, const float* norm,
                            const float* angles, half* target) {
  float squares = 0;
  _Pragma("unroll 4") for (int i = lane_index(); i < size; i += WAVE) squares =
      fma(source(i), source(i), squares);
  float scale = inverse_rms(lanes_sum(squares), size, a.eps);
  auto normed = [&](int i) LAMBDA { return norm ? source(i) * scale * norm[i] : source(i); };
  for (int i = lane_index(); i < size; i += WAVE) {
    float value = normed(i);
    if (i < a.rope_dims) {
      Rotation rotation(a, angles, i);
      value = fma(value, rotation.cosine, normed(rotation.partner) * rotation.sine);
    }
    target[i] = to_half(value);
  }
}

// The last row of a block rewrites its key from the raw keys, so a rejected row leaves no trace.
INLINE void store_index_key(const Attention& a, int first, int row) {
  int position = first + row;
  if ((position + 1) % a.block == 0) {
    auto mean = [&](int i) LAMBDA {
      float sum = 0;
      _Pragma("unroll 4") for (int p = position + 1 - a.block; p <= position; p++) sum +=
          history_row(a.index_inputs, first, p)[i];
      return sum * reciprocal(a.block);
    };
    norm_and_rotate(a, mean, a.index_size, a.index_key_norm, a.angles + row * a.rope_dims,
                    a.block_keys + (i64)(position / a.block) * a.index_size);
  }
  if (a.rows > DECODE_ROWS) return;  // so many rows could overwrite slots in use: `remember` follows
  for (int i = lane_index(); i < a.index_size; i += WAVE) {
    ring_slot(a.index_inputs, position)[i] = history_row(a.index_inputs, first, position)[i];
  }
}

KERNEL(WAVE) attention_store(Attention a) {
  int head = block_x(), row = block_y(), first = a.cursor->position, size = a.size;
  const float* source = a.projected + (i64)row * a.stride;
  const float* keys = source + (a.heads * size << a.gated);
  const float* norm;
  half* target;
  auto cached = [&](half* cache, int kv_head)
                    LAMBDA { return cache + ((i64)kv_head * a.context + first + row) * a.size; };
  if (head < a.heads) {
    source += head * size << a.gated;
    norm = a.query_norm;
    target = a.queries + ((i64)row * a.heads + head) * size;
  } else if ((head -= a.heads) < a.kv_heads) {
    source = keys + head * size;
    norm = a.key_norm;
    target = cached(a.keys, head);
  } else if ((head -= a.kv_heads) < a.kv_heads) {
    source = keys + (a.kv_heads + head) * size;
    _Pragma("unroll 4") for (int i = lane_index(); i < size; i += WAVE) cached(a.values, head)[i] =
        to_half(source[i]);
    return;
  } else if ((head -= a.kv_heads) < a.index_heads) {
    size = a.index_size;
    source = keys + 2 * a.kv_heads * a.size + head * size;
    norm = a.index_query_norm;
    target = a.index_queries + (row * a.index_heads + head) * size;
  } else {
    return store_index_key(a, first, row);
  }
  norm_and_rotate(
      a, [&](int i) LAMBDA { return source[i]; }, size, norm, a.angles + (row + a.block - 1) * a.rope_dims,
      target);
}

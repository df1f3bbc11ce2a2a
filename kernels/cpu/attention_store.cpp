// Norms and rotates each row's queries and keys, and writes the caches at its position.
#include "../attention_layout.h"
#include "matmul.h"
#include "ring.h"

namespace {

// target = rope(rms(source) * norm). A null `norm` skips the norm.
void norm_and_rotate(const Attention& a, const float* source, int size, const float* norm,
                     const float* angles, half* target) {
  float normed[MAX_HEAD_SIZE], rotated[MAX_HEAD_SIZE], scale = norm ? inverse_rms(source, size, a.eps) : 1;
  for (int i = 0; i < size; i++) rotated[i] = normed[i] = norm ? source[i] * scale * norm[i] : source[i];
  for (int i = 0; i < a.rope_dims; i++) {
    Rotation rotation(a, angles, i);
    rotated[i] = multiply_add(normed[i], rotation.cosine, normed[rotation.partner] * rotation.sine);
  }
  for (int i = 0; i < size; i++) target[i] = to_half(rotated[i]);
}

void store_block_key(const Attention& a, const Span& span, int row) {
  int position = position_of(span, row);
  float mean[MAX_HEAD_SIZE] = {};
  for (int p = position + 1 - a.block; p <= position; p++) {
    const float* raw = RingView(a.index_inputs, span).row(p);
    for (int i = 0; i < a.index_size; i++) mean[i] += raw[i] / a.block;
  }
  norm_and_rotate(a, mean, a.index_size, a.index_key_norm, a.block_angles + row * a.angle_stride,
                  LayerCache(a, span).block_keys + (i64)(position / a.block) * a.index_size);
}

}  // namespace

OP(attention_store, Attention) {
  each_row(pool, count_of(a.table.rows), [&](int row) {
    Span span = span_of(a.table, row);
    LayerCache cache(a, span);
    int position = position_of(span, row);
    const float *source = a.projected + (i64)row * a.stride, *angles = a.angles + row * a.angle_stride;
    for (int head = 0; head < a.heads; head++, source += a.size << a.gated) {
      norm_and_rotate(a, source, a.size, a.query_norm, angles,
                      a.queries + ((i64)row * a.heads + head) * a.size);
    }
    for (int head = 0; head < a.kv_heads; head++, source += a.size) {
      i64 at = head * cache.head_stride + (i64)position * a.size;
      norm_and_rotate(a, source, a.size, a.key_norm, angles, cache.keys + at);
      for (int i = 0; i < a.size; i++) cache.values[at + i] = to_half(source[a.kv_heads * a.size + i]);
    }
    source += a.kv_heads * a.size;
    for (int head = 0; head < a.index_heads; head++, source += a.index_size) {
      norm_and_rotate(a, source, a.index_size, a.index_query_norm, angles,
                      a.index_queries + (row * a.index_heads + head) * a.index_size);
    }
    if (a.index_heads && (position + 1) % a.block == 0) store_block_key(a, span, row);
  });
  if (a.index_heads) save_to_ring(a.index_inputs);
}

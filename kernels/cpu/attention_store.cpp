// Norms and rotates each row's queries and keys, and writes the caches at its position.
#include "../attention_layout.h"
#include "history.h"
#include "matmul.h"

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

void store_block_key(const Attention& a, int row) {
  int first = a.cursor->position, position = first + row;
  float mean[MAX_HEAD_SIZE] = {};
  for (int p = position + 1 - a.block; p <= position; p++) {
    const float* raw = history_row(a.index_inputs, first, p);
    for (int i = 0; i < a.index_size; i++) mean[i] += raw[i] / a.block;
  }
  norm_and_rotate(a, mean, a.index_size, a.index_key_norm, a.angles + row * a.rope_dims,
                  a.block_keys + (i64)(position / a.block) * a.index_size);
}

}  // namespace

OP(attention_store, Attention) {
  each_row(pool, a.rows, [&](int row) {
    int position = a.cursor->position + row;
    const float *source = a.projected + (i64)row * a.stride,
                *angles = a.angles + (row + a.block - 1) * a.rope_dims;
    for (int head = 0; head < a.heads; head++, source += a.size << a.gated) {
      norm_and_rotate(a, source, a.size, a.query_norm, angles,
                      a.queries + ((i64)row * a.heads + head) * a.size);
    }
    for (int head = 0; head < a.kv_heads; head++, source += a.size) {
      i64 at = ((i64)head * a.context + position) * a.size;
      norm_and_rotate(a, source, a.size, a.key_norm, angles, a.keys + at);
      for (int i = 0; i < a.size; i++) a.values[at + i] = to_half(source[a.kv_heads * a.size + i]);
    }
    source += a.kv_heads * a.size;
    for (int head = 0; head < a.index_heads; head++, source += a.index_size) {
      norm_and_rotate(a, source, a.index_size, a.index_query_norm, angles,
                      a.index_queries + (row * a.index_heads + head) * a.index_size);
    }
    if (a.index_heads && (position + 1) % a.block == 0) store_block_key(a, row);
  });
  if (a.index_heads) remember(a.index_inputs);
}

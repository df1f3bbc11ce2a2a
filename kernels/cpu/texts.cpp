// The ops of a pass that holds many texts. All work is cut by position in a text, so its neighbours change no
// bit.
#include "../texts.h"

#include "matmul.h"

namespace {

int group_count(const TextTable& table) {
  int count = 0;
  while (count < table.most && table.groups[count].length) count++;
  return count;
}

#if defined(__AVX512F__)
constexpr int STRIP = 4;  // queries
#else
constexpr int STRIP = 2;
#endif
using Run = Vector<float, GROUP>;

// sums += x[STRIP, depth] * right[depth, GROUP], where both have rows of their own length.
INLINE void multiply_run(Run (&sums)[STRIP], const float* x, int x_stride, const float* right, int stride,
                         int depth) {
  for (int i = 0; i < depth; i++) {
    Run values = load<Run>(right + i * stride);
    UNROLL for (int row = 0; row < STRIP; row++)
      sums[row] = multiply_add<Run>(x[row * x_stride + i], values, sums[row]);
  }
}

// Keys are stored transposed, so that a query's scores come out side by side.
void split_group(const TextAttention& a, const TextGroup& group, int index, float* target) {
  TextHead head(a, index);
  int size = a.size;
  bool is_key = !head.is_query && !head.is_value;
  if (group_rows(group) < GROUP) __builtin_memset(target, 0, GROUP * size * sizeof(float));
  for (int row = 0; row < group_rows(group); row++) {
    float values[MAX_TEXT_HEAD], scale = head.is_query ? a.scale : 1;
    const float* x = a.projected + row_in_pass(group, row) * a.stride + index * size;
    for (int i = 0; i < size; i += 8)
      store(values + i, load8(x + i) + (a.bias ? load8(a.bias + index * size + i) : 0));
    if (head.norm) scale *= inverse_rms(values, size, a.eps);
    for (int i = 0; i < size; i += 8)
      store(values + i, load8(values + i) * scale * (head.norm ? load8(head.norm + i) : 1));
    for (int pair = 0; !head.is_value && pair < a.rope_pairs; pair++)
      turn_pair(a, group.position + row, values, pair);
    for (int i = 0; is_key && i < size; i++) target[i * GROUP + row] = values[i];
    for (int i = 0; !is_key && i < size; i += 8) store(target + row * size + i, load8(values + i));
  }
}

// A strip of one head's queries, on its way through its text's keys.
struct Attending {
  Run sums[MAX_TEXT_HEAD / GROUP][STRIP] = {};
  float largest[STRIP], total[STRIP] = {};

  // Turns a query's scores into weights, under its running maximum. It sees the first `seen` keys.
  INLINE void soften(int row, Run scores, int seen, int size, float* weights) {
    store(weights, scores);
    for (int i = 0; i < GROUP; i++) weights[i] = i < seen ? weights[i] : -INFINITE;
    float top = max(largest[row], __builtin_reduce_max(load<Run>(weights))),
          factor = exponential(largest[row] - top);
    for (int i = 0; i < GROUP; i++) weights[i] = exponential(weights[i] - top);
    Run all = load<Run>(weights);
    largest[row] = top,
    total[row] = total[row] * factor + lanes_sum((all.lo + all.hi).lo + (all.lo + all.hi).hi);
    for (int i = 0; i < size / GROUP; i++) sums[i][row] *= factor;
  }
};

void attend_group(const TextAttention& a, const float* split, int number, int head) {
  TextGroup group = a.table.groups[number];
  int size = a.size, keys_at = key_head(a, head),
      end = a.causal ? group.position + group_rows(group) : group.length;
  for (int first = 0; first < group_rows(group); first += STRIP) {
    Attending strip;
    for (float& largest : strip.largest) largest = -FLOAT_MAX;
    for (int position = 0; position < end; position += GROUP) {
      int other = number + (position - group.position) / GROUP, count = min(end - position, GROUP);
      Run scores[STRIP] = {};
      float weights[STRIP][GROUP];
      multiply_run(scores, split_head(a, split, number, head) + first * size, size,
                   split_head(a, split, other, keys_at), GROUP, size);
      UNROLL for (int row = 0; row < STRIP; row++)
        strip.soften(row, scores[row], a.causal ? group.position + first + row + 1 - position : count, size,
                     weights[row]);
      const float* values = split_head(a, split, other, keys_at + a.kv_heads);
      for (int i = 0; i < size / GROUP; i++) {
        Run sums[STRIP];
        __builtin_memcpy(sums, strip.sums[i], sizeof sums);
        multiply_run(sums, weights[0], GROUP, values + i * GROUP, size, count);
        __builtin_memcpy(strip.sums[i], sums, sizeof sums);
      }
    }
    for (int row = 0; row < min(STRIP, group_rows(group) - first); row++) {
      half* y = a.y + (row_in_pass(group, first + row) * a.heads + head) * size;
      for (int i = 0; i < size; i += 8)
        store(y + i, to_halves(load8((const float*)&strip.sums[i / GROUP][row] + i % GROUP) *
                               (1 / strip.total[row])));
    }
  }
}

}  // namespace

OP(text_places, TextPlaces) {
  pool.each(group_count(a.table), [&](int number) {
    const TextPlaces own = a;  // which no value can alias, so that the loop is vectorised
    const TextGroup group = a.table.groups[number];
    for (int row = 0; row < group_rows(group); row++) {
      for (int column = 0; column < own.width; column++) add_place(own, group, row, column);
    }
  });
}

OP(attend_texts, TextAttention) {
  int groups = group_count(a.table), heads = a.heads + 2 * a.kv_heads;
  float* split = pool.scratch<float>((i64)groups * heads * GROUP * a.size);
  pool.each(groups, [&](int number) {
    for (int head = 0; head < heads; head++)
      split_group(a, a.table.groups[number], head, split_head(a, split, number, head));
  });
  pool.each(groups * a.heads, [&](int task) { attend_group(a, split, task / a.heads, task % a.heads); });
}

OP(pool_texts, TextPooling) {
  pool.each(group_count(a.table), [&](i64 number) {
    if (a.table.groups[number].position) return;
    PooledRows rows(a, a.table.groups[number]);
    for (int column = 0; column < a.width; column += 8) {
      float8 sums = 0;
      for (i64 row = 0; row < rows.count; row++) sums += load8(rows.first + row * a.width + column);
      store(a.y + number * a.width + column, sums / rows.count);
    }
  });
}

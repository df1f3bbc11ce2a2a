// The indexer's choice of blocks, then attention in the chunks and splits that gpu/attention.hip describes.
#include "../attention_layout.h"
#include "matmul.h"
#include "select.h"

namespace {

void choose_blocks(Pool& pool, const Attention& a, int first_row, int rows) {
  constexpr int TASK_BLOCKS = 1024;
  int most = 0;
  for (int i = 0; i < rows; i++) most = max(most, complete_blocks(a, first_row + i));
  int tasks = divide_up(most, TASK_BLOCKS);
  if (most <= a.budget) return;
  pool.each(rows * tasks, [&](int task) {
    int row = first_row + task / tasks, first = task % tasks * TASK_BLOCKS;
    const half* queries = a.index_queries + row * a.index_heads * a.index_size;
    const half* keys = LayerCache(a, span_of(a.table, row)).block_keys;
    for (int block = first, end = min(first + TASK_BLOCKS, complete_blocks(a, row)); block < end; block++) {
      float score = 0;
      for (int head = 0; head < a.index_heads; head++) {
        score +=
            max(dot(queries + head * a.index_size, keys + (i64)block * a.index_size, a.index_size), 0.0f);
      }
      row_scores(a, row)[block] = score;
    }
  });
  u32* heaps = pool.scratch<u32>((i64)rows * a.budget);
  pool.each(rows, [&](int i) {
    int row = first_row + i;
    if (complete_blocks(a, row) <= a.budget) return;
    select_largest(row_scores(a, row), complete_blocks(a, row), a.budget, heaps + i * a.budget,
                   a.selected + row * a.budget);
  });
}

// Advances one head's partial result (sums, largest score, total weight) over a chunk of tokens.
template <int SIZE>
void attend_chunk(const half* query, const half* const* keys, const half* const* values, int count,
                  float* partial) {
  constexpr int STRIP = 64;
  using Strip = Vector<float, STRIP>;
  float q[SIZE], weights[ATTENTION_CHUNK], largest = partial[SIZE];
  for (int i = 0; i < SIZE; i++) q[i] = (float)query[i] / __builtin_sqrtf(SIZE);
  for (int t = 0; t < count; t++) weights[t] = dot(q, keys[t], SIZE);
  for (int t = 0; t < count; t++) largest = max(largest, weights[t]);
  for (int t = 0; t < count; t++) weights[t] = exponential(weights[t] - largest);
  float rescale = exponential(partial[SIZE] - largest), total = partial[SIZE + 1] * rescale;
  for (int t = 0; t < count; t++) total += weights[t];
  for (int first = 0; first < SIZE; first += STRIP) {
    Strip sums = load<Strip>(partial + first) * rescale;
    for (int t = 0; t < count; t++) {
      auto value = load<Vector<half, STRIP>>(values[t] + first);
      sums = multiply_add<Strip>(weights[t], __builtin_convertvector(value, Strip), sums);
    }
    store(partial + first, sums);
  }
  partial[SIZE] = largest;
  partial[SIZE + 1] = total;
}

// A chunk's keys or values as halves. Bytes are widened once for all the heads that share them.
struct Chunk {
  half widened[ATTENTION_CHUNK * MAX_HEAD_SIZE];
  const half* rows[ATTENTION_CHUNK];

  void find(CachedHead cached, bool eight_bit, const int* slots, int count, int size) {
    for (int t = 0; t < count; t++) {
      i64 at = (i64)slots[t] * size;
      rows[t] = eight_bit ? widened + t * size : cached.halves() + at;
      for (int i = 0; eight_bit && i < size; i += 8)
        store(widened + t * size + i, cached.read<8>(at + i, true));
    }
  }
};

void attend_split(const Attention& a, int row, int kv_head, int split) {
  constexpr decltype(&attend_chunk<64>) BY_SIZE[] = {attend_chunk<64>, attend_chunk<128>, attend_chunk<256>,
                                                     attend_chunk<512>};
  Visible visible(a, row);
  const LayerCache& cache = visible.cache;
  int group = a.heads / a.kv_heads, slots[ATTENTION_CHUNK];
  Chunk keys, values;
  for (int first = split * ATTENTION_CHUNK; first < visible.count; first += a.splits * ATTENTION_CHUNK) {
    int count = min(ATTENTION_CHUNK, visible.count - first);
    for (int t = 0; t < count; t++) slots[t] = visible.slot(first + t);
    keys.find(cache.head(a, cache.keys_at, kv_head, a.eight_bit_keys), a.eight_bit_keys, slots, count,
              a.size);
    values.find(cache.head(a, cache.values_at, kv_head, a.eight_bit_values), a.eight_bit_values, slots, count,
                a.size);
    for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
      float* partial = partial_of(a, row, head, split);
      if (first == split * ATTENTION_CHUNK) {
        __builtin_memset(partial, 0, (a.size + 2) * sizeof(float));
        partial[a.size] = -INFINITE;
      }
      BY_SIZE[__builtin_ctz(a.size / 64)](a.queries + ((i64)row * a.heads + head) * a.size, keys.rows,
                                          values.rows, count, partial);
    }
  }
}

void merge(const Attention& a, int row, int head) {
  int splits = splits_used(a, row);
  float sums[MAX_HEAD_SIZE] = {}, largest = -INFINITE, total = 0;
  for (int split = 0; split < splits; split++)
    largest = max(largest, partial_of(a, row, head, split)[a.size]);
  for (int split = 0; split < splits; split++) {
    const float* partial = partial_of(a, row, head, split);
    float factor = exponential(partial[a.size] - largest);
    total = multiply_add(partial[a.size + 1], factor, total);
    for (int i = 0; i < a.size; i++) sums[i] = multiply_add(partial[i], factor, sums[i]);
  }
  if (!splits) total = 1;  // An assistant that warms up sees no token.
  const float* gate = a.projected + (i64)row * a.stride + (2 * head + 1) * a.size;
  half* y = a.y + ((i64)row * a.heads + head) * a.size;
  for (int i = 0; i < a.size; i++) y[i] = to_half(sums[i] / total * (a.gated ? sigmoid(gate[i]) : 1));
}

}  // namespace

OP(attend, Attention) {
  int rows = count_of(a.table.rows), splits = 0;
  for (int first = 0; a.index_heads && first < rows; first += a.scored_rows)
    choose_blocks(pool, a, first, min(a.scored_rows, rows - first));
  for (int row = 0; row < rows; row++) splits = max(splits, splits_used(a, row));
  pool.each(a.kv_heads * splits * rows,
            [&](int task) { attend_split(a, task % rows, task / rows / splits, task / rows % splits); });
  each_row(pool, rows, [&](int row) {
    for (int head = 0; head < a.heads; head++) merge(a, row, head);
  });
}

// Attention row by row: for decode, and for prefilled rows that each have their own choice of tokens.
//
// Split s of a row takes its chunks s, s + splits, ..., and `attention_merge` adds the splits in order, so
// nothing depends on the other rows.
#include "attention.h"

// Grid: splits and their parts of a head, by runs of up to TILE query heads within a KV head, by rows.
template <int SIZE>
INLINE void attend(const Attention& a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int split = block_x() / HEAD_PARTS<SIZE>, part = block_x() % HEAD_PARTS<SIZE>;
  int row = block_z(), group = a.heads / a.kv_heads, runs = divide_up(group, TILE);
  int kv_head = block_y() / runs, in_group = block_y() % runs * TILE;
  int first_head = kv_head * group + in_group, heads = min(TILE, group - in_group);
  Visible visible(a, row);
  bool prefill = is_prefill(a.table.rows);
  if (split * ATTENTION_CHUNK >= visible.count || (prefill && row < dense_rows(a))) return;
  auto query = [&](int i) LAMBDA { return Query{row, first_head + min(i, heads - 1), visible.count, 0}; };
  Attender<SIZE, 1> block(a, kv_head, part, visible, split, a.splits, query);
  if (prefill) return block.finish(a, heads, query);
  UNROLL for (int s = 0; s < block.SUMS; s++) {
    if (sum_row(s) >= heads) continue;
    float* partial = partial_of(a, row, first_head + sum_row(s), split);
    UNROLL for (int t = 0; t < block.TILES; t++)
      partial[block.dimension(s) + t] = block.sums[0][t][s];
  }
  if (!part && block.softened(0) < heads && thread_index() % block.QUERY_LANES == 0) {
    float* partial = partial_of(a, row, first_head + block.softened(0), split);
    partial[SIZE] = block.largest[0];
    partial[SIZE + 1] = block.total[0];
  }
}

KERNEL(ATTENTION_THREADS) attend_64(Attention a) { attend<64>(a); }
KERNEL(ATTENTION_THREADS) attend_128(Attention a) { attend<128>(a); }
KERNEL(ATTENTION_THREADS) attend_256(Attention a) { attend<256>(a); }
KERNEL(ATTENTION_THREADS) attend_512(Attention a) { attend<512>(a); }

// Grid: heads by rows by parts of a head, and a thread per dimension.
KERNEL(PLAIN_THREADS) attention_merge(Attention a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int head = block_x(), row = block_y(), dimension = block_z() * HEAD_PART + thread_index();
  int splits = splits_used(a, row);
  float gate = gate_of(a, row, head, dimension);
  float largest = -INFINITE, total = 0, sum = 0;
  for (int split = lane_index(); split < splits; split += WAVE)
    largest = max(largest, partial_of(a, row, head, split)[a.size]);
  largest = lanes_max(largest);
  _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
    const float* partial = partial_of(a, row, head, split);
    float factor = exp(partial[a.size] - largest);
    total = fma(partial[a.size + 1], factor, total);
    sum = fma(partial[dimension], factor, sum);
  }
  a.y[((i64)row * a.heads + head) * a.size + dimension] =
      splits ? to_half(sum * reciprocal(total) * gate) : 0;
}

// Sparse attention's choice of blocks: score = sum over heads of relu(query . block key), best `budget` kept.
// Rows that still fit the budget attend to everything, and both kernels return at once.
#include "../attention_layout.h"
#include "select.h"
#include "tiles.h"

// Up to NARROW_ROWS rows of one sequence, which share its keys. The waves stride over tiles of them.
INLINE void score_rows(const Attention& a, const Span& span, int first_row, int end) {
  constexpr int WAVES = PLAIN_THREADS / WAVE, SUMS = NARROW_ROWS / 2, HEADS = 4;
  int blocks = position_of(span, end) / a.block;
  if (blocks <= a.budget) return;
  auto queries = rows_of(a.index_queries, a.index_heads * a.index_size, first_row, end);
  auto block_keys = rows_of(LayerCache(a, span).block_keys, a.index_size, 0, blocks);
  for (int first = (block_x() * WAVES + uniform(wave_index())) * TILE; first < blocks;
       first += a.sharers * WAVES * TILE) {
    float8 scores = 0;
    for (int first_head = 0; first_head < a.index_heads; first_head += HEADS) {
      float8 dots[HEADS] = {};
      for (int column = 0; column < a.index_size; column += GROUP) {
        WeightFragment keys = load_weights(first, column, block_keys);
        UNROLL for (int h = 0; h < HEADS; h++) {
          int head = min(first_head + h, a.index_heads - 1);
          matrix_step(dots[h], keys, load_inputs<NARROW_ROWS>(0, head * a.index_size + column, queries));
        }
      }
      UNROLL for (int h = 0; h < HEADS; h++) {
        if (first_head + h < a.index_heads) scores += max<float8>(dots[h], 0);
      }
    }
    // A row's scores past its own blocks are never read.
    UNROLL for (int s = 0; s < SUMS; s++) {
      int row = first_row + sum_row(s), block = first + sum_output(s);
      if (row < end && block < blocks) row_scores(a, row)[block] = scores[s];
    }
  }
}

// Grid: `sharers`, by runs of NARROW_ROWS rows.
KERNEL(PLAIN_THREADS) index_score(Attention a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int row = a.first_scored + block_y() * NARROW_ROWS, end = min(row + NARROW_ROWS, count_of(a.table.rows));
  _Pragma("nounroll") while (row < end) {
    Span span = span_of(a.table, row);
    int stop = uniform(min(end, end_row(span)));
    score_rows(a, span, row, stop);
    row = stop;
  }
}

// A block per row.
KERNEL(SELECT_THREADS) index_select(Attention a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int row = a.first_scored + block_x(), blocks = complete_blocks(a, row);
  if (blocks <= a.budget) return;
  select_largest(row_scores(a, row), blocks, a.budget,
                 [&](int slot, int block) LAMBDA { a.selected[row * a.budget + slot] = block; });
}

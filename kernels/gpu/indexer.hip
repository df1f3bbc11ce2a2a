// Sparse attention's choice of blocks: score = sum over heads of relu(query . block key), best `budget` kept.
// Rows that still fit the budget attend to everything, and both kernels return at once.
#include "../attention_layout.h"
#include "select.h"
#include "tiles.h"

// Grid: INDEX_BLOCKS whose waves stride over tiles of keys, by runs of DECODE_ROWS rows.
KERNEL(PLAIN_THREADS) index_score(Attention a) {
  constexpr int WAVES = PLAIN_THREADS / WAVE, SUMS = DECODE_ROWS / 2, HEADS = 4;
  int first_row = block_y() * DECODE_ROWS,
      blocks = complete_blocks(a, min(first_row + DECODE_ROWS, a.rows) - 1);
  if (blocks <= a.budget) return;
  auto queries = rows_of(a.index_queries, a.index_heads * a.index_size, first_row, a.rows);
  for (int first = (block_x() * WAVES + uniform(wave_index())) * TILE; first < blocks;
       first += INDEX_BLOCKS * WAVES * TILE) {
    float8 scores = 0;
    for (int first_head = 0; first_head < a.index_heads; first_head += HEADS) {
      float8 dots[HEADS] = {};
      for (int column = 0; column < a.index_size; column += GROUP) {
        WeightFragment keys = load_weights(first, column, rows_of(a.block_keys, a.index_size, 0, blocks));
        UNROLL for (int h = 0; h < HEADS; h++) {
          int head = min(first_head + h, a.index_heads - 1);
          matrix_step(dots[h], keys, load_inputs<DECODE_ROWS>(0, head * a.index_size + column, queries));
        }
      }
      UNROLL for (int h = 0; h < HEADS; h++) {
        if (first_head + h < a.index_heads) scores += max<float8>(dots[h], 0);
      }
    }
    // A row's scores past its own blocks are never read.
    UNROLL for (int s = 0; s < SUMS; s++) {
      int row = first_row + sum_row(s), block = first + sum_output(s);
      if (row < a.rows && block < blocks) row_scores(a, row)[block] = scores[s];
    }
  }
}

// A block per row.
KERNEL(SELECT_THREADS) index_select(Attention a) {
  int row = block_x(), blocks = complete_blocks(a, row);
  if (blocks <= a.budget) return;
  select_largest(row_scores(a, row), blocks, a.budget,
                 [&](int slot, int block) LAMBDA { a.selected[row * a.budget + slot] = block; });
}

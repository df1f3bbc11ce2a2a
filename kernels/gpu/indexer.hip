// Sparse attention's choice of blocks: score = sum over heads of relu(query . block key), best `budget` kept.
// Rows that still fit the budget attend to everything, and both kernels return at once.
#include "../attention_layout.h"
#include "select.h"

// Grid: INDEX_BLOCKS that stride over the keys, by rows. A thread scores a key, four heads at a time.
KERNEL(PLAIN_THREADS) index_score(Attention a) {
  constexpr int HEADS = 4;
  static SHARED float queries[MAX_INDEX_WIDTH];
  int row = block_y(), blocks = complete_blocks(a, row), width = a.index_heads * a.index_size;
  if (blocks <= a.budget || block_x() * PLAIN_THREADS >= blocks) return;
  for (int i = thread_index(); i < width; i += PLAIN_THREADS) queries[i] = a.index_queries[row * width + i];
  sync_shared();
  for (int block = block_x() * PLAIN_THREADS + thread_index(); block < blocks;
       block += INDEX_BLOCKS * PLAIN_THREADS) {
    const half8* key = (const half8*)(a.block_keys + (i64)block * a.index_size);
    float score = 0;
    for (int first = 0; first < a.index_heads; first += HEADS) {
      float dots[HEADS] = {};
      _Pragma("unroll 4") for (int piece = 0; piece < a.index_size / 8; piece++) {
        float8 k = __builtin_convertvector(key[piece], float8);
        UNROLL for (int h = 0; h < HEADS; h++) {
          const float4* query =
              (const float4*)queries + min(first + h, a.index_heads - 1) * (a.index_size / 4) + piece * 2;
          UNROLL for (int i = 0; i < 8; i++)
            dots[h] = fma(k[i], query[i / 4][i % 4], dots[h]);
        }
      }
      UNROLL for (int h = 0; h < HEADS; h++)
        score += first + h < a.index_heads ? max(dots[h], 0.0f) : 0;
    }
    row_scores(a, row)[block] = score;
  }
}

// A block per row.
KERNEL(SELECT_THREADS) index_select(Attention a) {
  int row = block_x(), blocks = complete_blocks(a, row);
  if (blocks <= a.budget) return;
  select_largest(row_scores(a, row), blocks, a.budget,
                 [&](int slot, int block) LAMBDA { a.selected[row * a.budget + slot] = block; });
}

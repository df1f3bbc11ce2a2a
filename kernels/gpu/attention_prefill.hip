// Attention for prefilled rows that see every token before them, so that many rows share each key and value.
#include "attention.h"

// Grid: runs of one KV head's queries, row after row, by KV heads. The last rows see most, so they go first.
template <int SIZE>
INLINE void attend_tiled(const Attention& a) {
  using Block = Attender<SIZE, (SIZE > 128 ? TILED_QUERIES / 2 : TILED_QUERIES) / TILE>;
  int group = a.heads / a.kv_heads, all = dense_rows(a) * group;
  int first = (divide_up(all, Block::QUERIES) - 1 - block_x()) * Block::QUERIES;
  if (first < 0) return;
  int count = min(+Block::QUERIES, all - first), position = a.table.spans->position;
  auto query = [&](int i) LAMBDA {
    int at = first + min(i, count - 1), row = (u32)at / group;
    return Query{row, block_y() * group + at - row * group, position + row + 1};
  };
  Block(a, block_y(), Visible(a, query(count - 1).row), 0, 1, query).finish(a, count, query);
}

KERNEL(ATTENTION_THREADS) attend_tiled_64(Attention a) { attend_tiled<64>(a); }
KERNEL(ATTENTION_THREADS) attend_tiled_128(Attention a) { attend_tiled<128>(a); }
KERNEL(ATTENTION_THREADS) attend_tiled_256(Attention a) { attend_tiled<256>(a); }

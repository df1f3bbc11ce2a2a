// Attention for prefilled rows that see a whole run of tokens, so that many rows share each key and value.
#include "attention.h"

// Grid: runs of one KV head's queries, row after row, by KV heads, by parts of a head.
// The last rows see most, so they go first.
template <int SIZE>
INLINE void attend_tiled(const Attention& a) {
  using Block = Attender<SIZE, (TILED_QUERIES >> (SIZE > 128) >> MAY_BE_EIGHT_BIT) / TILE>;
  int group = a.heads / a.kv_heads, all = dense_rows(a) * group;
  int first = (divide_up(all, Block::QUERIES) - 1 - block_x()) * Block::QUERIES;
  if (first < 0) return;
  int count = min(+Block::QUERIES, all - first), position = a.table.spans->position;
  static_assert(Block::QUERIES <= ATTENTION_CHUNK);
  Visible visible(a, (u32)first / group);
  auto query = [&](int i) LAMBDA {
    int at = first + min(i, count - 1), row = (u32)at / group;
    return Query{row, block_y() * group + at - row * group, position + row + 1 - visible.tail_start,
                 a.window};
  };
  visible.count = query(count - 1).count;
  Block(a, block_y(), HEAD_PARTS<SIZE> > 1 ? block_z() : 0, visible, 0, 1, query).finish(a, count, query);
}

KERNEL(ATTENTION_THREADS) attend_tiled_64(Attention a) { attend_tiled<64>(a); }
KERNEL(ATTENTION_THREADS) attend_tiled_128(Attention a) { attend_tiled<128>(a); }
KERNEL(ATTENTION_THREADS) attend_tiled_256(Attention a) { attend_tiled<256>(a); }
KERNEL(ATTENTION_THREADS) attend_tiled_512(Attention a) { attend_tiled<512>(a); }

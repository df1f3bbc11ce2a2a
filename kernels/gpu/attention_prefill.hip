// Attention for prefilled rows that see a whole run of tokens, so that many rows share each key and value.
#include "dense_attention.h"

// Grid: runs of one KV head's queries, by KV heads, by parts of a head. The last rows see most, so they go
// first.
template <int SIZE>
INLINE void attend_tiled(const Attention& a) {
  using Block = DenseAttender<SIZE, TILED_THREADS, 1, (SIZE <= 128)>;
  int all = dense_rows(a) * (a.heads / a.kv_heads);
  int first = (divide_up(all, Block::QUERIES) - 1 - block_x()) * Block::QUERIES;
  if (first < 0) return;
  QueryRun run = {a, load_uniform(a.table.spans), block_y(), first, min(+Block::QUERIES, all - first)};
  Block block(run, HEAD_PARTS<SIZE> > 1 ? block_z() : 0, run.seen_by_any().begin & -Block::CHUNK, 1);
  block.each_query([&](int o) LAMBDA {
    int query = block.query(o), row = run.row(query), head = run.head(query);
    if (query >= run.count) return;
    float scale = reciprocal(block.total[o]);
    block.each_sum(o, [&](int dimension, auto sums) LAMBDA {
      sums *= scale;
      UNROLL for (int d = 0; d < Block::DIMS; d++)
        sums[d] *= gate_of(a, row, head, dimension + d);
      *(Vector<half, Block::DIMS>*)(a.y + ((i64)row * a.heads + head) * SIZE + dimension) = to_halves(sums);
    });
  });
}

LEAN_KERNEL(TILED_THREADS, 1) attend_tiled_64(Attention a) { attend_tiled<64>(a); }
LEAN_KERNEL(TILED_THREADS, 1) attend_tiled_128(Attention a) { attend_tiled<128>(a); }
LEAN_KERNEL(TILED_THREADS, 1) attend_tiled_256(Attention a) { attend_tiled<256>(a); }
LEAN_KERNEL(TILED_THREADS, 1) attend_tiled_512(Attention a) { attend_tiled<512>(a); }

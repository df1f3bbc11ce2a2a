// Attention among a picture's patches: a prefill's, with every row in sight of every other.
#include "../vision.h"
#include "dense_attention.h"

// Grid: runs of a head's queries, by heads. THREADS must share a chunk's keys evenly.
template <int SIZE, int THREADS>
INLINE void attend_patches(const PatchAttention& p) {
  using Block = DenseAttender<SIZE, THREADS, 1, true>;
  int rows = patch_count(p.grid), first = block_x() * Block::QUERIES;
  Attention a = {.queries = p.queries,
                 .values = p.heads * SIZE * (int)sizeof(half),
                 .size = SIZE,
                 .heads = p.heads,
                 .kv_heads = p.heads,
                 .sees_ahead = true};
  Span span = {.cache = (i64)p.keys, .rows = rows, .capacity = rows};
  QueryRun run = {a, span, block_y(), first, min(+Block::QUERIES, rows - first)};
  Block block(run, 0, 0, 1);
  block.each_query([&](int o) LAMBDA {
    int query = block.query(o);
    if (query >= run.count) return;
    half* y = p.y + (i64)(first + query) * p.y_stride + block_y() * p.size;
    float scale = reciprocal(block.total[o]);
    block.each_sum(o, [&](int dimension, auto sums) LAMBDA {
      if (dimension < p.size) *(Vector<half, Block::DIMS>*)(y + dimension) = to_halves(sums * scale);
    });
  });
}

LEAN_KERNEL(256, 1) attend_patches_64(PatchAttention a) { attend_patches<64, 256>(a); }
LEAN_KERNEL(384, 1) attend_patches_96(PatchAttention a) { attend_patches<96, 384>(a); }

// Dense attention for decode. The rows of one sequence share each load of its keys and values.
//
// Split s takes the chunks whose number leaves s when divided by `splits`, and `attention_merge` adds a row's
// splits in the order of their first chunks, so nothing depends on the other rows.
#include "dense_attention.h"

// A large head has twice the waves, which halves each one's sums and its share of a slab.
template <int SIZE>
constexpr int SLICES = SIZE > 128 ? 2 : 1;
template <int SIZE>
using Attender = DenseAttender<SIZE, ATTENTION_THREADS * SLICES<SIZE>, SLICES<SIZE>, SIZE != 128>;

template <int SIZE>
INLINE void attend_split(const QueryRun& run, int part, int chunk) {
  const Attention& a = run.a;
  using Block = Attender<SIZE>;
  Block block(run, part, chunk * Block::CHUNK, a.splits);
  block.each_query([&](int o) LAMBDA {
    int query = block.query(o);
    if (query >= run.count) return;
    float* partial = partial_of(a, run.row(query), run.head(query), (u32)chunk % a.splits);
    block.each_sum(o, [&](int dimension, auto sums) LAMBDA {
      UNROLL for (int d = 0; d < Block::DIMS; d += 4)
        *(float4*)(partial + dimension + d) = {sums[d], sums[d + 1], sums[d + 2], sums[d + 3]};
    });
    if (part || block.slice() || sum_row(0)) return;
    partial[SIZE] = block.largest[o] * inverse_root(SIZE);
    partial[SIZE + 1] = block.total[o];
  });
}

// Grid: `sharers`, by KV heads, by parts of a head. The splits of all sequences' runs of queries are dealt
// out to the sharers in turn, so that no block starts only to find that it has nothing to do.
template <int SIZE>
INLINE void attend(const Attention& a) {
  constexpr int QUERIES = Attender<SIZE>::QUERIES, CHUNK = dense_chunk(SIZE);
  prefetch_arguments(a);
  await_earlier_kernels();
  int mine = block_x(), row = 0, first = 0;
  _Pragma("nounroll") while (row < a.table.rows.fixed) {
    QueryRun run = {a, load_uniform(a.table.spans + row), block_y(), first, 0};
    int left = run.span.rows * run.group() - first;
    run.count = min(left, QUERIES);
    Splits splits(a, run.seen_by_any(), CHUNK);
    if (uniform(mine < splits.count)) {
      attend_split<SIZE>(run, HEAD_PARTS<SIZE> > 1 ? block_z() : 0, uniform(splits.first_chunk + mine));
      sync_shared();
      mine += a.sharers;
    }
    mine = uniform(mine - splits.count);
    first = uniform(left > QUERIES ? first + QUERIES : 0);
    if (!first) row = uniform(end_row(run.span));
  }
}

LEAN_KERNEL(ATTENTION_THREADS, 2) attend_64(Attention a) { attend<64>(a); }
LEAN_KERNEL(ATTENTION_THREADS, 2) attend_128(Attention a) { attend<128>(a); }
LEAN_KERNEL(2 * ATTENTION_THREADS, 1) attend_256(Attention a) { attend<256>(a); }
LEAN_KERNEL(2 * ATTENTION_THREADS, 1) attend_512(Attention a) { attend<512>(a); }

// Adds a row's splits in order. There are at most IN_FLIGHT, and all are asked for at once.
template <int IN_FLIGHT>
INLINE float merged(const Attention& a, const float* partials, Splits splits, int dimension) {
  u32 first_split = (u32)splits.first_chunk % a.splits;
  auto partial = [&](int i) LAMBDA {
    u32 split = first_split + min(i, splits.count - 1);
    return partials + min(split, split - a.splits) * (a.size + PARTIAL_EXTRA);
  };
  Vector<float, 2> weights[IN_FLIGHT];
  float sums[IN_FLIGHT], largest = -INFINITE, total = 0, sum = 0;
  UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
    weights[i] = *(const Vector<float, 2>*)(partial(i) + a.size);
    sums[i] = partial(i)[dimension];
  }
  UNROLL for (int i = 0; i < IN_FLIGHT; i++)
    largest = max(largest, weights[i].x);
  UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
    float factor = i < splits.count ? exp(weights[i].x - largest) : 0;
    total = fma(weights[i].y, factor, total);
    sum = fma(sums[i], factor, sum);
  }
  return sum * reciprocal(total);
}

// For sparse attention too. Grid: heads by rows by parts of a head, and a thread per dimension.
KERNEL(PLAIN_THREADS) attention_merge(Attention a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int head = block_x(), row = block_y(), dimension = block_z() * HEAD_PART + thread_index();
  Splits splits = a.index_heads
                      ? Splits(a, {0, Visible(a, row).count}, ATTENTION_CHUNK)
                      : Splits(a, positions_seen(a, span_of(a.table, row), row), dense_chunk(a.size));
  const float* partials = partial_of(a, row, head, 0);
  float gate = gate_of(a, row, head, dimension);
  float y = splits.count > 12  ? merged<MAX_SPLITS>(a, partials, splits, dimension)
            : splits.count > 4 ? merged<12>(a, partials, splits, dimension)
            : splits.count     ? merged<4>(a, partials, splits, dimension)
                               : 0;
  a.y[((i64)row * a.heads + head) * a.size + dimension] = to_half(y * gate);
}

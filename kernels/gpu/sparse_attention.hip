// Attention for rows that each have their own list of tokens, as an indexer chose them.
//
// A block takes one row's queries that share a KV head, as the rows of the matrix steps of both products.
// Their tokens come in chunks of ATTENTION_CHUNK, under a running softmax. In decode, split s of a row takes
// its chunks s, s + splits, ..., and `attention_merge` adds the splits in order.
#include "attention.h"

constexpr int ATTENTION_WAVES = ATTENTION_THREADS / WAVE;
static_assert(ATTENTION_CHUNK == ATTENTION_WAVES * TILE && ATTENTION_CHUNK == 2 * WAVE);

// Each wave owns TILES * TILE dimensions. Output o of tile t is dimension o * TILES + t, so that a lane's
// values are neighbours in memory.
template <int SIZE>
struct Values {
  static constexpr int TILES = SIZE / HEAD_PARTS<SIZE> / TILE / ATTENTION_WAVES;
  Vector<half, LANE_OUTPUTS * TILES> by_token[LANE_PIECES * PIECE];

  INLINE void load(CachedHead values, bool eight_bit, int part, const int* tokens) {
    int first = part * HEAD_PART + (wave_index() * TILE + lane_output(lane_index())) * TILES;
    auto all = [&](bool bytes) LAMBDA {
      UNROLL for (int i = 0; i < LANE_PIECES * PIECE; i++) {
        i64 token = tokens[lane_piece(lane_index(), i / PIECE) * PIECE + i % PIECE];
        by_token[i] = values.read<LANE_OUTPUTS * TILES>(token * SIZE + first, bytes);
        // Or else the addresses, codes and scales of all tokens would be held at once, and spill.
        if (bytes && i % PIECE == PIECE - 1) issue_loads();
      }
    };
    eight_bit ? all(true) : all(false);
  }

  INLINE WeightFragment tile(int t) const {
    WeightFragment v;
    UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
      UNROLL for (int i = 0; i < LANE_PIECES * PIECE; i++)
        v.at[o][i / PIECE][i % PIECE] = by_token[i][o * TILES + t];
    }
    return v;
  }
};

template <int SIZE>
struct SparseAttender {
  static constexpr int TILES = Values<SIZE>::TILES, SUMS = TILE / 2;
  static constexpr int QUERY_LANES = ATTENTION_THREADS / TILE;  // share a query's softmax
  static constexpr int WEIGHT_STRIDE = ATTENTION_CHUNK + ROW_PADDING;

  struct Shared {
    half weights[TILE * WEIGHT_STRIDE];
    float scores[TILE][ATTENTION_CHUNK + 1];
    int tokens[2][ATTENTION_CHUNK];
    float factors[TILE];
  };
  static INLINE Shared& shared() {
    static SHARED Shared memory;
    return memory;
  }

  float8 sums[TILES] = {};
  float largest = -INFINITE, total = 0;
  int part;

  // Takes every `a.splits`th chunk of `visible` from chunk `split` on, for the first `heads` of `queries`.
  INLINE SparseAttender(const Attention& a, int kv_head, int part, Visible visible, int split,
                        const half* queries, int heads)
      : part(part) {
    bool byte_keys = MAY_BE_EIGHT_BIT && a.eight_bit_keys,
         byte_values = MAY_BE_EIGHT_BIT && a.eight_bit_values;
    CachedHead cached_keys = visible.cache.head(a, visible.cache.keys_at, kv_head, byte_keys),
               cached_values = visible.cache.head(a, visible.cache.values_at, kv_head, byte_values);
    auto own = rows_of(queries, SIZE, 0, heads);
    int first = split * ATTENTION_CHUNK, stride = a.splits * ATTENTION_CHUNK,
        mine = thread_index() % ATTENTION_CHUNK;
    auto token_from = [&](int first) LAMBDA { return visible.slot(min(first + mine, visible.count - 1)); };
    if (thread_index() < ATTENTION_CHUNK) shared().tokens[0][mine] = token_from(first);
    sync_shared();
    _Pragma("nounroll") for (int parity = 0; first < visible.count; first += stride, parity ^= 1) {
      const int* tokens = shared().tokens[parity];
      int next = token_from(first + stride);
      // Where registers allow, the values travel while the keys are scored.
      constexpr int GROUPS = ATTENTION_CHUNK / GROUP, EARLY = LANE_PIECES < 4 ? GROUPS : 0;
      Values<SIZE> values[GROUPS];
      UNROLL for (int g = 0; g < EARLY; g++)
        values[g].load(cached_values, byte_values, part, tokens + g * GROUP);
      byte_keys ? score(cached_keys, true, tokens, own) : score(cached_keys, false, tokens, own);
      sync_shared();
      soften(visible.count - first);
      if (thread_index() < ATTENTION_CHUNK) shared().tokens[!parity][mine] = next;
      sync_shared();
      rescale();
      UNROLL for (int g = 0; g < GROUPS; g++) {
        if (g >= EARLY) values[g].load(cached_values, byte_values, part, tokens + g * GROUP);
        auto weights = load_inputs<TILE>(0, g * GROUP, rows_of(shared().weights, WEIGHT_STRIDE, 0, TILE));
        UNROLL for (int t = 0; t < TILES; t++)
          matrix_step(sums[t], values[g].tile(t), weights);
        if (MAY_BE_EIGHT_BIT) issue_loads();
      }
    }
  }

  // The query whose softmax this thread shares.
  static INLINE int softened() { return thread_index() / QUERY_LANES; }
  // The first of the TILES dimensions that this lane's sums `s` stand for.
  INLINE int dimension(int s) const {
    return part * HEAD_PART + (wave_index() * TILE + sum_output(s)) * TILES;
  }

  // Each wave scores a tile of keys against all queries.
  INLINE void score(CachedHead keys, bool eight_bit, const int* tokens, auto queries) {
    int first = wave_index() * TILE;
    float8 dots = 0;
    UNROLL for (int column = 0; column < SIZE; column += GROUP) {
      auto k = load_weights(first, column, [&](int token, int at) LAMBDA {
        return keys.read<PIECE>((i64)tokens[token] * SIZE + at, eight_bit);
      });
      auto q = load_inputs<TILE>(0, column, queries);
      // RDNA's compiler would otherwise wait for each load by itself. With heads of 64 this would spill.
      if constexpr (LANE_PIECES > 1 && SIZE > 64) issue_loads();
      matrix_step(dots, k, q);
    }
    UNROLL for (int s = 0; s < SUMS; s++)
      shared().scores[sum_row(s)][first + sum_output(s)] = dots[s] * inverse_root(SIZE);
  }

  // Advances a query's running maximum and total over the first `count` tokens of this chunk.
  INLINE void soften(int count) {
    constexpr int PER_LANE = ATTENTION_CHUNK / QUERY_LANES;
    int query = softened(), first = thread_index() % QUERY_LANES * PER_LANE;
    float scores[PER_LANE], updated = largest, sum = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      float score = shared().scores[query][first + i];
      scores[i] = first + i < count ? score : -INFINITE;
      updated = max(updated, scores[i]);
    }
    updated = lanes_max<QUERY_LANES>(updated);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      half weight = exp(scores[i] - updated);
      shared().weights[query * WEIGHT_STRIDE + first + i] = weight;
      sum += (float)weight;
    }
    float factor = exp(largest - updated);
    if (first == 0) shared().factors[query] = factor;
    total = fma(total, factor, lanes_sum<QUERY_LANES>(sum));
    largest = updated;
  }

  INLINE void rescale() {
    UNROLL for (int s = 0; s < SUMS; s++) {
      float factor = shared().factors[sum_row(s)];
      UNROLL for (int t = 0; t < TILES; t++)
        sums[t][s] *= factor;
    }
  }

  // Divides the sums by their totals, once the queries have seen all their tokens.
  INLINE void finish() {
    sync_shared();
    if (thread_index() % QUERY_LANES == 0) shared().factors[softened()] = reciprocal(total);
    sync_shared();
    rescale();
  }
};

// Grid: splits and their parts of a head, by runs of up to TILE query heads within a KV head, by rows.
template <int SIZE>
INLINE void attend_sparse(const Attention& a) {
  prefetch_arguments(a);
  await_earlier_kernels();
  int split = block_x() / HEAD_PARTS<SIZE>, part = block_x() % HEAD_PARTS<SIZE>;
  int row = block_z(), group = a.heads / a.kv_heads, runs = divide_up(group, TILE);
  int kv_head = block_y() / runs, in_group = block_y() % runs * TILE;
  int first_head = kv_head * group + in_group, heads = min(TILE, group - in_group);
  Visible visible(a, row);
  bool prefill = is_prefill(a.table.rows);
  if (split * ATTENTION_CHUNK >= visible.count || (prefill && row < dense_rows(a))) return;
  i64 at = ((i64)row * a.heads + first_head) * SIZE;
  SparseAttender<SIZE> block(a, kv_head, part, visible, split, a.queries + at, heads);
  if (prefill) block.finish();
  UNROLL for (int s = 0; s < block.SUMS; s++) {
    int head = first_head + sum_row(s), first = block.dimension(s);
    if (sum_row(s) >= heads) continue;
    Vector<float, block.TILES> sums;
    UNROLL for (int t = 0; t < block.TILES; t++)
      sums[t] = block.sums[t][s] * (prefill ? gate_of(a, row, head, first + t) : 1);
    if (prefill) {
      *(Vector<half, block.TILES>*)(a.y + at + sum_row(s) * SIZE + first) = to_halves(sums);
    } else {
      *(decltype(sums)*)(partial_of(a, row, head, split) + first) = sums;
    }
  }
  if (!prefill && !part && block.softened() < heads && thread_index() % block.QUERY_LANES == 0) {
    float* partial = partial_of(a, row, first_head + block.softened(), split);
    partial[SIZE] = block.largest;
    partial[SIZE + 1] = block.total;
  }
}

KERNEL(ATTENTION_THREADS) attend_sparse_64(Attention a) { attend_sparse<64>(a); }
KERNEL(ATTENTION_THREADS) attend_sparse_128(Attention a) { attend_sparse<128>(a); }
KERNEL(ATTENTION_THREADS) attend_sparse_256(Attention a) { attend_sparse<256>(a); }
KERNEL(ATTENTION_THREADS) attend_sparse_512(Attention a) { attend_sparse<512>(a); }

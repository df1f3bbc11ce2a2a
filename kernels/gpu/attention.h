// y = softmax(q . k / sqrt(size)) v, times sigmoid(gate), for one block's queries, which share a KV head.
//
// Their tokens come in chunks of ATTENTION_CHUNK, under a running softmax. The queries are the rows of the
// matrix steps, for both products.
#pragma once

#include "../attention_layout.h"
#include "tiles.h"

constexpr int ATTENTION_WAVES = ATTENTION_THREADS / WAVE;
static_assert(ATTENTION_CHUNK == ATTENTION_WAVES * TILE && ATTENTION_CHUNK == 2 * WAVE);

// The kernels are built a second time for 8-bit caches, so that the usual ones have no branch for them.
#ifdef Q8
constexpr bool MAY_BE_EIGHT_BIT = true;
#else
constexpr bool MAY_BE_EIGHT_BIT = false;
#endif

// The sums of a larger head would not fit the registers, so several blocks score it, and each sums a part.
template <int SIZE>
constexpr int HEAD_PARTS = (SIZE + HEAD_PART - 1) / HEAD_PART;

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

// The first rows of a prefill, for which the indexer has nothing to leave out.
INLINE int dense_rows(const Attention& a) {
  Span span = *a.table.spans;
  int positions = (a.budget + 1) * a.block - 1;
  return a.index_heads ? min(max(positions - span.position, 0), span.rows) : span.rows;
}

INLINE float gate_of(const Attention& a, int row, int head, int dimension) {
  return a.gated ? sigmoid(a.projected[(i64)row * a.stride + (2 * head + 1) * a.size + dimension]) : 1;
}

// One query: where it lies among the pass's rows and heads, and where its share of the block's tokens ends.
// It sees the last `window` of those, or all for 0. The first of them must lie in the first chunk.
struct Query {
  int row, head, count, window;
};

template <int SIZE, int STEPS>
struct Attender {
  static constexpr int QUERIES = STEPS * TILE, TILES = Values<SIZE>::TILES, SUMS = TILE / 2;
  static constexpr int QUERY_LANES = ATTENTION_THREADS / TILE;  // share a query's softmax
  static constexpr int WEIGHT_STRIDE = ATTENTION_CHUNK + ROW_PADDING;

  struct Shared {
    half weights[QUERIES * WEIGHT_STRIDE];
    float scores[QUERIES][ATTENTION_CHUNK + 1];
    int tokens[ATTENTION_CHUNK];
    float factors[QUERIES];
  };
  static INLINE Shared& shared() {
    static SHARED Shared memory;
    return memory;
  }

  float8 sums[STEPS][TILES] = {};
  float largest[STEPS], total[STEPS] = {};
  int part;

  // Takes every `stride`th chunk of `visible` from chunk `split` on. `query(i)` is called for all i below
  // QUERIES.
  template <class Queries>
  INLINE Attender(const Attention& a, int kv_head, int part, Visible visible, int split, int stride,
                  Queries query)
      : part(part) {
    bool byte_keys = MAY_BE_EIGHT_BIT && a.eight_bit_keys,
         byte_values = MAY_BE_EIGHT_BIT && a.eight_bit_values;
    CachedHead cached_keys = visible.cache.head(a, visible.cache.keys_at, kv_head, byte_keys),
               cached_values = visible.cache.head(a, visible.cache.values_at, kv_head, byte_values);
    int starts[STEPS][LANE_ROWS<TILE>], counts[STEPS];
    UNROLL for (int step = 0; step < STEPS; step++) {
      largest[step] = -INFINITE;
      counts[step] = query(softened(step)).count;
      UNROLL for (int r = 0; r < LANE_ROWS<TILE>; r++) {
        Query q = query(step * TILE + lane_row(r));
        starts[step][r] = (q.row * a.heads + q.head) * SIZE;
      }
    }
    for (int first = split * ATTENTION_CHUNK; first < visible.count; first += stride * ATTENTION_CHUNK) {
      if (thread_index() < ATTENTION_CHUNK)
        shared().tokens[thread_index()] = visible.slot(min(first + thread_index(), visible.count - 1));
      sync_shared();
      // Where registers allow, the values travel while the keys are scored.
      constexpr int GROUPS = ATTENTION_CHUNK / GROUP, EARLY = LANE_PIECES * STEPS < 4 ? GROUPS : 0;
      Values<SIZE> values[GROUPS];
      UNROLL for (int g = 0; g < EARLY; g++)
        values[g].load(cached_values, byte_values, part, shared().tokens + g * GROUP);
      byte_keys ? score(cached_keys, true, a.queries, starts) : score(cached_keys, false, a.queries, starts);
      sync_shared();
      UNROLL for (int step = 0; step < STEPS; step++)
        soften(step, counts[step] - first, query(0).window);
      sync_shared();
      rescale();
      UNROLL for (int g = 0; g < GROUPS; g++) {
        if (g >= EARLY) values[g].load(cached_values, byte_values, part, shared().tokens + g * GROUP);
        gather(values[g], g * GROUP);
        if (MAY_BE_EIGHT_BIT) issue_loads();
      }
      sync_shared();
    }
  }

  // The query whose softmax this thread shares.
  static INLINE int softened(int step) { return step * TILE + thread_index() / QUERY_LANES; }
  // The first of the TILES dimensions that this lane's sums `s` stand for.
  INLINE int dimension(int s) const {
    return part * HEAD_PART + (wave_index() * TILE + sum_output(s)) * TILES;
  }

  // Each wave scores a tile of keys against all queries.
  INLINE void score(CachedHead keys, bool eight_bit, const half* queries,
                    const int (&starts)[STEPS][LANE_ROWS<TILE>]) {
    int first = wave_index() * TILE;
    float8 dots[STEPS] = {};
    UNROLL for (int column = 0; column < SIZE; column += GROUP) {
      auto k = load_weights(first, column, [&](int token, int at) LAMBDA {
        return keys.read<PIECE>((i64)shared().tokens[token] * SIZE + at, eight_bit);
      });
      InputFragment<TILE> q[STEPS];
      UNROLL for (int step = 0; step < STEPS; step++) {
        UNROLL for (int r = 0; r < LANE_ROWS<TILE>; r++) {
          UNROLL for (int p = 0; p < LANE_PIECES; p++)
            q[step].at[r][p] =
                eight_halves(queries + starts[step][r] + column + lane_piece(lane_index(), p) * PIECE);
        }
      }
      // RDNA's compiler would otherwise wait for each load by itself. With heads of 64 this would spill.
      if constexpr (LANE_PIECES > 1 && SIZE > 64) issue_loads();
      UNROLL for (int step = 0; step < STEPS; step++)
        matrix_step(dots[step], k, q[step]);
    }
    UNROLL for (int i = 0; i < STEPS * SUMS; i++) {
      shared().scores[i / SUMS * TILE + sum_row(i % SUMS)][first + sum_output(i % SUMS)] =
          dots[i / SUMS][i % SUMS] * inverse_root(SIZE);
    }
  }

  // Advances a query's running maximum and total over the tokens that it sees of this chunk, which end at
  // `count`.
  INLINE void soften(int step, int count, int window) {
    constexpr int PER_LANE = ATTENTION_CHUNK / QUERY_LANES;
    int query = softened(step), first = thread_index() % QUERY_LANES * PER_LANE;
    float scores[PER_LANE], updated = largest[step], sum = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      float score = shared().scores[query][first + i];
      scores[i] = first + i < count && (!window || first + i >= count - window) ? score : -INFINITE;
      updated = max(updated, scores[i]);
    }
    updated = lanes_max<QUERY_LANES>(updated);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      half weight = exp(scores[i] - updated);
      shared().weights[query * WEIGHT_STRIDE + first + i] = weight;
      sum += (float)weight;
    }
    float factor = exp(largest[step] - updated);
    if (first == 0) shared().factors[query] = factor;
    total[step] = fma(total[step], factor, lanes_sum<QUERY_LANES>(sum));
    largest[step] = updated;
  }

  INLINE void rescale() {
    UNROLL for (int i = 0; i < STEPS * SUMS; i++) {
      float factor = shared().factors[i / SUMS * TILE + sum_row(i % SUMS)];
      UNROLL for (int t = 0; t < TILES; t++)
        sums[i / SUMS][t][i % SUMS] *= factor;
    }
  }

  INLINE void gather(const Values<SIZE>& values, int first) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      auto p = load_inputs<TILE>(step * TILE, first, rows_of(shared().weights, WEIGHT_STRIDE, 0, QUERIES));
      UNROLL for (int t = 0; t < TILES; t++)
        matrix_step(sums[step][t], values.tile(t), p);
    }
  }

  // Writes y for the first `count` queries, once they have seen all their tokens.
  template <class Queries>
  INLINE void finish(const Attention& a, int count, Queries query) {
    UNROLL for (int step = 0; step < STEPS; step++) {
      if (thread_index() % QUERY_LANES == 0) shared().factors[softened(step)] = reciprocal(total[step]);
    }
    sync_shared();
    rescale();
    UNROLL for (int i = 0; i < STEPS * SUMS; i++) {
      int step = i / SUMS, s = i % SUMS, index = step * TILE + sum_row(s);
      if (index >= count) continue;
      Query q = query(index);
      Vector<half, TILES> y;
      UNROLL for (int t = 0; t < TILES; t++)
        y[t] = to_half(sums[step][t][s] * gate_of(a, q.row, q.head, dimension(s) + t));
      *(decltype(y)*)(a.y + (q.row * a.heads + q.head) * SIZE + dimension(s)) = y;
    }
  }
};

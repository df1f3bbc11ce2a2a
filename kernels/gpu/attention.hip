// y = softmax(q . k / sqrt(size)) v, times sigmoid(gate), over each row's visible tokens.
//
// A row's list of tokens is cut into chunks of ATTENTION_CHUNK. Split s takes chunks s, s + splits, ... with
// a running softmax, and `attention_merge` adds the splits in order, so nothing depends on the other rows.
// The query heads of one KV head are the rows of a matrix step, for both products.
#include "../attention_layout.h"
#include "tiles.h"

constexpr int ATTENTION_WAVES = ATTENTION_THREADS / WAVE;
constexpr int HEADS = TILE;  // per block
static_assert(ATTENTION_CHUNK == ATTENTION_WAVES * TILE && ATTENTION_CHUNK == 2 * WAVE);

struct Chunk {
  static constexpr int WEIGHT_STRIDE = ATTENTION_CHUNK + GROUP;  // padded against bank conflicts
  half weights[HEADS * WEIGHT_STRIDE];
  float scores[HEADS][ATTENTION_CHUNK + 1];
  int tokens[ATTENTION_CHUNK];
  float rescale[HEADS];

  // Each wave scores a tile of keys against all heads.
  template <int SIZE>
  INLINE void score(const half* keys, const half* queries, int heads, int count) {
    int first = wave_index() * TILE;
    float8 sums = 0;
    UNROLL for (int column = 0; column < SIZE; column += GROUP) {
      WeightFragment k;
      UNROLL for (int o = 0; o < LANE_OUTPUTS; o++) {
        const half* key = keys + (i64)tokens[first + lane_output(lane_index()) + o] * SIZE + column;
        UNROLL for (int p = 0; p < LANE_PIECES; p++)
          k.at[o][p] = eight_halves(key + lane_piece(lane_index(), p) * PIECE);
      }
      matrix_step(sums, k, load_inputs<HEADS>(0, column, rows_of(queries, SIZE, 0, heads)));
    }
    UNROLL for (int i = 0; i < HEADS / 2; i++) {
      int token = first + sum_output(i);
      scores[sum_row(i)][token] = token < count ? sums[i] * inverse_root(SIZE) : -INFINITE;
    }
  }

  // A few lanes per head advance its running maximum and total.
  static constexpr int HEAD_LANES = ATTENTION_THREADS / HEADS;

  INLINE void soften(float& largest, float& total) {
    constexpr int PER_LANE = ATTENTION_CHUNK / HEAD_LANES;
    int head = thread_index() / HEAD_LANES, first = thread_index() % HEAD_LANES * PER_LANE;
    float updated = largest, sum = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++)
      updated = max(updated, scores[head][first + i]);
    updated = lanes_max<HEAD_LANES>(updated);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      half weight = exp(scores[head][first + i] - updated);
      weights[head * WEIGHT_STRIDE + first + i] = weight;
      sum += (float)weight;
    }
    float factor = exp(largest - updated);
    if (first == 0) rescale[head] = factor;
    total = fma(total, factor, lanes_sum<HEAD_LANES>(sum));
    largest = updated;
  }

  // Each wave owns TILES * TILE dimensions. Output o of tile t is dimension o * TILES + t, so that a lane's
  // values are neighbours in memory.
  template <int SIZE>
  struct Values {
    static constexpr int TILES = SIZE / TILE / ATTENTION_WAVES;
    Vector<half, LANE_OUTPUTS * TILES> by_token[LANE_PIECES * PIECE];

    INLINE void load(const half* values, const int* tokens) {
      values += (wave_index() * TILE + lane_output(lane_index())) * TILES;
      UNROLL for (int i = 0; i < LANE_PIECES * PIECE; i++) {
        by_token[i] = *(
            decltype(+by_token))(values +
                                 (i64)tokens[lane_piece(lane_index(), i / PIECE) * PIECE + i % PIECE] * SIZE);
      }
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

  template <int SIZE, int TILES>
  INLINE void gather(const Values<SIZE>& values, int first, float8 (&sums)[TILES]) const {
    auto p = load_inputs<HEADS>(0, first, rows_of(weights, WEIGHT_STRIDE, 0, HEADS));
    UNROLL for (int t = 0; t < TILES; t++)
      matrix_step(sums[t], values.tile(t), p);
  }
};

// Grid: splits, by runs of up to HEADS query heads within a KV head, by rows.
template <int SIZE>
INLINE void attend(const Attention& a) {
  constexpr int TILES = Chunk::Values<SIZE>::TILES;
  static SHARED Chunk chunk;
  int split = block_x(), row = block_z(), group = a.heads / a.kv_heads, runs = divide_up(group, HEADS);
  int kv_head = block_y() / runs, in_group = block_y() % runs * HEADS;
  int first_head = kv_head * group + in_group, heads = min(HEADS, group - in_group);
  Visible visible(a, row);
  if (split * ATTENTION_CHUNK >= visible.count) return;
  i64 cache_start = (i64)kv_head * a.context * SIZE;
  float8 sums[TILES] = {};
  float largest = -INFINITE, total = 0;
  for (int first = split * ATTENTION_CHUNK; first < visible.count; first += a.splits * ATTENTION_CHUNK) {
    if (thread_index() < ATTENTION_CHUNK) {
      chunk.tokens[thread_index()] = visible.token(min(first + thread_index(), visible.count - 1));
    }
    sync_shared();
    // Where registers allow, the values travel while the keys are scored.
    constexpr int GROUPS = ATTENTION_CHUNK / GROUP, EARLY = LANE_PIECES < 4 ? GROUPS : 0;
    Chunk::Values<SIZE> values[GROUPS];
    UNROLL for (int g = 0; g < EARLY; g++)
      values[g].load(a.values + cache_start, chunk.tokens + g * GROUP);
    chunk.score<SIZE>(a.keys + cache_start, a.queries + ((i64)row * a.heads + first_head) * SIZE, heads,
                      visible.count - first);
    sync_shared();
    chunk.soften(largest, total);
    sync_shared();
    UNROLL for (int i = 0; i < TILES * HEADS / 2; i++)
      sums[i % TILES][i / TILES] *= chunk.rescale[sum_row(i / TILES)];
    UNROLL for (int g = 0; g < GROUPS; g++) {
      if (g >= EARLY) values[g].load(a.values + cache_start, chunk.tokens + g * GROUP);
      chunk.gather(values[g], g * GROUP, sums);
    }
    sync_shared();
  }
  UNROLL for (int i = 0; i < HEADS / 2; i++) {
    if (sum_row(i) >= heads) continue;
    float* partial = partial_of(a, row, first_head + sum_row(i), split);
    UNROLL for (int t = 0; t < TILES; t++)
      partial[(wave_index() * TILE + sum_output(i)) * TILES + t] = sums[t][i];
  }
  int head = thread_index() / Chunk::HEAD_LANES;
  if (head < heads && thread_index() % Chunk::HEAD_LANES == 0) {
    float* partial = partial_of(a, row, first_head + head, split);
    partial[SIZE] = largest;
    partial[SIZE + 1] = total;
  }
}

KERNEL(ATTENTION_THREADS) attend_64(Attention a) { attend<64>(a); }
KERNEL(ATTENTION_THREADS) attend_128(Attention a) { attend<128>(a); }
KERNEL(ATTENTION_THREADS) attend_256(Attention a) { attend<256>(a); }

// Grid: heads by rows, and a thread per dimension.
KERNEL(PLAIN_THREADS) attention_merge(Attention a) {
  int head = block_x(), row = block_y(), dimension = thread_index();
  int splits = splits_used(a, row);
  float gate = a.gated ? sigmoid(a.projected[(i64)row * a.stride + (2 * head + 1) * a.size + dimension]) : 1;
  float largest = -INFINITE, total = 0, sum = 0;
  for (int split = lane_index(); split < splits; split += WAVE)
    largest = max(largest, partial_of(a, row, head, split)[a.size]);
  largest = lanes_max(largest);
  _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
    const float* partial = partial_of(a, row, head, split);
    float factor = exp(partial[a.size] - largest);
    total = fma(partial[a.size + 1], factor, total);
    sum = fma(partial[dimension], factor, sum);
  }
  a.y[((i64)row * a.heads + head) * a.size + dimension] = to_half(sum * reciprocal(total) * gate);
}

// The DeltaNet recurrence for prefill, CHUNK positions at a time, as matrix products.
//
// Let M be the state before a chunk, r[i][j] the product of the decays after position j up to i, and g[i]
// that of all up to i. Position i adds outer(k[i], d[i]) to the state, where
//   d[i] = beta[i] (v[i] - g[i] M'k[i] - sum over j < i of r[i][j] (k[i].k[j]) d[j]).
// That is linear in M: d = U - W M. `deltanet_solve` finds U and W for all chunks at once. `deltanet_chain`
// then walks the chunks:
//   o[i] = g[i] M'q[i] + sum over j <= i of r[i][j] (q[i].k[j]) d[j]
//   M = g[last] M + sum over j of r[last][j] outer(k[j], d[j])
#include "deltanet.h"
#include "tiles.h"

constexpr int CHUNK = DELTANET_CHUNK, CHUNK_TILES = CHUNK / TILE;
static_assert(CHUNK == GROUP && CHAIN_THREADS == 2 * CHUNK_TILES * WAVE);

template <int SIZE>
struct alignas(16) Solved {
  half recalls[2][CHUNK][SIZE];  // W, then g q
  half mixes[CHUNK][CHUNK];      // r (q.k)
  half keys[SIZE][CHUNK];        // r[last] k
  float values[CHUNK][SIZE];     // U
  float decay;                   // g[last]
};

template <int SIZE>
INLINE Solved<SIZE>* solved_chunks(const DeltaNet& a, int head) {
  static_assert(sizeof(Solved<SIZE>) <= CHUNK * sizeof(Prepared<SIZE>));
  return (Solved<SIZE>*)a.prepared + (i64)head * divide_up(a.inputs.table.spans->rows, CHUNK);
}

// Grid: heads by chunks. A thread for each column of W and of U.
template <int SIZE>
INLINE void solve(const DeltaNet& a) {
  constexpr int WAVES = 2 * SIZE / WAVE, ROW_HALVES = sizeof(Prepared<SIZE, half>) / sizeof(half);
  static SHARED Prepared<SIZE, half> rows[CHUNK];
  static SHARED float ratios[CHUNK][CHUNK], overlaps[CHUNK][CHUNK];
  Span span = *a.inputs.table.spans;
  RingView saved(a.inputs, span);
  int start = span.position + block_y() * CHUNK, count = span.rows - block_y() * CHUNK;
  Solved<SIZE>& solved = solved_chunks<SIZE>(a, block_x())[block_y()];
  _Pragma("nounroll") for (int row = wave_index(); row < CHUNK; row += WAVES) {
    auto part = [&](Part which) LAMBDA {
      return prepare(a, saved, start + min(row, count - 1), block_x(), which, rows[row]);
    };
    // A head that forgets at once recalls through this alone, and halves would lose it when it is near zero.
    auto products = part(QUERY) * part(KEY);
    float match = 0;
    UNROLL for (int i = 0; i < SIZE / WAVE; i++)
      match += products[i];
    match = lanes_sum(match);
    if (lane_index() == 0) solved.mixes[row][row] = match;
    part(VALUE);
  }
  sync_shared();
  // Rows past the end neither decay the state nor add to it.
  auto beta = [&](int i) LAMBDA { return i < count ? rows[i].beta : 0; };
  if (thread_index() < CHUNK) {
    float ratio = 0;
    for (int i = 0; i < CHUNK; i++) {
      ratio = i == thread_index() ? 1 : ratio * (i < count ? rows[i].decay : 1);
      ratios[i][thread_index()] = ratio;
    }
  }
  sync_shared();

  for (int task = wave_index(); task < 2 * CHUNK_TILES * CHUNK_TILES; task += WAVES) {
    int part = task % 2 ? KEY : QUERY, later = task / 2 % CHUNK_TILES * TILE,
        earlier = task / 2 / CHUNK_TILES * TILE;
    float8 sums = 0;
    UNROLL for (int column = 0; column < SIZE; column += GROUP) {
      matrix_step(sums, load_weights(earlier, column, rows_of(rows[0].parts[KEY], ROW_HALVES, 0, CHUNK)),
                  load_inputs<TILE>(later, column, rows_of(rows[0].parts[part], ROW_HALVES, 0, CHUNK)));
    }
    UNROLL for (int s = 0; s < TILE / 2; s++) {
      int i = later + sum_row(s), j = earlier + sum_output(s);
      if (part == KEY) overlaps[i][j] = sums[s] * ratios[i][j];
      if (part == QUERY && i != j) solved.mixes[i][j] = sums[s] * ratios[i][j];
    }
  }
  sync_shared();

  int column = thread_index() % SIZE;
  bool of_keys = thread_index() < SIZE;
  auto decayed = [&](int i) LAMBDA { return ratios[i][0] * rows[0].decay; };
  float x[CHUNK];
  UNROLL for (int i = 0; i < CHUNK; i++) {
    float sum = rows[i].parts[of_keys ? KEY : VALUE][column] * (of_keys ? decayed(i) : 1);
    UNROLL for (int j = 0; j < i; j++)
      sum = fma(-overlaps[i][j], x[j], sum);
    x[i] = beta(i) * sum;
    if (of_keys) {
      solved.recalls[0][i][column] = to_half(x[i]);
    } else {
      solved.values[i][column] = x[i];
      solved.recalls[1][i][column] = rows[i].parts[QUERY][column] * decayed(i);
    }
  }
  for (int at = thread_index(); at < SIZE * CHUNK / PIECE; at += 2 * SIZE) {
    int key = at / (CHUNK / PIECE), row = at % (CHUNK / PIECE) * PIECE;
    half8 eight;
    UNROLL for (int i = 0; i < PIECE; i++)
      eight[i] = rows[row + i].parts[KEY][key] * ratios[CHUNK - 1][row + i];
    ((half8*)solved.keys)[at] = eight;
  }
  if (thread_index() == 0) solved.decay = decayed(CHUNK - 1);
}

// Grid: runs of CHAIN_COLUMNS value columns, by heads. Those columns are the rows of every matrix step. Each
// wave keeps a share of their keys as float sums, and recalls one tile of d or of o from a copy in halves.
template <int SIZE>
INLINE void chain(const DeltaNet& a) {
  constexpr int WAVES = CHAIN_THREADS / WAVE, KEY_TILES = SIZE / TILE / WAVES, STEPS = CHAIN_COLUMNS / TILE;
  constexpr int SUMS = TILE / 2, STATE_STRIDE = SIZE + ROW_PADDING,
                DELTA_STRIDE = CHUNK + ROW_PADDING % GROUP;
  static SHARED half state_halves[CHAIN_COLUMNS * STATE_STRIDE], deltas[CHAIN_COLUMNS * DELTA_STRIDE];
  Span span = *a.inputs.table.spans;
  u8* stored = at_address<u8>(span.state + a.state);
  int head = block_y(), chunks = divide_up(span.rows, CHUNK);
  int first_column = block_x() * CHAIN_COLUMNS, first_key = wave_index() * KEY_TILES * TILE;
  int outputs = uniform(wave_index() / CHUNK_TILES), first_row = wave_index() % CHUNK_TILES * TILE;

  float8 state[KEY_TILES][STEPS];
  auto each_state = [&](auto visit) LAMBDA {
    UNROLL for (int i = 0; i < KEY_TILES * STEPS * SUMS; i++) {
      int t = i / SUMS / STEPS, step = i / SUMS % STEPS, s = i % SUMS;
      state[t][step][s] =
          visit(state[t][step][s], first_key + t * TILE + sum_output(s), step * TILE + sum_row(s));
    }
  };
  bool fresh = span.position == 0;
  each_state([&](float, int key, int column) LAMBDA {
    return fresh ? 0 : StateShare<SIZE>::stored_value(stored, head, key, first_column + column);
  });

  // Each operand is fetched a chunk ahead, as soon as its registers are free.
  WeightFragment recalls[SIZE / GROUP], keys[KEY_TILES], mixes;
  float8 values[STEPS];
  float decay;
  auto fetch_recalls = [&](const Solved<SIZE>& next) LAMBDA {
    UNROLL for (int g = 0; g < SIZE / GROUP; g++)
      recalls[g] = load_weights(first_row, g * GROUP, rows_of(next.recalls[outputs][0], SIZE, 0, CHUNK));
    UNROLL for (int i = 0; i < STEPS * SUMS; i++) {
      int row = first_row + sum_output(i % SUMS), column = first_column + i / SUMS * TILE + sum_row(i % SUMS);
      values[i / SUMS][i % SUMS] = outputs ? 0 : next.values[row][column];
    }
  };
  auto fetch_keys = [&](const Solved<SIZE>& next) LAMBDA {
    UNROLL for (int t = 0; t < KEY_TILES; t++)
      keys[t] = load_weights(first_key + t * TILE, 0, rows_of(next.keys[0], CHUNK, 0, SIZE));
    mixes = load_weights(first_row, 0, rows_of(next.mixes[0], CHUNK, 0, CHUNK));
    decay = next.decay;
  };
  const Solved<SIZE>* solved = solved_chunks<SIZE>(a, head);
  fetch_recalls(solved[0]);
  fetch_keys(solved[0]);

  _Pragma("nounroll") for (int chunk = 0; chunk < chunks; chunk++) {
    const Solved<SIZE>& next = solved[min(chunk + 1, chunks - 1)];
    each_state([&](float value, int key, int column) LAMBDA {
      state_halves[column * STATE_STRIDE + key] = value;
      return value;
    });
    sync_shared();
    float8 sums[STEPS] = {};
    UNROLL for (int step = 0; step < STEPS; step++) {
      UNROLL for (int g = 0; g < SIZE / GROUP; g++) {
        auto x =
            load_inputs<TILE>(step * TILE, g * GROUP, rows_of(state_halves, STATE_STRIDE, 0, CHAIN_COLUMNS));
        matrix_step(sums[step], recalls[g], x);
      }
      if (outputs) continue;
      UNROLL for (int s = 0; s < SUMS; s++)
        deltas[(step * TILE + sum_row(s)) * DELTA_STRIDE + first_row + sum_output(s)] =
            values[step][s] - sums[step][s];
    }
    fetch_recalls(next);
    sync_shared();
    UNROLL for (int step = 0; step < STEPS; step++) {
      auto d = load_inputs<TILE>(step * TILE, 0, rows_of(deltas, DELTA_STRIDE, 0, CHAIN_COLUMNS));
      UNROLL for (int t = 0; t < KEY_TILES; t++)
        matrix_step(state[t][step] *= decay, keys[t], d);
      if (!outputs) continue;
      matrix_step(sums[step], mixes, d);
      UNROLL for (int s = 0; s < SUMS; s++) {
        int row = chunk * CHUNK + first_row + sum_output(s), column = first_column + step * TILE + sum_row(s);
        if (row < span.rows) a.attended[(row * a.value_heads + head) * SIZE + column] = sums[step][s];
      }
    }
    fetch_keys(next);
  }
  each_state([&](float value, int key, int column) LAMBDA {
    return StateShare<SIZE>::stored_value(stored, head, key, first_column + column) = value;
  });
}

#define KERNELS_FOR(SIZE)                                                        \
  LEAN_KERNEL(2 * SIZE, 3) deltanet_solve_##SIZE(DeltaNet a) { solve<SIZE>(a); } \
  KERNEL(CHAIN_THREADS) deltanet_chain_##SIZE(DeltaNet a) { chain<SIZE>(a); }

KERNELS_FOR(64)
KERNELS_FOR(128)

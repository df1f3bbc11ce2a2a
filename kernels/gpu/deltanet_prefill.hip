// Gated DeltaNet for prefill: the recurrence itself, in floats, so that it can stop at any position.
//
// No value column reads another, so a block scans a share of one head's columns. More of its waves
// convolve the next batch of queries, keys and values meanwhile. A second launch norms and gates the outputs.
#include "deltanet.h"

constexpr int BATCH_SHARES = CONVOLVING_WAVES / PART_COUNT;

template <int SIZE>
struct Scan {
  using State = StateShare<SIZE>;
  static constexpr int COLUMNS = SCAN_COLUMNS, SCAN_THREADS = COLUMNS / State::COLUMNS * COLUMN_LANES;
  static constexpr int THREADS = SCAN_THREADS + CONVOLVING_WAVES * WAVE, BATCH = SIZE > 128 ? 4 : 16;

  struct alignas(16) Position {
    float query[SIZE], key[SIZE], value[COLUMNS], beta, decay;
  };
  static INLINE Position* batch(int parity) {
    static SHARED Position batches[2][BATCH];
    return batches[parity];
  }

  // One wave convolves its share of the rows of every batch, for WIDTH channels from `channel` on, and scales
  // them to `length` unless that is 0. A lane takes pairs of channels. Rows past the end repeat the last.
  template <int WIDTH, class Also>
  static INLINE void convolve(const DeltaNet& a, const Span& span, int channel, float length, int place,
                              Also also) {
    using Pair = Vector<float, 2>;
    constexpr int PAIRS = WIDTH / 2 / WAVE, ROWS = BATCH / BATCH_SHARES, BACK = MAX_TAPS - 1;
    const Ring& inputs = a.inputs;
    RingView saved(inputs, span);
    int own = uniform(wave_index()) % BATCH_SHARES * ROWS;
    u32 mine = channel + 2 * lane_index(), column = 2 * a.value_heads + mine;
    Pair weights[MAX_TAPS][PAIRS];
    UNROLL for (int i = 0; i < MAX_TAPS * PAIRS * 2; i++) {
      int back = i / 2 / PAIRS, pair = i / 2 % PAIRS;
      weights[back][pair][i % 2] =
          a.conv[(mine + pair * 2 * WAVE + i % 2) * a.taps + max(a.taps - 1 - back, 0)];
    }
    _Pragma("nounroll") for (int start = 0; start < span.rows; start += BATCH) {
      int first = start + own;
      Position* target = batch(start / BATCH % 2) + own;
      Vector<half, 2> loaded[BACK + ROWS][PAIRS];
      UNROLL for (int i = 0; i < BACK + ROWS; i++) {
        const half* row =
            inputs.half_rows + (i64)min(max(first + i - BACK, 0), span.rows - 1) * inputs.stride;
        UNROLL for (int p = 0; p < PAIRS; p++)
          loaded[i][p] = *(const Vector<half, 2>*)(row + column + p * 2 * WAVE);
      }
      also(first, target);
      // The ring holds earlier passes' rows as floats. Those that a prefill wrote lose nothing here.
      UNROLL for (int i = 0; i < BACK; i++) {
        int position = span.position + first + i - BACK;
        if (first >= BACK || position >= span.position || BACK - i >= a.taps) continue;
        UNROLL for (int p = 0; p < PAIRS; p++)
          loaded[i][p] =
              position < 0 ? 0 : to_halves(*(const Pair*)(saved.slot(position) + column + p * 2 * WAVE));
      }
      Pair u[ROWS][PAIRS] = {};
      UNROLL for (int back = 0; back < MAX_TAPS; back++) {
        if (back >= a.taps) break;
        UNROLL for (int i = 0; i < ROWS * PAIRS; i++) {
          Pair x = __builtin_convertvector(loaded[BACK + i / PAIRS - back][i % PAIRS], Pair);
          u[i / PAIRS][i % PAIRS] = fma(weights[back][i % PAIRS], x, u[i / PAIRS][i % PAIRS]);
        }
      }
      UNROLL for (int row = 0; row < ROWS; row++) {
        float squares = 0;
        UNROLL for (int i = 0; i < 2 * PAIRS; i++) {
          float x = u[row][i / 2][i % 2] = silu(u[row][i / 2][i % 2]);
          squares = fma(x, x, squares);
        }
        float scale = length ? length * inverse_root(lanes_sum(squares) + L2_NORM_EPS) : 1;
        UNROLL for (int p = 0; p < PAIRS; p++)
          ((Pair*)((float*)(target + row) + place))[p * WAVE + lane_index()] = u[row][p] * scale;
      }
      sync_shared();
    }
  }

  static INLINE void prepare(const DeltaNet& a, const Span& span, int head) {
    static_assert(SCAN_THREADS / WAVE % BATCH_SHARES == 0);
    int part = (uniform(wave_index()) - SCAN_THREADS / WAVE) / BATCH_SHARES;
    if (part != VALUE) {
      float length = part == QUERY ? inverse_root(SIZE) : 1;
      __builtin_assume(length > 0);
      return convolve<SIZE>(a, span, (part * a.key_heads + head % a.key_heads) * SIZE, length, part * SIZE,
                            [](int, Position*) LAMBDA {});
    }
    float bias = a.decay_bias[head], rate = a.decay_rate[head];
    auto gates = [&](int first, Position* target) LAMBDA {
      if (lane_index() >= BATCH / BATCH_SHARES) return;
      const half* row = a.inputs.half_rows + (i64)min(first + lane_index(), span.rows - 1) * a.inputs.stride;
      target[lane_index()].beta = sigmoid(row[head]);
      target[lane_index()].decay = decay_of(rate, row[a.value_heads + head] + bias);
    };
    convolve<COLUMNS>(a, span, (2 * a.key_heads + head) * SIZE + block_x() * COLUMNS, 0, 2 * SIZE, gates);
  }

  // Takes one position into the state, and writes its outputs.
  static INLINE void step(State& state, const Position& row, float* attended) {
    constexpr int OWN = State::COLUMNS;
    typename State::Columns delta, recalled;
    float4 by_key[OWN] = {}, by_query[OWN] = {};
    auto total = [](float4 v) LAMBDA { return lanes_sum<COLUMN_LANES>((v.x + v.y) + (v.z + v.w)); };
    state.each([&](int c, int quad)
                   LAMBDA { by_key[c] = fma(state.m[c][quad], state.quad_of(row.key, quad), by_key[c]); });
    UNROLL for (int c = 0; c < OWN; c++)
      delta[c] = row.beta * fma(-row.decay, total(by_key[c]), row.value[state.column(c) % COLUMNS]);
    state.apply(row.key, row.decay, delta);
    state.each([&](int c, int quad) LAMBDA {
      by_query[c] = fma(state.m[c][quad], state.quad_of(row.query, quad), by_query[c]);
    });
    UNROLL for (int c = 0; c < OWN; c++)
      recalled[c] = total(by_query[c]);
    if (state.thread % COLUMN_LANES == 0) *(decltype(recalled)*)attended = recalled;
  }

  // Grid: shares of a head's columns, by heads. Both branches pass one barrier for each batch.
  static INLINE void run(const DeltaNet& a) {
    Span span = *a.inputs.table.spans;
    int head = block_y();
    if (uniform(wave_index()) >= SCAN_THREADS / WAVE) return prepare(a, span, head);
    State state(a, span, head, block_x() * SCAN_THREADS + thread_index());
    if (span.position == 0) state.clear();
    float* attended = a.attended + head * SIZE + state.column(0);
    _Pragma("nounroll") for (int first = 0; first < span.rows; first += BATCH) {
      sync_shared();
      const Position *row = batch(first / BATCH % 2), *end = row + min(+BATCH, span.rows - first);
      constexpr int TOGETHER =
          SIZE > 128 ? 0 : 4;  // so that one position's outputs overlap the next one's sums
      _Pragma("nounroll") while (TOGETHER && !a.eight_bit && row + TOGETHER <= end) {
        UNROLL for (int i = 0; i < TOGETHER; i++, attended += a.value_heads * SIZE)
          step(state, *row++, attended);
      }
      _Pragma("nounroll") for (; row < end; row++, attended += a.value_heads * SIZE) {
        step(state, *row, attended);
        if (a.eight_bit) state.round_to_bytes();
      }
    }
    state.store(a);
  }
};

// A wave per row and head.
template <int SIZE>
INLINE void write_outputs(const DeltaNet& a) {
  int at = block_x() * (PLAIN_THREADS / WAVE) + wave_index();
  if (at >= count_of(a.inputs.table.rows) * a.value_heads) return;
  Output<SIZE>(a, a.inputs.half_rows, at / a.value_heads, at % a.value_heads)
      .write(a.attended + (i64)at * SIZE, a.eps);
}

#define KERNELS_FOR(SIZE)                                                                      \
  LEAN_KERNEL(Scan<SIZE>::THREADS, 1) deltanet_scan_##SIZE(DeltaNet a) { Scan<SIZE>::run(a); } \
  KERNEL(PLAIN_THREADS) deltanet_output_##SIZE(DeltaNet a) { write_outputs<SIZE>(a); }

KERNELS_FOR(64)
KERNELS_FOR(128)
KERNELS_FOR(256)

// The three stages of Gated DeltaNet: convolution, recurrence, and the normed and gated output.
//
// Decode stores the state from before its own rows, which may yet be rejected. The next decode pass first
// replays those that were accepted, from their saved inputs. Prefill has none to replay, and stores the state
// after its rows.
#pragma once

#include "math.h"

enum Part { QUERY, KEY, VALUE, PART_COUNT };

// What one value head's recurrence needs of one position.
template <int SIZE>
struct alignas(16) Prepared {
  float parts[PART_COUNT][SIZE];
  float beta, decay;
};

// A slow head multiplies thousands of these, so near 1 the series rounds better than the hardware does.
INLINE float decay_of(float rate, float alpha) {
  float x = rate * softplus(alpha);
  return __builtin_fabsf(x) < 0.03f ? fma(x, fma(x, fma(x, fma(x, 1.0f / 24, 1.0f / 6), 0.5f), 1.0f), 1.0f)
                                    : exp(x);
}

// One wave convolves one head's query, key or value at one position.
template <int SIZE>
INLINE void prepare(const DeltaNet& a, const RingView& saved, int position, int head, int part,
                    Prepared<SIZE>& target) {
  constexpr int PER_LANE = SIZE / WAVE, TAPS_IN_FLIGHT = SIZE > 128 ? 1 : 4;
  int channel = (part * a.key_heads + (part == VALUE ? head : head % a.key_heads)) * SIZE + lane_index();
  const float* row = saved.row(position);
  float beta = row[head], alpha = row[a.value_heads + head], bias = a.decay_bias[head],
        rate = a.decay_rate[head];
  Vector<float, PER_LANE> u = 0;
  float squares = 0;
  _Pragma("nounroll") for (int oldest = 0; oldest < a.taps; oldest += TAPS_IN_FLIGHT) {
    float inputs[TAPS_IN_FLIGHT][PER_LANE], weights[TAPS_IN_FLIGHT][PER_LANE];
    UNROLL for (int t = 0; t < TAPS_IN_FLIGHT; t++) {
      int tap = min(oldest + t, a.taps - 1);
      const float* source = saved.row(position - (a.taps - 1 - tap)) + 2 * a.value_heads + channel;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        inputs[t][i] = source[i * WAVE];
        weights[t][i] = a.conv[(channel + i * WAVE) * a.taps + tap];
      }
    }
    issue_loads();
    UNROLL for (int t = 0; t < TAPS_IN_FLIGHT; t++) {
      bool counts = oldest + t < a.taps && position >= a.taps - 1 - (oldest + t);
      UNROLL for (int i = 0; i < PER_LANE; i++)
        u[i] = counts ? fma(weights[t][i], inputs[t][i], u[i]) : u[i];
    }
  }
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    u[i] = silu(u[i]);
    squares = fma(u[i], u[i], squares);
  }
  float scale = inverse_root(lanes_sum(squares) + L2_NORM_EPS) * (part == QUERY ? inverse_root(SIZE) : 1);
  if (part != VALUE) u *= scale;
  UNROLL for (int i = 0; i < PER_LANE; i++)
    target.parts[part][i * WAVE + lane_index()] = u[i];
  if (part == VALUE && lane_index() == 0) {
    target.beta = sigmoid(beta);
    target.decay = decay_of(rate, alpha + bias);
  }
}

// A thread's share of one head's state, in registers. COLUMN_LANES neighbouring lanes share COLUMNS value
// columns, and add their parts of a dot product in a fixed tree.
template <int SIZE>
struct StateShare {
  static constexpr int COLUMNS = SIZE > 128 ? 4 : 2, QUADS = SIZE / COLUMN_LANES / 4;
  static constexpr int THREADS = SIZE / COLUMNS * COLUMN_LANES;
  using Bytes = Vector<signed char, 4>;

  float4 m[COLUMNS][QUADS];
  float scales[COLUMNS] = {};
  u8* memory;
  float* stored_scales;
  int head, thread;

  INLINE int column(int c) const { return thread / COLUMN_LANES * COLUMNS + c; }
  // A wave's share is contiguous, so that its addresses differ only by small constants.
  template <class T>
  INLINE T* stored(int c, int quad) const {
    T* mine = (T*)memory + ((head * THREADS + thread / WAVE * WAVE) * COLUMNS * QUADS + thread % WAVE);
    return mine + (c * QUADS + quad) * WAVE;
  }

  template <class Visit>
  INLINE void each(Visit visit) const {
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      UNROLL for (int c = 0; c < COLUMNS; c++)
        visit(c, quad);
    }
  }

  INLINE float4 quad_of(const float* vector, int quad) const {
    // The largest state leaves no registers for the compiler to keep a whole vector in.
    if (SIZE > 128 && quad % 2 == 0) asm volatile("" ::: "memory");
    return ((const float4*)vector)[quad * COLUMN_LANES + thread % COLUMN_LANES];
  }

  INLINE StateShare(const DeltaNet& a, const Span& span, int head, int thread)
      : memory(at_address<u8>(span.state + a.state)),
        stored_scales(at_address<float>(span.state + a.state_scales)),
        head(head),
        thread(thread) {
    if (a.eight_bit) {
      UNROLL for (int c = 0; c < COLUMNS; c++)
        scales[c] = stored_scales[head * SIZE + column(c)];
      each([&](int c, int quad)
               LAMBDA { m[c][quad] = __builtin_convertvector(*stored<Bytes>(c, quad), float4) * scales[c]; });
    } else {
      each([&](int c, int quad) LAMBDA { m[c][quad] = load_once(stored<float4>(c, quad)); });
    }
  }

  INLINE void clear() {
    each([&](int c, int quad) LAMBDA { m[c][quad] = 0; });
  }

  INLINE float4 codes(int c, int quad) const {
    return __builtin_elementwise_rint(m[c][quad] * (scales[c] > 0 ? reciprocal(scales[c]) : 0));
  }

  INLINE void store(const DeltaNet& a) const {
    if (a.eight_bit) {
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        if (thread % COLUMN_LANES == 0) stored_scales[head * SIZE + column(c)] = scales[c];
      }
      each([&](int c, int quad)
               LAMBDA { *stored<Bytes>(c, quad) = __builtin_convertvector(codes(c, quad), Bytes); });
    } else {
      each([&](int c, int quad) LAMBDA { *stored<float4>(c, quad) = m[c][quad]; });
    }
  }

  // What one position adds to each column: key * delta. Its output is worked out from the state before that,
  // so both dot products run side by side, and a pass need not apply its last row.
  using Columns = Vector<float, COLUMNS>;

  template <bool RECALLS>
  INLINE Columns deltas(const Prepared<SIZE>& row, float* attended = nullptr) const {
    float by_key[COLUMNS] = {}, by_query[COLUMNS] = {}, match = 0;
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      float4 key = quad_of(row.parts[KEY], quad), query = RECALLS ? quad_of(row.parts[QUERY], quad) : 0;
      UNROLL for (int i = 0; i < 4; i++) {
        match = fma(key[i], query[i], match);
        UNROLL for (int c = 0; c < COLUMNS; c++) {
          by_key[c] = fma(m[c][quad][i], key[i], by_key[c]);
          by_query[c] = fma(m[c][quad][i], query[i], by_query[c]);
        }
      }
    }
    Columns delta;
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      delta[c] = row.beta * fma(-row.decay, lanes_sum<COLUMN_LANES>(by_key[c]), row.parts[VALUE][column(c)]);
      if constexpr (RECALLS) {
        float recalled = lanes_sum<COLUMN_LANES>(fma(match, delta[c], row.decay * by_query[c]));
        if (thread % COLUMN_LANES == 0) attended[column(c)] = recalled;
      }
    }
    return delta;
  }

  INLINE void apply(const float* key, float decay, Columns delta) {
    each([&](int c, int quad)
             LAMBDA { m[c][quad] = fma<float4>(quad_of(key, quad), delta[c], m[c][quad] * decay); });
  }

  INLINE void round_to_bytes() {
    float4 largest[COLUMNS];  // not from zero, so that a column of NaNs has a NaN for its scale
    each([&](int c, int quad) LAMBDA {
      float4 sizes = __builtin_elementwise_abs(m[c][quad]);
      largest[c] = quad ? max(largest[c], sizes) : sizes;
    });
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      float extreme =
          lanes_max<COLUMN_LANES>(max(max(largest[c].x, largest[c].y), max(largest[c].z, largest[c].w)));
      scales[c] = extreme < SMALLEST_STATE ? 0 : extreme * (1.0f / 127);
    }
    each([&](int c, int quad) LAMBDA { m[c][quad] = codes(c, quad) * scales[c]; });
  }
};

// One wave norms and gates one row of one head. What it needs of memory is fetched when it is made.
template <int SIZE>
struct Output {
  float norms[SIZE / WAVE], gates[SIZE / WAVE];
  half* y;

  INLINE Output(const DeltaNet& a, const auto* rows, int row, int head)
      : y(a.y + ((i64)row * a.value_heads + head) * SIZE) {
    auto* gate = rows + (i64)row * a.inputs.stride + a.inputs.width + head * SIZE;
    UNROLL for (int i = 0; i < SIZE / WAVE; i++) {
      norms[i] = a.norm[i * WAVE + lane_index()];
      gates[i] = gate[i * WAVE + lane_index()];
      if (a.silu_gate) norms[i] *= gates[i];
    }
  }

  INLINE void write(const float* attended, float eps) const {
    float values[SIZE / WAVE], squares = 0;
    UNROLL for (int i = 0; i < SIZE / WAVE; i++) {
      values[i] = attended[i * WAVE + lane_index()];
      squares = fma(values[i], values[i], squares);
    }
    float scale = inverse_rms(lanes_sum(squares), SIZE, eps);
    UNROLL for (int i = 0; i < SIZE / WAVE; i++)
      y[i * WAVE + lane_index()] = to_half(values[i] * scale * norms[i] * sigmoid(gates[i]));
  }
};

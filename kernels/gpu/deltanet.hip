// Gated DeltaNet: convolution, recurrence, norm and gate. A block per value head keeps its state in
// registers.
//
// The stored state is a checkpoint. A pass first replays the rows accepted since, from the saved inputs, and
// stores the state before its own rows, which may yet be rejected. A few neighbouring lanes share each value
// column, and add their parts of a dot product in a fixed tree.
#include "math.h"

constexpr int DELTANET_WAVES = DELTANET_THREADS / WAVE;

template <int SIZE>
struct HeadState {
  static constexpr int PARTS = DELTANET_THREADS / SIZE, QUADS = SIZE / PARTS / 4;
  float4 m[QUADS];
  float scale = 0;

  static INLINE int column() { return thread_index() / PARTS; }
  static INLINE int stored_at(int quad) {
    return (block_x() * QUADS + quad) * DELTANET_THREADS + thread_index();
  }
  static INLINE float4 quad_of(const float* vector, int quad) {
    // The largest state leaves no registers for the compiler to keep a whole vector in.
    if (SIZE > 128 && quad % 4 == 0) asm volatile("" ::: "memory");
    return ((const float4*)vector)[quad * PARTS + thread_index() % PARTS];
  }

  INLINE void load(const DeltaNet& a, bool empty) {
    if (empty) {
      UNROLL for (int i = 0; i < QUADS; i++)
        m[i] = 0;
    } else if (a.state_scales) {
      scale = a.state_scales[block_x() * SIZE + column()];
      UNROLL for (int i = 0; i < QUADS; i++) {
        m[i] =
            __builtin_convertvector(((const Vector<signed char, 4>*)a.state)[stored_at(i)], float4) * scale;
      }
    } else {
      UNROLL for (int i = 0; i < QUADS; i++)
        m[i] = ((const float4*)a.state)[stored_at(i)];
    }
  }

  INLINE float4 codes(int quad) const {
    return __builtin_elementwise_rint(m[quad] * (scale > 0 ? reciprocal(scale) : 0));
  }

  INLINE void store(const DeltaNet& a) const {
    if (a.state_scales) {
      if (thread_index() % PARTS == 0) a.state_scales[block_x() * SIZE + column()] = scale;
      UNROLL for (int i = 0; i < QUADS; i++) {
        ((Vector<signed char, 4>*)a.state)[stored_at(i)] =
            __builtin_convertvector(codes(i), Vector<signed char, 4>);
      }
    } else {
      UNROLL for (int i = 0; i < QUADS; i++)
        ((float4*)a.state)[stored_at(i)] = m[i];
    }
  }

  // This column of the state times a key or query.
  INLINE float read(const float* vector) const {
    float4 sum = 0;
    UNROLL for (int i = 0; i < QUADS; i++)
      sum = fma(m[i], quad_of(vector, i), sum);
    return lanes_sum<PARTS>((sum.x + sum.y) + (sum.z + sum.w));
  }

  INLINE void update(const float* key, float value, float beta, float decay) {
    float4 delta = beta * fma(-decay, read(key), value);
    UNROLL for (int i = 0; i < QUADS; i++)
      m[i] = fma(quad_of(key, i), delta, m[i] * decay);
  }

  INLINE void round_to_bytes() {
    float4 largest = 0;
    UNROLL for (int i = 0; i < QUADS; i++)
      largest = max(largest, __builtin_elementwise_abs(m[i]));
    float extreme = lanes_max<PARTS>(max(max(largest.x, largest.y), max(largest.z, largest.w)));
    scale = extreme < SMALLEST_STATE ? 0 : extreme * (1.0f / 127);
    UNROLL for (int i = 0; i < QUADS; i++)
      m[i] = codes(i) * scale;
  }
};

enum Part { QUERY, KEY, VALUE, PART_COUNT };

// One wave convolves one head's query, key or value at one position.
template <int SIZE>
INLINE void convolve(const DeltaNet& a, int first, int position, int part, float* target) {
  constexpr int PER_LANE = SIZE / WAVE;
  int head = part == VALUE ? block_x() : block_x() % a.key_heads;
  int channel = (part * a.key_heads + head) * SIZE + lane_index();
  float u[PER_LANE] = {}, squares = 0;
  constexpr int TAPS_IN_FLIGHT = SIZE > 128 ? 1 : 4;
  _Pragma("unroll TAPS_IN_FLIGHT") for (int tap = 0; tap < a.taps; tap++) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      int c = channel + i * WAVE;
      float input = history_value(a.inputs, first, position - (a.taps - 1 - tap), 2 * a.value_heads + c);
      u[i] = fma(a.conv[c * a.taps + tap], input, u[i]);
    }
  }
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    u[i] = silu(u[i]);
    squares = fma(u[i], u[i], squares);
  }
  float scale = inverse_root(lanes_sum(squares) + L2_NORM_EPS) * (part == QUERY ? inverse_root(SIZE) : 1);
  UNROLL for (int i = 0; i < PER_LANE; i++)
    target[i * WAVE + lane_index()] = part == VALUE ? u[i] : u[i] * scale;
}

// One wave norms and gates one row of one head.
template <int SIZE>
INLINE void write_output(const DeltaNet& a, int row, const float* attended) {
  const float* gate = a.inputs.rows + (i64)row * a.inputs.stride + a.inputs.width + block_x() * SIZE;
  float squares = 0, weights[SIZE / WAVE];
  UNROLL for (int i = 0; i < SIZE / WAVE; i++) {
    int at = i * WAVE + lane_index();
    squares = fma(attended[at], attended[at], squares);
    weights[i] = a.norm[at] * sigmoid(gate[at]);
  }
  float scale = inverse_rms(lanes_sum(squares), SIZE, a.eps);
  UNROLL for (int i = 0; i < SIZE / WAVE; i++) {
    int at = i * WAVE + lane_index();
    a.y[((i64)row * a.value_heads + block_x()) * SIZE + at] = to_half(attended[at] * scale * weights[i]);
  }
}

// Each block saves its share of the columns. The ring is long enough that no slot in use is overwritten.
INLINE void save_inputs(const DeltaNet& a, int first) {
  int share = divide_up(a.inputs.width, a.value_heads);
  for (int i = thread_index(); i < a.inputs.row_count * share; i += DELTANET_THREADS) {
    int row = (u32)i / share, column = block_x() * share + (u32)i % share;
    if (column < a.inputs.width)
      ring_slot(a.inputs, first + row)[column] = a.inputs.rows[row * a.inputs.stride + column];
  }
}

template <int SIZE>
INLINE void deltanet(const DeltaNet& a) {
  constexpr int BATCH = SIZE > 128 ? 8 : 16;
  static SHARED float parts[BATCH][PART_COUNT][SIZE], attended[BATCH][SIZE], betas[BATCH], decays[BATCH];
  int head = block_x(), first = a.inputs.cursor->position, start = first - a.inputs.cursor->replay;
  int end = first + a.inputs.row_count, checkpoint = a.commits ? end : first;
  HeadState<SIZE> state;
  state.load(a, start == 0);
  for (int batch = start; batch < end; batch += BATCH) {
    int count = min(BATCH, end - batch);
    for (int i = wave_index(); i < count * PART_COUNT; i += DELTANET_WAVES) {
      convolve<SIZE>(a, first, batch + i / PART_COUNT, i % PART_COUNT, parts[i / PART_COUNT][i % PART_COUNT]);
    }
    if (wave_index() == DELTANET_WAVES - 1 && lane_index() < count) {
      const float* row = history_row(a.inputs, first, batch + lane_index());
      betas[lane_index()] = sigmoid(row[head]);
      decays[lane_index()] =
          exp(a.decay_rate[head] * softplus(row[a.value_heads + head] + a.decay_bias[head]));
    }
    sync_block();
    _Pragma("nounroll") for (int i = 0; i < count; i++) {
      state.update(parts[i][KEY], parts[i][VALUE][state.column()], betas[i], decays[i]);
      if (batch + i >= first) {
        float value = state.read(parts[i][QUERY]);
        if (thread_index() % state.PARTS == 0) attended[i][state.column()] = value;
      }
      if (a.state_scales) state.round_to_bytes();
      if (batch + i + 1 == checkpoint) state.store(a);
    }
    sync_block();
    int position = batch + wave_index();
    if (wave_index() < count && position >= first)
      write_output<SIZE>(a, position - first, attended[wave_index()]);
  }
  if (!a.commits) save_inputs(a, first);
}

KERNEL(DELTANET_THREADS) deltanet_64(DeltaNet a) { deltanet<64>(a); }
KERNEL(DELTANET_THREADS) deltanet_128(DeltaNet a) { deltanet<128>(a); }
KERNEL(DELTANET_THREADS) deltanet_256(DeltaNet a) { deltanet<256>(a); }

// Gated DeltaNet; gpu/deltanet.h explains the replay. A task per sequence and value head, whose state is
// [key, value].
#include "pool.h"
#include "ring.h"

namespace {

template <int SIZE>
struct HeadState {
  // Columns are independent, so they are taken a register-sized strip at a time.
  static constexpr int STRIP = 32;
  using Strip = Vector<float, STRIP>;

  float m[SIZE][SIZE], scales[SIZE];
  u8* stored;
  float* stored_scales;  // null unless the state is 8-bit

  HeadState(const DeltaNet& a, const Span& span, int head)
      : stored(at_address<u8>(span.state + a.state) + head * (a.eight_bit ? SIZE * SIZE : sizeof m)),
        stored_scales(a.eight_bit ? at_address<float>(span.state + a.state_scales) + head * SIZE : nullptr) {}

  void restore(bool empty) {
    if (empty) {
      __builtin_memset(m, 0, sizeof m);
    } else if (stored_scales) {
      const signed char* codes = (const signed char*)stored;
      for (int k = 0; k < SIZE; k++) {
        for (int v = 0; v < SIZE; v++) m[k][v] = codes[k * SIZE + v] * stored_scales[v];
      }
    } else {
      __builtin_memcpy(m, stored, sizeof m);
    }
  }

  void save() const {
    if (!stored_scales) return (void)__builtin_memcpy(stored, m, sizeof m);
    __builtin_memcpy(stored_scales, scales, sizeof scales);
    signed char* codes = (signed char*)stored;
    for (int k = 0; k < SIZE; k++) {
      for (int v = 0; v < SIZE; v++)
        codes[k * SIZE + v] = bits<int>((scales[v] > 0 ? m[k][v] / scales[v] : 0) + ROUNDER);
    }
  }

  void step(const float* query, const float* key, const float* value, float beta, float decay,
            float* attended) {
    for (int v = 0; v < SIZE; v += STRIP) {
      Strip recalled = 0, read = 0;
      for (int k = 0; k < SIZE; k++) recalled = multiply_add<Strip>(load<Strip>(&m[k][v]), key[k], recalled);
      Strip delta = beta * multiply_add<Strip>(-decay, recalled, load<Strip>(value + v));
      for (int k = 0; k < SIZE; k++) {
        Strip updated = multiply_add<Strip>(key[k], delta, load<Strip>(&m[k][v]) * decay);
        store(&m[k][v], updated);
        read = multiply_add<Strip>(updated, query[k], read);
      }
      store(attended + v, read);
    }
  }

  void round_to_bytes() {
    float largest[SIZE], inverses[SIZE];
    // Not from zero, so that a column of NaNs has a NaN for its scale.
    for (int v = 0; v < SIZE; v++) largest[v] = __builtin_fabsf(m[0][v]);
    for (auto& row : m) {
      for (int v = 0; v < SIZE; v++) largest[v] = max(largest[v], __builtin_fabsf(row[v]));
    }
    for (int v = 0; v < SIZE; v++) {
      scales[v] = largest[v] < SMALLEST_STATE ? 0 : largest[v] / 127;
      inverses[v] = scales[v] > 0 ? 1 / scales[v] : 0;
    }
    for (auto& row : m) {
      for (int v = 0; v < SIZE; v++) row[v] = (row[v] * inverses[v] + ROUNDER - ROUNDER) * scales[v];
    }
  }
};

float softplus(float x) { return max(x, 0.0f) + __builtin_log1pf(exponential(-__builtin_fabsf(x))); }

void scale_to_length(float* x, int size, float length) {
  float scale = length / __builtin_sqrtf(dot(x, x, size) + L2_NORM_EPS);
  for (int i = 0; i < size; i++) x[i] *= scale;
}

template <int SIZE>
void run_head(const DeltaNet& a, const Span& span, int head) {
  RingView inputs(a.inputs, span);
  int first = span.position, start = first - span.replay, end = first + span.rows;
  HeadState<SIZE> state(a, span, head);
  state.restore(start == 0);
  for (int position = start; position < end; position++) {
    float query[SIZE], key[SIZE], value[SIZE], attended[SIZE];
    auto convolve_head = [&](int index, float* y) {
      convolve(inputs, position, 2 * a.value_heads + index * SIZE, SIZE, a.conv + index * SIZE * a.taps,
               a.taps, 1, y);
    };
    convolve_head(head % a.key_heads, query);
    convolve_head(a.key_heads + head % a.key_heads, key);
    convolve_head(2 * a.key_heads + head, value);
    scale_to_length(query, SIZE, 1 / __builtin_sqrtf(SIZE));
    scale_to_length(key, SIZE, 1);
    const float* row = inputs.row(position);
    float decay = exponential(a.decay_rate[head] * softplus(row[a.value_heads + head] + a.decay_bias[head]));
    state.step(query, key, value, sigmoid(row[head]), decay, attended);
    if (a.eight_bit) state.round_to_bytes();
    if (position + 1 == (is_prefill(a.inputs.table.rows) ? end : first)) state.save();
    if (position < first) continue;
    const float* gate = row + inputs.width + head * SIZE;
    half* y = a.y + ((i64)(span.first_row + position - first) * a.value_heads + head) * SIZE;
    float scale = inverse_rms(attended, SIZE, a.eps);
    for (int i = 0; i < SIZE; i++)
      y[i] = to_half(attended[i] * scale * a.norm[i] * sigmoid(gate[i]) * (a.silu_gate ? gate[i] : 1.0f));
  }
}

}  // namespace

OP(deltanet, DeltaNet) {
  auto run = a.size == 64 ? run_head<64> : a.size == 128 ? run_head<128> : run_head<256>;
  Span spans[DECODE_ROWS];
  int count = 0;
  each_span(a.inputs.table, [&](const Span& span) { spans[count++] = span; });
  pool.each(count * a.value_heads,
            [&](int task) { run(a, spans[task / a.value_heads], task % a.value_heads); });
  save_to_ring(a.inputs);
}

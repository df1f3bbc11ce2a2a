// The norm and the activation of encoders, both of pictures and of texts.
#include "../encoder.h"

#include "matmul.h"

OP(layer_norm, LayerNorm) {
  each_row(pool, count_of(a.rows), [&](i64 row) {
    float* x = a.x + row * a.width;
    float8 sums = 0, squares = 0;
    for (int i = 0; i < a.width; i += 8) {
      float8 values = load8(x + i);
      if (a.addition) values += load8(a.addition + row * a.width + i);
      if (a.addition_bias) values += load8(a.addition_bias + i);
      store(x + i, values), sums += values;
    }
    float mean = a.centred ? lanes_sum(sums) / a.width : 0;
    for (int i = 0; i < a.width; i += 8) squares += (load8(x + i) - mean) * (load8(x + i) - mean);
    float scale = 1 / __builtin_sqrtf(lanes_sum(squares) / a.width + a.eps);
    for (int i = 0; i < a.width; i += 8) {
      float8 values = (load8(x + i) - mean) * scale;
      if (a.weight) values *= load8(a.weight + i);
      if (a.bias) values += load8(a.bias + i);
      if (a.y) store(a.y + row * a.stride + i, to_halves(values));
      if (a.in_place) store(x + i, values);
    }
    for (int i = a.width; i < a.stride; i++) a.y[row * a.stride + i] = 0;
  });
}

OP(activate, Activate) {
  each_row(pool, count_of(a.rows), [&](i64 row) {
    constexpr int RUN = 256;
    const Activate own = a;
    for (int first = 0; first < a.width; first += RUN) {
      float values[RUN];
      i64 at = row * a.width + first, padded_at = row * a.stride + first;
      int count = min(RUN, a.width - first);
      // A loop for each step, since one with every case in it would not be vectorised.
      auto each = [&](auto change) LAMBDA {
        for (int i = 0; i < count; i++) values[i] = change(i);
      };
      own.half_x ? each([&](int i) { return own.half_x[padded_at + i]; })
                 : each([&](int i) { return own.x[at + i]; });
      if (own.bias) each([&](int i) { return values[i] + own.bias[first + i]; });
      each([&](int i) { return clamped(own, values[i]); });
      if (own.function == TANH_GELU) each([&](int i) { return gate_activation(values[i], true, Sigmoid{}); });
      if (own.function == EXACT_GELU) each([&](int i) { return exact_gelu(values[i], exponential); });
      for (int i = 0; i < count; i += 8) {
        float8 results = load8(values + i) * own.scale;
        if (own.factors) results *= load8(own.factors + at + i);
        own.y ? store(own.y + padded_at + i, to_halves(results)) : store(own.x + at + i, results);
      }
    }
    for (int i = a.width; i < a.stride; i++) a.y[row * a.stride + i] = 0;
  });
}

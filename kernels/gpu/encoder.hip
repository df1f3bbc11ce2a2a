// The norm and the activation of encoders, both of pictures and of texts. Each has a block for a row.
#include "../encoder.h"

#include "columns.h"

// A thread reads back only what it wrote itself.
KERNEL(PLAIN_THREADS) layer_norm(LayerNorm a) {
  i64 at = (i64)block_x() * a.width;
  float* x = a.x + at;
  float sum = block_sum(a.width, [&](int i) LAMBDA {
    return x[i] += (a.addition ? a.addition[at + i] : 0) + (a.addition_bias ? a.addition_bias[i] : 0);
  });
  float mean = a.centred ? sum * reciprocal(a.width) : 0;
  float squares = block_sum(a.width, [&](int i) LAMBDA { return (x[i] - mean) * (x[i] - mean); });
  float scale = inverse_rms(squares, a.width, a.eps);
  each_column(a.stride, [&](int i) LAMBDA {
    float value = 0;
    if (i < a.width) value = (x[i] - mean) * scale * (a.weight ? a.weight[i] : 1) + (a.bias ? a.bias[i] : 0);
    if (a.y) a.y[(i64)block_x() * a.stride + i] = to_half(value);
    if (a.in_place && i < a.width) x[i] = value;
  });
}

// Four columns at a time.
KERNEL(PLAIN_THREADS) activate(Activate a) {
  using half4 = Vector<half, 4>;
  i64 at = (i64)block_x() * a.width / 4, padded_at = (i64)block_x() * a.stride / 4;
  each_column(a.stride / 4, [&](int i) LAMBDA {
    float4 values = 0;
    if (i < a.width / 4) {
      values = a.half_x ? __builtin_convertvector(((const half4*)a.half_x)[padded_at + i], float4)
                        : ((const float4*)a.x)[at + i];
      if (a.bias) values += ((const float4*)a.bias)[i];
      UNROLL for (int j = 0; j < 4; j++) {
        float x = clamped(a, values[j]);
        if (a.function == TANH_GELU) x = gate_activation(x, true, Sigmoid{});
        if (a.function == EXACT_GELU) x = exact_gelu(x, [](float power) LAMBDA { return exp(power); });
        values[j] = x * a.scale;
      }
      if (a.factors) values *= ((const float4*)a.factors)[at + i];
    }
    if (a.y) {
      ((half4*)a.y)[padded_at + i] = to_halves(values);
    } else {
      ((float4*)a.x)[at + i] = values;
    }
  });
}

// The n-gram embedding: residual += y + silu(dilated conv of rms(y) * norm), with y a gated value per stream.
#include "math.h"

// Adds y and writes the convolution's input. Grid: streams by rows.
KERNEL(PLAIN_THREADS) ple_gate(Ple a) {
  await_earlier_kernels();
  int stream = block_x(), row = block_y(), first = stream * a.width;
  const float* projected = a.projected + (i64)row * (a.streams + 1) * a.width;
  const float *key = projected + first, *value = projected + a.streams * a.width;
  i64 at = (i64)row * a.streams * a.width + first;
  float* residual = a.residual + at;
  float dot = block_sum(a.width, [&](int i) LAMBDA {
    return key[i] * a.key_norm[first + i] * (residual[i] * a.query_norm[first + i]);
  });
  dot *= block_inverse_rms(key, a.width, a.eps) * block_inverse_rms(residual, a.width, a.eps) *
         inverse_root(a.width);
  float magnitude = max(__builtin_fabsf(dot), PLE_GATE_FLOOR);
  float gate = sigmoid(dot == 0 ? 0 : __builtin_copysignf(magnitude * inverse_root(magnitude), dot));
  float squares = block_sum(a.width, [&](int i) LAMBDA { return value[i] * value[i]; });
  float scale = gate * inverse_rms(gate * gate * squares, a.width, a.eps);
  for (int i = thread_index(); i < a.width; i += PLAIN_THREADS) {
    float v = value[i], norm = a.conv_norm[first + i];
    residual[i] = fma(gate, v, residual[i]);
    a.normed_rows[at + i] = v * scale * norm;
  }
}

// Grid: channel blocks by rows.
KERNEL(PLAIN_THREADS) ple_convolve(Ple a) {
  await_earlier_kernels();
  int channel = block_x() * PLAIN_THREADS + thread_index(), row = block_y();
  if (channel >= a.normed.width) return;
  Span span = span_of(a.normed.table, row);
  RingView normed(a.normed, span);
  float sum = 0;
  _Pragma("unroll 4") for (int tap = 0; tap < a.taps; tap++) {
    int position = position_of(span, row) - (a.taps - 1 - tap) * a.dilation;
    float value = normed.row(position)[channel];
    sum = fma(a.conv[channel * a.taps + tap], position < 0 ? 0.0f : value, sum);
  }
  a.residual[(i64)row * a.normed.width + channel] += silu(sum);
}

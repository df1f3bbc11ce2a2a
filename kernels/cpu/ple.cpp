// The n-gram embedding; gpu/ple.hip has the formula.
#include "pool.h"
#include "ring.h"

namespace {

// Adds y and writes the convolution's input.
void gate_stream(const Ple& a, int row, int stream) {
  int first = stream * a.width;
  const float* projected = a.projected + (i64)row * (a.streams + 1) * a.width;
  const float *key = projected + first, *value = projected + a.streams * a.width;
  i64 at = (i64)row * a.streams * a.width + first;
  float *residual = a.residual + at, *normed = a.normed_rows + at;
  for (int i = 0; i < a.width; i++) normed[i] = key[i] * a.key_norm[first + i] * a.query_norm[first + i];
  float match = dot(normed, residual, a.width) * inverse_rms(key, a.width, a.eps) *
                inverse_rms(residual, a.width, a.eps) / __builtin_sqrtf(a.width);
  float root = __builtin_sqrtf(max(__builtin_fabsf(match), PLE_GATE_FLOOR));
  float gate = sigmoid(match == 0 ? 0 : __builtin_copysignf(root, match));
  for (int i = 0; i < a.width; i++) residual[i] += normed[i] = gate * value[i];
  float scale = inverse_rms(normed, a.width, a.eps);
  for (int i = 0; i < a.width; i++) normed[i] *= scale * a.conv_norm[first + i];
}

}  // namespace

OP(ple, Ple) {
  int rows = count_of(a.normed.table.rows), wide = a.normed.width;
  pool.each(rows * a.streams, [&](int task) { gate_stream(a, task / a.streams, task % a.streams); });
  pool.each(rows, [&](int row) {
    Span span = span_of(a.normed.table, row);
    for (int first = 0; first < wide; first += GROUP) {
      float convolved[GROUP];
      convolve({a.normed, span}, position_of(span, row), first, GROUP, a.conv + first * a.taps, a.taps,
               a.dilation, convolved);
      for (int i = 0; i < GROUP; i++) a.residual[(i64)row * wide + first + i] += convolved[i];
    }
  });
  save_to_ring(a.normed);
}

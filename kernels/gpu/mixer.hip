// The hyper-connection mixer:
//   n = rms(each stream) * norm;  x = mean over streams of sigmoid(up silu(down n / S)) * n;
//   inject = 2 sigmoid(inject rows of down n / S).
// `down` multiplies each stream apart and before its rms is known, so that nothing waits on a reduction.
// `up` scales those partial sums and adds them in stream order.
#include "tiles.h"

// Keeps an unnormalised residual of up to a million inside half precision.
constexpr float HEADROOM = 16;

INLINE auto weighted_residual(const Mixer& a, int first_row) {
  return [=, residual = a.residual, norm = a.norm, wide = a.streams * a.width, rows = a.rows](
             int row, int column) LAMBDA {
    const float4* r = (const float4*)(residual + (i64)min(first_row + row, rows - 1) * wide + column);
    const float4* n = (const float4*)(norm + column);
    float8 weighted = __builtin_shufflevector(r[0] * n[0], r[1] * n[1], 0, 1, 2, 3, 4, 5, 6, 7);
    return __builtin_convertvector(weighted * (1 / HEADROOM), half8);
  };
}

INLINE auto partial_output(const Mixer& a, int first_row, int stream) {
  return [=, partials = a.partials, streams = a.streams, outputs = a.down.outputs](int row, int column,
                                                                                   float value) LAMBDA {
    partials[((first_row + row) * streams + stream) * outputs + column] = value * HEADROOM;
  };
}

INLINE Groups stream_groups(const Mixer& a, int stream) {
  return {stream * a.width / GROUP, (stream + 1) * a.width / GROUP};
}

// By one wave.
INLINE void measure_stream(const Mixer& a, int row, int stream) {
  const float4* r = (const float4*)(a.residual + (i64)(row * a.streams + stream) * a.width);
  float4 squares = 0;
  _Pragma("unroll 10") for (int i = lane_index(); i < a.width / 4; i += WAVE) squares =
      fma(r[i], r[i], squares);
  float sum = lanes_sum((squares.x + squares.y) + (squares.z + squares.w));
  if (lane_index() == 0) a.inverse_rms[row * a.streams + stream] = inverse_rms(sum, a.width, a.eps);
}

// Output `column` of down n / S.
INLINE float lowered(const Mixer& a, int row, int column) {
  float sum = 0;
  _Pragma("unroll 4") for (int at = row * a.streams; at < (row + 1) * a.streams; at++) {
    sum = fma(a.partials[at * a.down.outputs + column], a.inverse_rms[at], sum);
  }
  return sum * reciprocal(a.streams);
}

INLINE half activated(const Mixer& a, int row, int column) {
  return column < a.rank ? to_half(silu(lowered(a, row, column))) : (half)0;
}

INLINE void write_inject(const Mixer& a, int row, int stream) {
  a.inject[row * a.streams + stream] = 2 * sigmoid(lowered(a, row, a.rank + stream));
}

INLINE float normed(const Mixer& a, int row, int stream, int output) {
  int at = row * a.streams + stream;
  return a.residual[(i64)at * a.width + output] * a.inverse_rms[at] * a.norm[stream * a.width + output];
}

// Grid: a block that measures the stream and then one per tile, by streams.
KERNEL(DECODE_THREADS) mixer_down_decode(Mixer a) {
  int stream = block_y();
  if (block_x() > 0) {
    project_decode(a.down, block_x() - 1, stream_groups(a, stream), MAX_SLICES, a.rows,
                   weighted_residual(a, 0), partial_output(a, 0, stream));
  } else if (wave_index() < a.rows) {
    measure_stream(a, wave_index(), stream);
  }
}

// Grid: a block that writes `inject` and then one per tile of x. Each stream has two waves.
KERNEL(DECODE_THREADS) mixer_up_decode(Mixer a) {
  constexpr int SLICES = MAX_SLICES / MAX_STREAMS, STRIDE = MAX_RANK + GROUP;
  static SHARED half low_rank[DECODE_ROWS * STRIDE];
  static SHARED SliceSums sums;
  static SHARED float terms[MAX_STREAMS][DECODE_SUMS];
  int threads = a.streams * SLICES * WAVE;
  if (block_x() == 0) {
    int row = thread_index() / a.streams;
    if (a.inject && row < a.rows) write_inject(a, row, thread_index() % a.streams);
    return;
  }
  int first_output = (block_x() - 1) * TILE;
  for (int i = thread_index(); i < a.streams * DECODE_SUMS; i += threads) {
    int stream = i / DECODE_SUMS, at = i % DECODE_SUMS;
    if (at < a.rows * TILE) terms[stream][at] = normed(a, at / TILE, stream, first_output + at % TILE);
  }
  _Pragma("unroll 2") for (int i = thread_index(); i < a.rows * a.up.inputs; i += threads) {
    int row = (u32)i / a.up.inputs, column = (u32)i % a.up.inputs;
    low_rank[row * STRIDE + column] = activated(a, row, column);
  }
  sync_block();
  Groups groups = all_groups(a.up).part(wave_index() % SLICES, SLICES);
  sums.put(wave_index(), DecodeProduct(a.up, 0, wave_index() / SLICES * a.width + first_output, groups,
                                       rows_of(low_rank, STRIDE, 0, a.rows)));
  sync_block();
  for (int at = thread_index(); at < a.rows * TILE; at += threads) {
    float x = 0;
    for (int s = 0; s < a.streams; s++) {
      x = fma(sigmoid(sums.at[s * SLICES][at] + sums.at[s * SLICES + 1][at]), terms[s][at], x);
    }
    a.x[at / TILE * a.width + first_output + at % TILE] = to_half(x * reciprocal(a.streams));
  }
}

// Grid: row blocks, by a measuring block and then the output blocks, by streams.
KERNEL(PREFILL_THREADS) mixer_down_prefill(Mixer a) {
  int first_row = block_x() * MIXER_PREFILL_ROWS, stream = block_z();
  if (block_y() > 0) {
    project_prefill<MIXER_PREFILL_ROWS>(a.down, block_y() - 1, stream_groups(a, stream), a.rows - first_row,
                                        weighted_residual(a, first_row),
                                        partial_output(a, first_row, stream));
    return;
  }
  int end = min(first_row + MIXER_PREFILL_ROWS, a.rows);
  for (int row = first_row + wave_index(); row < end; row += PREFILL_THREADS / WAVE)
    measure_stream(a, row, stream);
}

// A block per row.
KERNEL(PLAIN_THREADS) mixer_activate_prefill(Mixer a) {
  int row = block_x();
  for (int i = thread_index(); i < a.up.inputs; i += PLAIN_THREADS)
    a.low_rank[row * a.up.inputs + i] = activated(a, row, i);
  if (a.inject && thread_index() < a.streams) write_inject(a, row, thread_index());
}

// Grid: row blocks by output blocks.
KERNEL(PREFILL_THREADS) mixer_up_prefill(Mixer a) {
  using Gates = PrefillProduct<MIXER_PREFILL_ROWS>;
  int first_row = block_x() * MIXER_PREFILL_ROWS;
  int first_output = block_y() * PREFILL_OUTPUTS + wave_index() * WAVE_OUTPUTS;
  if (first_output >= a.width) return;
  float x[Gates::COUNT] = {};
  for (int stream = 0; stream < a.streams; stream++) {
    Gates gates(a.up, 0, stream * a.width + first_output, all_groups(a.up),
                rows_of(a.low_rank, a.up.inputs, first_row, a.rows));
    UNROLL for (int i = 0; i < Gates::COUNT; i++) {
      int row = min(first_row + gates.row(i), a.rows - 1);
      x[i] = fma(sigmoid(gates[i]), normed(a, row, stream, first_output + gates.output(i)), x[i]);
    }
  }
  UNROLL for (int i = 0; i < Gates::COUNT; i++) {
    int row = first_row + Gates::row(i);
    if (row < a.rows)
      a.x[(i64)row * a.width + first_output + Gates::output(i)] = to_half(x[i] * reciprocal(a.streams));
  }
}

// What the drafters' own ops compute for a few values, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

// A head's hidden state is `values` times `scale`.
struct HeadHidden {
  const float* values;
  float scale;

  INLINE HeadHidden(const HeadInput& a, int row) {
    int wide = a.streams * a.width;
    values = a.hidden ? a.hidden + (i64)row * wide : source_of(a.table, row, 0, wide);
    scale = a.hidden ? HEADROOM : 1;
  }

  // With this, the norm of `values` is that of the hidden state.
  INLINE float eps(const HeadInput& a) const { return a.hidden ? a.eps / (HEADROOM * HEADROOM) : a.eps; }
};

// A tap of one row. Its methods take four columns, and add up the streams.
struct TapSum {
  const float* source;
  int streams, width;

  INLINE TapSum(const JoinTaps& a, int row, int index)
      : source(source_of(a.table, row, a.taps[index], a.streams * a.width)),
        streams(a.streams),
        width(a.width) {}

  INLINE float4 sum(int column) const {
    float4 total = 0;
    for (int stream = 0; stream < streams; stream++)
      total += *(const float4*)(source + stream * width + column);
    return total;
  }

  INLINE float squares_of_sum(int column) const {
    float4 v = sum(column);
    return (v.x * v.x + v.y * v.y) + (v.z * v.z + v.w * v.w);
  }
};

INLINE void write_tap(const JoinTaps& a, const TapSum& tap, int row, int index, int column, float scale) {
  float4 v = tap.sum(column) * scale;
  if (a.norm) v *= *(const float4*)(a.norm + index * a.width + column);
  auto* y = (Vector<half, 4>*)(a.y + ((i64)row * a.count + index) * a.width + column);
  *y = {to_half(v.x), to_half(v.y), to_half(v.z), to_half(v.w)};
}

INLINE void convolve_block(const BlockConvolution& a, int row, int group, int channel) {
  float sum = 0;
  const float* dynamic = a.dynamic + row * a.stride + group;
  for (int t = 0; t < a.taps && t <= row; t++, dynamic += (u32)a.width / a.group) {
    int at = (row - t) * a.width + channel;
    sum += (a.base[t * a.width + channel] + *dynamic) * (a.x ? (float)a.x[at] : a.addition[at]);
  }
  if (a.x) {
    a.y[row * a.width + channel] = to_half(sum);
  } else {
    a.residual[row * a.width + channel] += sum;
  }
}

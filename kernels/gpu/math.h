// Activations and reductions. Every reduction is a fixed tree, so its rounding never depends on timing.
#pragma once

#include "portability.h"

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;

template <class T>
INLINE T fma(T a, T b, T c) {
  return __builtin_elementwise_fma(a, b, c);
}

template <int COUNT>
INLINE Vector<half, COUNT> to_halves(Vector<float, COUNT> values) {
  Vector<half, COUNT> halves;
  UNROLL for (int i = 0; i < COUNT; i++)
    halves[i] = to_half(values[i]);
  return halves;
}

INLINE float exp(float x) { return fast_exp2(x * LOG2_E); }
INLINE float sigmoid(float x) { return reciprocal(1.0f + exp(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

struct Sigmoid {
  INLINE float operator()(float x) const { return sigmoid(x); }
};

// The hardware logarithm has too few digits just above 1, so small values take the series.
INLINE float softplus(float x) {
  float small = exp(-__builtin_fabsf(x));
  float series = small * fma(small, fma(small, 1.0f / 3, -0.5f), 1.0f);
  return max(x, 0.0f) + (small < 0.02f ? series : fast_log2(1.0f + small) * LN_2);
}

INLINE float inverse_rms(float squares, int count, float eps) {
  return inverse_root(fma(squares, reciprocal(count), eps));
}

// Over each run of LANES neighbouring lanes; all of them get the result.
template <int LANES = WAVE, class T>
INLINE T lanes_sum(T x) {
  if constexpr (LANES > 2) x = lanes_sum<LANES / 2>(x);
  return x + exchange<LANES / 2>(x);
}

template <int LANES = WAVE>
INLINE float lanes_max(float x) {
  if constexpr (LANES > 2) x = lanes_max<LANES / 2>(x);
  return max(x, exchange<LANES / 2>(x));
}

// RDNA multiplies numbers below 2^24 four times as fast.
INLINE u32 multiply_small(u32 a, u32 b) { return (a & 0xffffff) * (b & 0xffffff); }

INLINE int votes_before(u32 votes) { return __builtin_popcount(votes & ((1u << lane_index()) - 1)); }

// The sum of term(i) for i below `count`, by a block of PLAIN_THREADS.
template <class Term>
INLINE float block_sum(int count, Term term) {
  constexpr int WAVES = PLAIN_THREADS / WAVE;
  static SHARED float by_wave[WAVES];
  float sum = 0;
  _Pragma("unroll 4") for (int i = thread_index(); i < count; i += PLAIN_THREADS) sum += term(i);
  sum = lanes_sum(sum);
  if (lane_index() == 0) by_wave[wave_index()] = sum;
  sync_shared();
  sum = 0;
  UNROLL for (int wave = 0; wave < WAVES; wave++)
    sum += by_wave[wave];
  sync_shared();
  return sum;
}

INLINE float block_inverse_rms(const float* x, int count, float eps) {
  auto squares = [&](int i) LAMBDA {
    float4 v = ((const float4*)x)[i];
    return fma(v.x, v.x, v.y * v.y) + fma(v.z, v.z, v.w * v.w);
  };
  return inverse_rms(block_sum(count / 4, squares), count, eps);
}

// y = x * scale * weight, by a block of PLAIN_THREADS. `count` is a multiple of 4. `floats` may be `x`.
INLINE void write_normed(const float* x, float scale, const float* weight, int count, half* y,
                         float* floats = nullptr) {
  for (int i = thread_index(); i < count / 4; i += PLAIN_THREADS) {
    float4 v = ((const float4*)x)[i] * scale * ((const float4*)weight)[i];
    ((Vector<half, 4>*)y)[i] = to_halves(v);
    if (floats) ((float4*)floats)[i] = v;
  }
}

// Eight-lane arithmetic, and the primitives that differ by processor: int8 dot products and a byte look-up.
#pragma once

#include "../common.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

using int8x32 = Vector<signed char, 32>;
using int32x8 = Vector<int, 8>;

template <class V, class T>
INLINE V load(const T* at) {
  V value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

template <class V, class T>
INLINE void store(T* at, V value) {
  __builtin_memcpy(at, &value, sizeof value);
}

INLINE float8 load8(const float* at) { return load<float8>(at); }
INLINE float8 load8(const half* at) { return __builtin_convertvector(load<half8>(at), float8); }

// As `to_half`, for each.
INLINE half8 to_halves(float8 x) {
  return __builtin_convertvector(__builtin_elementwise_abs(x) > HALF_MAX ? float8(NOT_A_NUMBER) : x, half8);
}

// Fused wherever the processor can: the library call that replaces it elsewhere is far too slow.
template <class T>
INLINE T multiply_add(T a, T b, T c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_elementwise_fma(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE float lanes_sum(float8 x) {
  float4 four = x.lo + x.hi;
  return (four.x + four.z) + (four.y + four.w);
}

// Lane i sums products 4i to 4i + 3 of each `add`. `x` never holds -128.
template <bool SIGNED>
struct Dots;

#if defined(__AVX2__)

// These instructions want one unsigned side, so the weights' signs move to the inputs.
template <>
struct Dots<true> {
  struct Weights {
    __m256i signs, magnitudes;
  };
  __m256i sums = {};

  static INLINE Weights prepare(int8x32 w) { return {(__m256i)w, _mm256_abs_epi8((__m256i)w)}; }
  INLINE void add(const Weights& w, int8x32 x) {
    __m256i inputs = _mm256_sign_epi8((__m256i)x, w.signs);
#if defined(__AVX512VNNI__)
    sums = _mm256_dpbusd_epi32(sums, w.magnitudes, inputs);
#else
    sums = _mm256_add_epi32(
        sums, _mm256_madd_epi16(_mm256_maddubs_epi16(w.magnitudes, inputs), _mm256_set1_epi16(1)));
#endif
  }
  INLINE int32x8 total() const { return (int32x8)sums; }
};

// Unsigned weights are small enough that the sums of pairs fit 16 bits.
template <>
struct Dots<false> {
  using Weights = __m256i;
  __m256i pairs = {};

  static INLINE Weights prepare(int8x32 w) { return (__m256i)w; }
  INLINE void add(Weights w, int8x32 x) {
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(w, (__m256i)x));
  }
  INLINE int32x8 total() const { return (int32x8)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
};

#else

template <bool SIGNED>
struct Dots {
  using Weights = int8x32;
  int32x8 sums = 0;

  static INLINE Weights prepare(int8x32 w) { return w; }
  INLINE void add(Weights w, int8x32 x) {
#if defined(__ARM_FEATURE_DOTPROD)
    sums.lo = vdotq_s32(sums.lo, w.lo, x.lo);
    sums.hi = vdotq_s32(sums.hi, w.hi, x.hi);
#else
    using int16x32 = Vector<short, 32>;
    int16x32 products = __builtin_convertvector(w, int16x32) * __builtin_convertvector(x, int16x32);
    int32x8 pairs = bits<int32x8>(products.even + products.odd);
    sums += (pairs << 16 >> 16) + (pairs >> 16);
#endif
  }
  INLINE int32x8 total() const { return sums; }
};

#endif

// For each place, that byte of the sixteen in `low` and `high`.
INLINE int8x32 look_up(int8x32 places, u64 low, u64 high) {
  int8x32 table = bits<int8x32>(Vector<u64, 4>{low, high, low, high}), found;
#if defined(__AVX2__)
  found = (int8x32)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
#elif defined(__ARM_FEATURE_DOTPROD)
  found.lo = vqtbl1q_s8(table.lo, (uint8x16_t)places.lo);
  found.hi = vqtbl1q_s8(table.lo, (uint8x16_t)places.hi);
#else
  _Pragma("nounroll") for (int i = 0; i < 32; i++) found[i] = table[places[i]];
#endif
  return found;
}

// To the nearest integer, for |x| below 2^22: the sum has no fraction bits left.
constexpr float ROUNDER = 12582912.0f;

// Branch-free, so that loops over it vectorise; within 2 ulp. A NaN stays a NaN.
INLINE float exponential(float x) {
  constexpr float LOG2_E = 1.44269504f, LN_2_HIGH = 0.693359375f, LN_2_LOW = -2.12194440e-4f, LIMIT = 87;
  float bounded = x < -LIMIT ? -LIMIT : x > LIMIT ? LIMIT : x;
  float shifted = multiply_add(bounded, LOG2_E, ROUNDER), power = shifted - ROUNDER;
  float rest = multiply_add(power, -LN_2_LOW, multiply_add(power, -LN_2_HIGH, bounded));
  float series = 1.0f / 720;
  constexpr float TERMS[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (float term : TERMS)
    series = multiply_add(series, rest, term);
  return x < -LIMIT ? 0 : series * bits<float>((bits<u32>(shifted) + 127) << 23);
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

struct Sigmoid {
  INLINE float operator()(float x) const { return sigmoid(x); }
};

// `count` is a multiple of 8.
template <class A, class B>
INLINE float dot(const A* a, const B* b, int count) {
  float8 sums = 0;
  for (int i = 0; i < count; i += 8) sums = multiply_add(load8(a + i), load8(b + i), sums);
  return lanes_sum(sums);
}

INLINE float inverse_rms(const float* x, int count, float eps) {
  return 1 / __builtin_sqrtf(dot(x, x, count) / count + eps);
}

INLINE void scale_into(const float* x, float scale, const float* weight, int count, half* y) {
  for (int i = 0; i < count; i++) y[i] = to_half(x[i] * scale * weight[i]);
}

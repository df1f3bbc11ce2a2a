// Types and index arithmetic that the CPU and GPU kernels share.
#pragma once

#include "arguments.h"

#if defined(__HIP__) || defined(__CUDA__)
#define INLINE __attribute__((device, always_inline)) inline
#define TABLE __attribute__((device)) static  // NVIDIA would read a constant one lane by lane
#else
#define INLINE __attribute__((always_inline)) inline
#define TABLE inline constexpr
#endif
#define UNROLL _Pragma("unroll")
#define LAMBDA __attribute__((always_inline))

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using half8 = Vector<half, 8>;
using float4 = Vector<float, 4>;
using float8 = Vector<float, 8>;
template <int N>
using Words = Vector<u32, N>;

constexpr float HALF_MAX = 65504.0f;
constexpr float INFINITE = __builtin_inff();
constexpr float L2_NORM_EPS = 1e-6f;
constexpr float PLE_GATE_FLOOR = 1e-6f;
constexpr float SMALLEST_STATE = 1e-30f;  // an 8-bit DeltaNet column below this is zero

template <class To, class From>
INLINE To bits(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
INLINE T min(T a, T b) {
  return __builtin_elementwise_min(a, b);
}

template <class T>
INLINE T max(T a, T b) {
  return __builtin_elementwise_max(a, b);
}

INLINE int divide_up(int count, int step) { return (count + step - 1) / step; }

// Saturates, but lets a NaN through so that it is reported and not hidden.
INLINE half to_half(float x) { return __builtin_fabsf(x) > HALF_MAX ? __builtin_copysignf(HALF_MAX, x) : x; }

// Unsigned order equals float order, with the zeros equal and NaN on top.
INLINE u32 order_key(float x) {
  u32 word = bits<u32>(x + 0.0f);
  return x != x ? ~0u : word >> 31 ? ~word : word | 1u << 31;
}

INLINE float* ring_slot(const History& h, int position) {
  return h.ring + (i64)(position & (h.slots - 1)) * h.width;
}

// `first` is the cursor's position. Before position 0 the row exists but holds nothing.
INLINE const float* history_row(const History& h, int first, int position) {
  return position >= first ? h.rows + (i64)(position - first) * h.stride : ring_slot(h, position);
}

INLINE float history_value(const History& h, int first, int position, int column) {
  float value = history_row(h, first, position)[column];
  return position < 0 ? 0.0f : value;
}

// The same roundings as sampling/penalties.py.
INLINE float penalized(const Penalty& p, float logit, int count) {
  logit = logit > 0 ? logit / p.repeat : logit * p.repeat;
  return logit - (count * p.frequency + p.presence);
}

// How often tokens[at] occurs in [begin, end), or 0 if `at` is not its first place.
INLINE int count_from_first(const int* tokens, int begin, int end, int at) {
  int count = 0, earlier = 0;
  for (int i = begin; i < end; i++) {
    count += tokens[i] == tokens[at];
    earlier |= tokens[i] == tokens[at] && i < at;
  }
  return earlier ? 0 : count;
}

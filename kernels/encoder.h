// What an encoder's activation computes for one value, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

// x times the normal distribution, by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINE float exact_gelu(float x, auto exponential) {
  float z = __builtin_fabsf(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  float series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  float tail = 0.5f * series * exponential(-z * z);
  return x * (x > 0 ? 1 - tail : tail);
}

// A NaN stays one.
INLINE float clamped(const Activate& a, float x) { return x < a.low ? a.low : x > a.high ? a.high : x; }

// What the ops of Gemma's layers compute for one value, for the CPU and GPU kernels alike.
#pragma once

#include "common.h"

INLINE void gate_layer_input(const LayerInput& a, i64 row, int column, auto sigmoid) {
  float gate = gate_activation(a.gates[row * a.width + column] * HEADROOM, true, sigmoid) * (1.0f / HEADROOM);
  a.y[row * a.width + column] = to_half(gate * a.inputs[row * a.stride + column]);
}

// cap * tanh(logit / cap). An infinite logit stays one, so that it is reported.
INLINE void limit_logit(const LimitLogits& a, i64 row, int token, auto sigmoid) {
  float& logit = a.logits[row * a.vocabulary + token];
  float capped = a.cap && logit < INFINITE ? a.cap * (2 * sigmoid(logit * a.steepness) - 1) : logit;
  logit = a.suppressed && a.suppressed[token] ? SUPPRESSED_LOGIT : capped;
}
